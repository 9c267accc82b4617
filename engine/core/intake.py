"""Which requests an engine lets in: none that would mix weights, and while paused, no new one."""

from lockstep.engine.errors import UnavailableError
from lockstep.engine.request import Request
from lockstep.engine.runtime_state import PauseMode


class Intake:
    """It belongs to the engine's thread."""

    def __init__(self, weight_version: str) -> None:
        self.weight_version = weight_version
        self.continues: tuple[str, ...] = ()  # the versions whose replies may go on with this one
        self.pause: PauseMode | None = None
        self.held: dict[str, Request] = {}
        self.fetching: dict[str, Request] = {}  # while a prefill replica computes their prompts

    @property
    def outside(self) -> dict[str, Request]:
        """Those that have come, and have yet to be prepared for the scheduler."""
        return self.held | self.fetching

    @property
    def count(self) -> int:
        return len(self.held) + len(self.fetching)

    def remove(self, request_id: str) -> None:
        self.held.pop(request_id, None)
        self.fetching.pop(request_id, None)

    @property
    def is_frozen(self) -> bool:
        return self.pause == "keep"

    def admits(self, request: Request) -> bool:
        """Or else it is held. A reply that has begun elsewhere counts as one in hand."""
        if (begun := request.weight_version) and begun not in (
            self.weight_version,
            *self.continues,
        ):
            raise UnavailableError(
                f"the weights {begun}, which began this reply, have been replaced"
            )
        if self.is_frozen or (self.pause and not begun):
            self.held[request.id] = request
            return False
        return True

    def set_pause(self, mode: PauseMode | None) -> list[Request]:
        """Returns the requests that were held, to be offered again."""
        self.pause, held, self.held = mode, list(self.held.values()), {}
        return held
