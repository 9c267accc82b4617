"""One rank's part in a change: its copy of the files, and its checks of them."""

import logging
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lockstep.engine.checkpoint.peft_config import adapter_files, locate_adapter
from lockstep.engine.checkpoint.snapshots import Filler, SnapshotStore, copying
from lockstep.engine.checkpoint.updated import UpdatedWeights, weight_files_at
from lockstep.engine.core.rank import Rank
from lockstep.engine.core.weights import check_weights, stored_weights
from lockstep.engine.errors import StartupError
from lockstep.engine.loading.adapters import find_dora_scales, read_adapter
from lockstep.engine.runtime_state import Snapshot
from lockstep.engine.updates.receiver import Receiver
from lockstep.engine.weight_transfer import InitInfo, UpdateInfo

logger = logging.getLogger(__name__)

Fetch = Callable[[str, Path], None]
"""Fills a folder with another host's copy of the snapshot that has this digest."""


class UpdateWorker:
    """Works beside the steps, on a thread and a channel of its own. All ranks make one together."""

    def __init__(self, rank: Rank, root: Path, fetch: Fetch | None = None) -> None:
        self.rank, self.store = rank, SnapshotStore(root)
        self._fetch = fetch
        self._channel = rank.channel.duplicate()
        self._receiver = Receiver(self.store, rank.runner.device, rank.config.step_timeout)
        self._current = self._staged = rank.checkpoint
        self._known = rank.runner.adapters.known

    def follow(self) -> None:
        """Do the leader's work, of both kinds, for as long as there is a leader."""
        threading.Thread(target=self._obey, name="lockstep-updates", daemon=True).start()
        self.rank.follow(self.load_staged)

    def on_all_ranks(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        """On the leader: each rank's result of one of these methods, or the first rank's error."""
        self._channel.broadcast_object((method.__name__, arguments))
        outcomes = self._channel.all_gather_object(self._attempt(method.__name__, arguments))
        if errors := [each for each in outcomes if isinstance(each, StartupError)]:
            raise errors[0]
        return outcomes

    def copy_adapter(self, source: str) -> Snapshot:
        return Snapshot(self.store.add(partial(self._copy_adapter, source)), source)

    def copy_weights(self, source: str) -> Snapshot:
        return Snapshot(self.store.add(partial(self._copy_weights, source)), source)

    def add_adapter(self, snapshot: Snapshot) -> None:
        decoder = self.rank.runner.decoder
        assert decoder.slots
        folder = self._ensure(snapshot, self._copy_adapter)
        if snapshot.digest not in self._known:
            base = stored_weights(self.rank.config, self._current)
            self._known[snapshot.digest] = read_adapter(folder, decoder.spec, decoder.slots, base)

    def stage(self, snapshot: Snapshot) -> None:
        """Checks new weights, for `load_staged`."""
        format = UpdatedWeights(self._ensure(snapshot, self._copy_weights))
        if format != self._staged.format:
            staged, runner = replace(self.rank.checkpoint, format=format), self.rank.runner
            check_weights(self.rank.config, staged, runner.decoder, runner.device)
            self._staged = staged

    @torch.inference_mode()
    def load_staged(self) -> None:
        """On the thread of the steps."""
        self._current = self._staged
        self.rank.reload(self._current)
        for adapter in [each for each in self._known.values() if each.config.use_dora]:
            base = stored_weights(self.rank.config, self._current)
            find_dora_scales(adapter, self._current.spec, base)

    def forget(self, digests: Iterable[str]) -> None:
        for digest in digests:
            self._known.pop(digest, None)
            self.store.remove(digest)
            if self._staged.folder == self.store.folder(digest):
                self._staged = self._current

    def forget_dead_ranks(self) -> None:
        self.store.remove_those_of_dead_ranks()

    def join_trainer(self, init: InitInfo, first_rank: int) -> None:
        self._receiver.join(init, first_rank + self._channel.rank)

    def start_receiving(self) -> bool:
        return self._receiver.start()

    def receive(self, update: UpdateInfo) -> bool:
        return self._receiver.receive(update)

    def finish_receiving(self) -> str | None:
        return self._receiver.finish(self._current)

    def _copy_adapter(self, source: str, folder: Path) -> None:
        copying({path.name: path for path in adapter_files(locate_adapter(source))})(folder)

    def _copy_weights(self, source: str, folder: Path) -> None:
        copying(weight_files_at(source, self.rank.checkpoint, self.rank.config.hf_overrides))(
            folder
        )

    def _ensure(self, snapshot: Snapshot, copy: Callable[[str, Path], None]) -> Path:
        fillers: list[Filler] = [partial(copy, snapshot.source)] if snapshot.source else []
        fillers += [partial(self._fetch, snapshot.digest)] if self._fetch else []
        return self.store.ensure(snapshot.digest, fillers)

    def _obey(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                method, arguments = self._channel.broadcast_object(("", ()))
                self._channel.all_gather_object(self._attempt(method, arguments))

    def _attempt(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Its result, or its error, which names the user's files and not our copies."""
        self.rank.runner.device.activate()
        try:
            return getattr(self, method)(*arguments)
        except StartupError as error:
            return StartupError(self.store.without_folders(str(error)))
        except Exception as error:
            logger.exception("%s failed", method)
            return StartupError(f"{type(error).__name__}: {error}")
