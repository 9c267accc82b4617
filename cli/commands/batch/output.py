"""A batch's output, which is also the only record of how far the batch has come."""

import fcntl
import os
from codecs import BOM_UTF8
from collections.abc import Container, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lockstep.cli.commands.batch.input import ID_PREFIX
from lockstep.engine.errors import LockstepError

_OPENING = b'{"id":"' + ID_PREFIX.encode()  # of every record
_CANCELLED = b"\x18"  # ASCII's CAN. It opens a line while that is being erased


class Source(NamedTuple):
    """What gave an answer, as far as is known."""

    model: str | None  # the name that was asked for
    checkpoint: str | None  # the MODEL, if the batch started the server itself


class Response(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    status_code: int
    request_id: str
    body: Any
    model: str | None = None
    checkpoint: str | None = None

    @property
    def source(self) -> Source:
        """What gave it. A record that names no model is judged by the name in the reply."""
        named = self.body.get("model") if isinstance(self.body, dict) else None
        return Source(self.model or (named if isinstance(named, str) else None), self.checkpoint)


class Error(BaseModel):
    code: str
    message: str
    line: int


class Record(BaseModel):
    id: str = Field(pattern=f"^{ID_PREFIX}")
    custom_id: str | None
    response: Response | None
    error: Error | None


class Output:
    """The file, as earlier runs left it. It is changed in place, so resuming needs no room."""

    def __init__(self, file: IO[bytes], path: Path, ids: Container[str]) -> None:
        """Only reads. Refuses a file with anything but answers to these `ids`, and failures."""
        self.answered: dict[str, Source] = {}  # by earlier runs
        self._file = file
        self._stale: list[range] = []  # the lines between answers, without their line feeds
        self._gaps: list[range] = []  # from one answer's last brace to the next one's line
        self._end = 0  # of the last answer

        sources: dict[Source, Source] = {}  # so that equal ones are held once
        stale: list[range] = []
        start = 0
        for number, line in enumerate(file, 1):
            record = record_in(line, f"line {number} of {path}")
            if record and record.response and not record.error:
                if record.id not in ids or record.id in self.answered:
                    raise LockstepError(
                        f"line {number} of {path} answers a request that is not in the input, or "
                        "has changed, as another --model changes it: restore it, or name a new file"
                    )
                source = record.response.source
                self.answered[record.id] = sources.setdefault(source, source)
                if stale:
                    self._stale += stale
                    self._gaps.append(range(self._end, start))
                stale, self._end = [], start + len(line.rstrip())
            else:
                stale.append(range(start, start + len(line) - 1))
            start += len(line)

    def keep_only_answers(self) -> None:
        """Drops failures, to be tried again, and a line that a kill cut short.

        Those between answers become spaces at the end of a line. No answer moves, and the file
        can be resumed wherever a kill lands among these writes.
        """
        self._file.truncate(self._end)
        if self._end:
            self._write_at(self._end, b"\n")
        for line in filter(None, self._stale):
            self._write_at(line.start, _CANCELLED)
            self._write_at(line.start + 1, b" " * (len(line) - 1))
            self._write_at(line.start, b" ")
        for gap in self._gaps:
            self._write_at(gap.start, b" " * (len(gap) - 1) + (b"\n" if gap.start else b" "))
        self._file.seek(0, os.SEEK_END)

    def append(self, record: Record) -> None:
        self._file.write(record.model_dump_json().encode() + b"\n")
        self._file.flush()

    def _write_at(self, offset: int, content: bytes) -> None:
        self._file.seek(offset)
        self._file.write(content)
        self._file.flush()


@contextmanager
def opened(path: Path, ids: Container[str]) -> Iterator[Output]:
    """Opens the output, creating it if need be, and locks other batches out."""
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise LockstepError(f"another batch is writing {path}") from None
        yield Output(file, path, ids)


def record_in(line: bytes, place: str) -> Record | None:
    try:
        return Record.model_validate_json(line.removeprefix(BOM_UTF8))
    except ValidationError as error:
        is_cut_short = not line.endswith(b"\n") and _OPENING.startswith(line[: len(_OPENING)])
        if is_cut_short or line.startswith(_CANCELLED) or not line.strip():
            return None
        raise LockstepError(f"{place} is not a batch's output: name a new file") from error
