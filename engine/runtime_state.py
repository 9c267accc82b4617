"""What has been changed in a running model, and what one engine is serving as a result."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

PauseMode = Literal["wait", "abort", "keep"]
"""Whether the replies in hand are finished, cut short, or frozen, to go on with any new weights."""

_REMEMBERED = 16  # earlier adapters and weight versions, for replies that may yet fail over


class Snapshot(NamedTuple):
    """Files that the cluster has its own copy of."""

    digest: str
    source: str = ""  # the folder or hub name that they came from, if any


@dataclass(frozen=True)
class RuntimeState:
    """What every replica must bring itself to, beyond its settings. It outlives them all."""

    generation: int = 0  # counts the changes
    base: str = ""  # names the checkpoint that they were made to
    weights: Snapshot | None = None
    continues: tuple[str, ...] = ()  # the versions whose replies may go on with these weights
    adapters: dict[str, Snapshot | None] = field(default_factory=dict)  # None was unloaded
    retired: tuple[Snapshot, ...] = ()  # adapters that no longer have a name, the latest first
    pause: PauseMode | None = None
    configured: dict[str, Snapshot] = field(default_factory=dict)  # `lora_modules`, as first read

    def of_base(self, base: str) -> "RuntimeState":
        """Changes to another checkpoint mean nothing to this one."""
        return self if base == self.base else RuntimeState(self.generation, base)

    def with_weights(self, weights: Snapshot, replaced_version: str) -> "RuntimeState":
        continues = (replaced_version, *self.continues) if self.pause == "keep" else ()
        return replace(self, weights=weights, continues=continues[:_REMEMBERED])

    def pinned(self, sources: dict[str, str]) -> dict[str, Snapshot]:
        """Those of the configured adapters that a replica has read before, from the same path."""
        return {name: it for name, it in self.configured.items() if sources.get(name) == it.source}

    def with_configured(self, adapters: dict[str, Snapshot]) -> "RuntimeState":
        sources = {name: it.source for name, it in adapters.items()}
        return replace(self, configured=adapters | self.pinned(sources))

    def with_adapter(
        self, name: str, adapter: Snapshot | None, is_configured: bool
    ) -> "RuntimeState":
        adapters = self.adapters | {name: adapter}
        if not (adapter or is_configured):
            del adapters[name]
        retired = tuple(filter(None, [self.adapters.get(name), *self.retired]))
        return replace(self, adapters=adapters, retired=retired[:_REMEMBERED])


@dataclass(frozen=True)
class Serving:
    """What an engine has brought itself to."""

    generation: int = 0
    weight_version: str = ""
    continues: tuple[str, ...] = ()
    adapters: dict[str, str] = field(default_factory=dict)  # digests, by name
    known_adapters: frozenset[str] = frozenset()  # those, and the retired ones
    pause: PauseMode | None = None
    problem: str | None = None  # why it lacks the weights that it should have

    def can_continue(self, weight_version: str) -> bool:
        return weight_version == self.weight_version or weight_version in self.continues
