"""Brings one engine to a `RuntimeState`, and checks changes before they become part of one."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

from lockstep.engine.core.loop import Engine
from lockstep.engine.errors import StartupError
from lockstep.engine.loading.reader import refuse_leftovers
from lockstep.engine.runtime_state import RuntimeState, Serving, Snapshot
from lockstep.engine.updates.receiver import Receiver
from lockstep.engine.updates.worker import UpdateWorker
from lockstep.engine.weight_transfer import InitInfo, UpdateInfo
from lockstep.engine.worker.commands import LoadWeights, send_command

logger = logging.getLogger(__name__)

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_POLL_S = 0.02
_DRAIN_WAIT_S = 2.0
_HOLD_S = 15.0  # after the last call of `drain`: whoever asked may have died


def _one_at_a_time(
    method: Callable[Concatenate["Updates", _Arguments], _Result],
) -> Callable[Concatenate["Updates", _Arguments], _Result]:
    @wraps(method)
    def locked(
        self: "Updates", /, *positional: _Arguments.args, **named: _Arguments.kwargs
    ) -> _Result:
        with self._lock:
            return method(self, *positional, **named)

    return locked


class Updates:
    """The leader's side. For any thread but the engine's. A refusal is a `StartupError`."""

    def __init__(
        self, worker: UpdateWorker, engine: Engine, weight_version: str, state: RuntimeState
    ) -> None:
        """The engine must have started. `state` spares it the adapters that need not be read."""
        self.serving = Serving(weight_version=weight_version)
        self._worker, self._engine, self._config = worker, engine, worker.rank.config
        self._all = worker.on_all_ranks
        self._lock = threading.RLock()
        self._state = RuntimeState(generation=-1)  # so that the first is new
        sources = self._config.lora_modules
        self.configured = state.pinned(sources)
        for name in [it for it in sources if it not in self.configured | state.adapters]:
            self.configured[name] = self.read_adapter(name, sources[name])
        self._unwanted: set[str] = set()  # snapshots that requests were still using
        self._staged: Snapshot | None = None
        self._held_until = 0.0
        self._claim, self._claimed_until = "", 0.0
        self._receiver, self._receiving = worker.receiver.on_all_ranks, threading.RLock()
        self._is_receiving = False

    @_one_at_a_time
    def apply(self, state: RuntimeState) -> Serving:
        """Call it every second or so: that also ends a hold, and tries again what has failed."""
        if not self._config.enable_weight_updates:
            state = replace(state, weights=None, continues=(), pause=None)
        if state.generation < self._state.generation:
            state = self._state
        is_new, before = state != self._state, self._wanted()
        self._state = state
        self.configured |= state.pinned(self._config.lora_modules)
        if is_new or self.serving.problem:
            self._apply_adapters()
            self._apply_weights()
            self._unwanted |= before
        elif self._held_until:
            self._apply_pause()
        self._forget_unwanted()
        if is_new and not self.serving.problem:
            self._all(UpdateWorker.forget_dead_ranks)
        return self.serving

    @_one_at_a_time
    def read_adapter(self, name: str, source: str) -> Snapshot:
        with _naming(f"the adapter {name} ({source})"):
            snapshot = self._worker.copy_adapter(source)
        try:
            self.check_adapter(name, snapshot)
        except StartupError:
            self._all(UpdateWorker.forget, [snapshot.digest])
            raise
        return snapshot

    @_one_at_a_time
    def check_adapter(self, name: str, snapshot: Snapshot, is_new: bool = True) -> None:
        with _naming(f"the adapter {name} ({snapshot.source})"):
            self._all(UpdateWorker.add_adapter, snapshot, is_new)

    @_one_at_a_time
    def claim(self, update_id: str) -> None:
        """Refuses other updates of the weights until `release`, or until its caller seems dead."""
        if update_id != self._claim and time.monotonic() < self._claimed_until:
            raise StartupError("another update of the weights is under way: try again after it")
        self._claim, self._claimed_until = update_id, time.monotonic() + self._config.step_timeout

    @_one_at_a_time
    def read_weights(self, source: str) -> Snapshot:
        with _naming(source):
            return self._worker.copy_weights(source)

    @_one_at_a_time
    def check_weights(self, snapshot: Snapshot) -> None:
        if self._staged and self._staged.digest != snapshot.digest:
            self.discard(self._staged)
        self._staged = snapshot
        with _naming(snapshot.source or "the new weights"):
            refuse_leftovers(self._all(UpdateWorker.stage, snapshot))

    @_one_at_a_time
    def discard(self, snapshot: Snapshot) -> None:
        """Gives up a change that was checked, or was refused."""
        self._unwanted.add(snapshot.digest)
        self._forget_unwanted()

    def drain(self) -> bool:
        """Holds new requests, and waits a little. True if no reply would mix two versions."""
        with self._lock:
            self._held_until = time.monotonic() + _HOLD_S
            self._apply_pause()
        return self.await_idle()

    @_one_at_a_time
    def release(self, update_id: str = "") -> None:
        if update_id == self._claim:
            self._held_until = self._claimed_until = 0.0
            self._apply_pause()

    def await_idle(self) -> bool:
        """Waits a little. True if no reply is being written."""
        return self._state.pause == "keep" or self._await_no_requests()

    def reset_prefix_cache(self) -> None:
        self._engine.call(self._engine.reset_prefix_cache)

    def join_trainer(self, init: InitInfo, first_rank: int) -> None:
        with self._receiving:
            self._is_receiving = False
            self._receiver(Receiver.join, init, first_rank)

    def start_receiving(self) -> bool:
        with self._receiving:
            self._is_receiving = True
            return all(self._receiver(Receiver.start))

    def receive(self, update: UpdateInfo) -> bool:
        with self._receiving:
            if not self._is_receiving:
                self.start_receiving()
            return all(self._receiver(Receiver.receive, update))

    def finish_receiving(self) -> set[str]:
        """The digests of what this group's ranks have written."""
        with self._receiving:
            self._is_receiving = False
            return set(self._receiver(Receiver.finish)) - {None}

    def _named_adapters(self) -> dict[str, Snapshot]:
        changed = self._state.adapters if self._config.enable_lora else {}
        return {name: it for name, it in (self.configured | changed).items() if it}

    def _adapters(self) -> list[tuple[str, Snapshot]]:
        retired = self._state.retired if self._config.enable_lora else ()
        unnamed = (("that was unloaded", each) for each in (*retired, *self.configured.values()))
        return [*self._named_adapters().items(), *unnamed]

    def _wanted(self) -> set[str]:
        weights = {self.serving.weight_version, *(self._state.weights or ())[:1]}
        return weights | {snapshot.digest for _, snapshot in self._adapters()}

    def _apply_adapters(self) -> None:
        """An adapter that cannot be had is left out, and the rest are served."""
        known = set()
        for name, snapshot in self._adapters():
            try:
                if snapshot.digest not in self.serving.known_adapters:
                    self.check_adapter(name, snapshot, is_new=False)
                known.add(snapshot.digest)
            except StartupError as error:
                logger.error("This replica lacks %s", error)
        named = {
            name: it.digest for name, it in self._named_adapters().items() if it.digest in known
        }
        self.serving = replace(self.serving, adapters=named, known_adapters=frozenset(known))

    def _apply_weights(self) -> None:
        state, version, load, problem = self._state, self.serving.weight_version, None, None
        if state.weights and state.weights.digest != version:
            try:
                self.check_weights(state.weights)
            except StartupError as error:
                problem = f"it cannot load the weights that the model was last given: {error}"
                logger.error("This replica takes no requests, since %s", problem)
            else:
                if version not in state.continues:
                    self._engine.call(partial(self._engine.set_pause, "wait"))
                    while not self._await_no_requests():
                        pass
                version, load = state.weights.digest, self._load_staged
        if state.weights and self._staged and self._staged.digest == state.weights.digest:
            self._held_until, self._staged = 0.0, None  # the change that they were for is made
        continues = () if problem else state.continues
        self._engine.call(partial(self._engine.replace_weights, load, version, continues))
        changes = {"weight_version": version, "continues": continues, "problem": problem}
        self.serving = replace(self.serving, generation=state.generation, **changes)  # type: ignore[arg-type]
        self._apply_pause()

    def _load_staged(self) -> None:
        send_command(self._worker.rank.channel, LoadWeights())
        self._worker.load_staged()

    def _apply_pause(self) -> None:
        if time.monotonic() > self._held_until:
            self._held_until = 0.0
        mode = self._state.pause or ("wait" if self._held_until else None)
        self._engine.call(partial(self._engine.set_pause, mode))
        self.serving = replace(self.serving, pause=self._state.pause)

    def _await_no_requests(self) -> bool:
        deadline = time.monotonic() + _DRAIN_WAIT_S
        while (is_busy := self._engine.call(self._engine.requests)) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return not is_busy

    def _forget_unwanted(self) -> None:
        def withdraw() -> set[str]:
            """From here on, the engine refuses requests for them."""
            unused = self._unwanted - self._engine.adapters_in_use()
            for digest in unused:
                self._worker.rank.runner.adapters.known.pop(digest, None)
            return unused

        self._unwanted -= self._wanted()
        if self._unwanted and (unused := self._engine.call(withdraw)):
            self._all(UpdateWorker.forget, unused)
            self._unwanted -= unused


@contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        is_named = str(error).startswith(subject)
        raise StartupError(str(error) if is_named else f"{subject}: {error}") from error
