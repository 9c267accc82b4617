"""Receives a trainer's broadcasts on one rank. One rank of each host writes them to a snapshot."""

import fcntl
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.checkpoint.snapshots import SnapshotStore
from lockstep.engine.checkpoint.updated import keep_missing_tensors
from lockstep.engine.core.rank import Rank
from lockstep.engine.distributed.service import RankService
from lockstep.engine.distributed.trainer_group import TrainerGroup, join_trainer_group
from lockstep.engine.errors import StartupError, first_line
from lockstep.engine.weight_transfer import InitInfo, TensorInfo, UpdateInfo


class Receiver(RankService):
    """It has a channel of its own, so that a slow trainer holds up no other change."""

    def __init__(
        self, rank: Rank, store: SnapshotStore, current: Callable[[], tuple[Checkpoint, bool]]
    ) -> None:
        """`current` gives the running weights, and whether their files are as they were read."""
        self._store, self._current = store, current
        self._timeout_s = rank.config.step_timeout
        self._trainer: tuple[TrainerGroup, InitInfo] | None = None
        self._writer_lock = (store.root / "writer").open("a")
        self._folder: Path | None = None  # of the update in hand, if this rank writes it
        self._files = 0
        self._failure: str | None = None
        self._digest: str | None = None  # of the last update, so that `finish` can be asked again
        super().__init__(rank.channel, rank.runner.device)

    def join(self, init: InitInfo, first_rank: int) -> None:
        self._leave()
        self.start()  # which drops what an earlier trainer left unfinished
        rank = first_rank + self.channel.rank
        try:
            self._trainer = join_trainer_group(init, rank, self.device, self._timeout_s), init
        except (RuntimeError, OSError) as error:
            address = f"{init.master_address}:{init.master_port}"
            raise StartupError(f"no trainer answered at {address}: {first_line(error)}") from error

    def start(self) -> bool:
        """Drops any unfinished update. False if this rank has no trainer."""
        self._stop_writing()
        self._files, self._failure, self._digest = 0, None, None
        if self._trainer:
            with suppress(BlockingIOError):
                fcntl.flock(self._writer_lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._folder = self._store.new_folder()
        return self._trainer is not None

    def receive(self, update: UpdateInfo) -> bool:
        """False if this rank has no trainer."""
        if not self._trainer:
            return False
        group, init = self._trainer
        try:
            for tensors in update.broadcasts(init):
                size_bytes = sum(each.size_bytes for each in tensors)
                content = torch.empty(size_bytes, dtype=torch.uint8, device=self.device.torch)
                group.broadcast(content)
                self._write(tensors, content)
        except (RuntimeError, OSError, StartupError) as error:
            self._failure = (
                f"the broadcast failed, so the trainer must connect again: {first_line(error)}"
            )
            self._leave()
        if self._failure:
            raise StartupError(self._failure)
        return True

    def finish(self) -> str | None:
        """The digest of the new weights, if this rank wrote any."""
        try:
            if self._failure:
                raise StartupError(self._failure)
            if self._folder and self._files:
                keep_missing_tensors(self._folder, *self._current())
                self._digest = self._store.adopt(self._folder)
            is_kept = self._digest and self._store.folder(self._digest).exists()
            return self._digest if is_kept else None
        except StartupError as error:
            raise StartupError(self._store.without_folders(str(error))) from error
        finally:
            self._stop_writing()

    def _write(self, tensors: list[TensorInfo], content: Tensor) -> None:
        """A failure is kept for later: the trainer would wait for ever on a rank that gave up."""
        if self._failure or not self._folder:
            return
        parts = zip(tensors, content.split([each.size_bytes for each in tensors]), strict=True)
        # Each is copied, which aligns it.
        typed = {
            it.name: part.to("cpu", copy=True).view(getattr(torch, it.dtype)).view(it.shape)
            for it, part in parts
        }
        try:
            save_file(typed, self._folder / f"received-{self._files:07}.safetensors")
        except (OSError, SafetensorError) as error:
            self._failure = f"the weights could not be written to {self._store.root}: {error}"
        self._files += 1

    def _stop_writing(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
            fcntl.flock(self._writer_lock, fcntl.LOCK_UN)
        self._folder = None

    def _leave(self) -> None:
        if self._trainer:
            self._trainer[0].close()
        self._trainer = None
