"""A batch's output, which is also the only record of how far the batch has come."""

import fcntl
import os
import shutil
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lockstep.cli.batch.input import ID_PREFIX
from lockstep.engine.errors import LockstepError

_OPENING = b'{"id":"' + ID_PREFIX.encode()  # of every record


class Response(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    status_code: int
    request_id: str
    body: Any


class Error(BaseModel):
    code: str
    message: str
    line: int


class Record(BaseModel):
    id: str = Field(pattern=f"^{ID_PREFIX}")
    custom_id: str | None
    response: Response | None
    error: Error | None


@dataclass(frozen=True)
class Output:
    file: IO[bytes]
    answered: set[str]  # by earlier runs

    def append(self, record: Record) -> None:
        self.file.write(record.model_dump_json().encode() + b"\n")
        self.file.flush()


@contextmanager
def resumed(path: Path, ids: set[str]) -> Iterator[Output]:
    """Keeps earlier answers. Drops failures, to be tried again, and a line that a kill cut short.

    A file that holds anything but records of these `ids` and failures is left as it is.
    """
    with ExitStack() as stack:
        file = stack.enter_context(path.open("a+b"))
        _lock(file, path)
        file.seek(0)
        kept = stack.enter_context(
            NamedTemporaryFile(dir=path.resolve().parent, prefix=".lockstep-", delete=False)
        )
        stack.callback(Path(kept.name).unlink, missing_ok=True)
        answered: set[str] = set()
        for number, line in enumerate(file, 1):
            record = _record_in(line, f"line {number} of {path}")
            if record and not record.error:
                if record.id not in ids or record.id in answered:
                    raise LockstepError(
                        f"line {number} of {path} answers a request that is not in the input, or "
                        "has changed, as another --model changes it: restore it, or name a new file"
                    )
                answered.add(record.id)
                kept.write(line.rstrip() + b"\n")
        kept.flush()
        os.fsync(kept.fileno())
        _lock(kept, path)
        shutil.copymode(path, kept.name)
        Path(kept.name).replace(path.resolve())
        yield Output(kept, answered)


def _record_in(line: bytes, place: str) -> Record | None:
    try:
        return Record.model_validate_json(line.removeprefix(BOM_UTF8))
    except ValidationError as error:
        is_cut_short = not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)])
        if is_cut_short or not line.strip():
            return None
        raise LockstepError(f"{place} is not a batch's output: name a new file") from error


def _lock(file: IO[bytes], path: Path) -> None:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LockstepError(f"another batch is writing {path}") from None
