"""One rank's part in a change: its copy of the files, and its checks of them."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from lockstep.engine.checkpoint.peft_config import adapter_files, locate_adapter
from lockstep.engine.checkpoint.snapshots import Filler, SnapshotStore, copying
from lockstep.engine.checkpoint.updated import OVERWRITTEN, UpdatedWeights, weight_files_at
from lockstep.engine.core.fingerprint import weight_version
from lockstep.engine.core.rank import Rank
from lockstep.engine.core.weights import check_weights, stored_weights
from lockstep.engine.distributed.service import RankService
from lockstep.engine.errors import StartupError
from lockstep.engine.loading.adapters import find_dora_scales, read_adapter
from lockstep.engine.runtime_state import Snapshot
from lockstep.engine.updates.receiver import Receiver

Fetch = Callable[[str, Path], None]
"""Fills a folder with another host's copy of the snapshot that has this digest."""


class UpdateWorker(RankService):
    def __init__(self, rank: Rank, root: Path, fetch: Fetch | None = None) -> None:
        self.rank, self.store = rank, SnapshotStore(root)
        self._fetch = fetch
        self._current = self._staged = rank.checkpoint
        self._leftovers: set[str] = set()  # of the staged weights
        self._known = rank.runner.adapters.known
        self._first_version = weight_version(rank.config, rank.checkpoint)
        self.receiver = Receiver(rank, self.store, lambda: (self._current, self._is_intact()))
        super().__init__(rank.channel, rank.runner.device)

    def follow(self) -> None:
        self.rank.follow(self.load_staged)

    def copy_adapter(self, source: str) -> Snapshot:
        return Snapshot(self.store.add(partial(self._copy_adapter, source)), source)

    def copy_weights(self, source: str) -> Snapshot:
        return Snapshot(self.store.add(partial(self._copy_weights, source)), source)

    def add_adapter(self, snapshot: Snapshot, is_new: bool) -> None:
        """One that `is_new` must also be for the running weights. Others were for earlier ones."""
        decoder = self.rank.runner.decoder
        assert decoder.slots
        folder = self._ensure(snapshot, self._copy_adapter)
        if snapshot.digest not in self._known:
            base = stored_weights(self.rank.config, self._current)
            adapter = read_adapter(folder, decoder.spec, decoder.slots, base, is_new)
            if adapter.config.use_dora and not self._is_intact():
                raise StartupError(f"DoRA reads the base weights, and {OVERWRITTEN}")
            self._known[snapshot.digest] = adapter

    def stage(self, snapshot: Snapshot) -> set[str]:
        """Checks new weights, for `load_staged`, and returns this rank's leftovers."""
        format = UpdatedWeights(self._ensure(snapshot, self._copy_weights))
        if format != self._staged.format:
            staged, runner = replace(self.rank.checkpoint, format=format), self.rank.runner
            self._leftovers = check_weights(self.rank.config, staged, runner.decoder, runner.device)
            self._staged = staged
        return self._leftovers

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

    def _is_intact(self) -> bool:
        """Whether the running weights' files still hold them. Snapshots never change."""
        if self._current is not self.rank.checkpoint:
            return True
        try:
            return weight_version(self.rank.config, self._current) == self._first_version
        except (OSError, StartupError):
            return False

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

    def _attempt(self, method: str, arguments: tuple[Any, ...]) -> Any:
        """Its error names the user's files, and not our copies."""
        if isinstance(outcome := super()._attempt(method, arguments), StartupError):
            return StartupError(self.store.without_folders(str(outcome)))
        return outcome
