"""A host's own copies of the weights and adapters that were given to a running model.

Trainers overwrite and delete their folders, and a replica may need the files long after. Each rank
has a folder of snapshots, named by their content. Those of one host share files by hard links, so
a file lasts for as long as any rank wants it, and a dead rank's last until another has taken over.
"""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lockstep.engine.checkpoint.checksums import checksum_of_all
from lockstep.engine.errors import StartupError

Filler = Callable[[Path], None]
"""Writes a snapshot's files into an empty folder."""


def copying(files: Mapping[str, Path]) -> Filler:
    def fill(folder: Path) -> None:
        for name, path in files.items():
            shutil.copyfile(path, folder / name)

    return fill


def find_snapshot(root: Path, digest: str) -> Path | None:
    return next(root.glob(f"rank-*/{digest}"), None)


class SnapshotStore:
    """One rank's snapshots, under the `root` that its host's ranks of a model share."""

    def __init__(self, root: Path) -> None:
        self.root, self._own = root, root / f"rank-{os.getpid()}"
        self._own.mkdir(0o700, parents=True, exist_ok=True)

    def folder(self, digest: str) -> Path:
        return self._own / digest

    def without_folders(self, message: str) -> str:
        """An error's message, with bare names in place of the paths of this store's files."""
        folder = re.escape(str(self._own)) + r"/[\w-]+"
        return re.sub(f" in {folder}(?![/\\w-])|{folder}/(\\d+-)?", "", message)

    def new_folder(self) -> Path:
        """For `adopt`."""
        return Path(tempfile.mkdtemp(prefix="incoming-", dir=self._own))

    def add(self, fill: Filler) -> str:
        """Returns the new snapshot's digest."""
        folder = self.new_folder()
        try:
            fill(folder)
            return self.adopt(folder)
        except OSError as error:
            raise StartupError(f"it could not be copied to {self.root}: {error}") from error
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def adopt(self, folder: Path) -> str:
        digest = checksum_of_all(sorted(folder.iterdir()), remembers=False)
        if not self.folder(digest).exists():
            folder.rename(self.folder(digest))
        return digest

    def ensure(self, digest: str, fillers: Iterable[Filler]) -> Path:
        """A snapshot's folder. If this host lacks it, each filler is tried in turn."""
        with self._locked():  # so one rank fetches it, and the rest link to that
            if not (folder := self.folder(digest)).exists():
                if sibling := find_snapshot(self.root, digest):
                    shutil.copytree(
                        sibling,
                        linked := self.new_folder(),
                        copy_function=os.link,
                        dirs_exist_ok=True,
                    )
                    linked.rename(folder)
                else:
                    self._fetch(digest, fillers)
        return folder

    def remove(self, digest: str) -> None:
        with self._locked():
            shutil.rmtree(self.folder(digest), ignore_errors=True)

    def remove_those_of_dead_ranks(self) -> None:
        with self._locked():
            for folder in self.root.glob("rank-*"):
                if not psutil.pid_exists(int(folder.name.removeprefix("rank-"))):
                    shutil.rmtree(folder, ignore_errors=True)

    def _fetch(self, digest: str, fillers: Iterable[Filler]) -> None:
        causes = []
        for fill in fillers:
            before = set(self._own.iterdir())
            try:
                if (found := self.add(fill)) == digest:
                    return
            except StartupError as error:
                causes.append(str(error))
                continue
            causes.append("its files have changed")
            with suppress(OSError):
                if self.folder(found) not in before:
                    shutil.rmtree(self.folder(found))
        raise StartupError(f"no copy of {digest} can be had: {'; '.join(causes) or 'it is lost'}")

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with (self.root / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
