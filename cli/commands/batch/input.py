"""Reads a batch's input, a line at a time."""

import json
import os
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path
from typing import Annotated, Any, Literal, TextIO
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from lockstep.engine.errors import LockstepError, first_problem
from lockstep.engine.request import SamplingSettings

MAX_LINE_CHARACTERS = 2**23
ID_PREFIX = "batch_req_"

_EDGE_BYTES = 4096
# Beside `body`, these are more likely misplaced than labels, and would have changed the answer.
_SETTINGS = (SamplingSettings.model_fields.keys() - {"priority"}) | {
    *("model", "n", "max_completion_tokens", "logprobs", "top_logprobs"),
    *("response_format", "tools", "tool_choice"),
}


_Route = Literal[
    "/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/rerank", "/v1/score"
]


def _route(url: Any) -> str:
    """A line's route. Azure's files leave out `/v1`, and some name a host, which is dropped."""
    return "/v1/" + urlsplit(str(url)).path.lower().strip("/").removeprefix("v1/").removeprefix(
        "v2/"
    )


class Call(BaseModel):
    """One request. Its other keys are the user's labels, and are ignored."""

    custom_id: str = Field(min_length=1, max_length=1024)
    method: Annotated[Literal["POST"], BeforeValidator(lambda word: str(word).upper())] = "POST"
    url: Annotated[_Route, BeforeValidator(_route)]
    body: dict[str, Any]

    @property
    def model(self) -> str | None:
        name = self.body.get("model")
        return name if isinstance(name, str) and name else None

    @model_validator(mode="before")
    @classmethod
    def _has_no_misplaced_setting(cls, line: Any) -> Any:
        match line:
            case {"body": dict() as body} if misplaced := (line.keys() & _SETTINGS) - body.keys():
                raise ValueError(f"{min(misplaced)} is a setting: move it into body, or rename it")
        return line

    @field_validator("body")
    @classmethod
    def _is_not_streamed(cls, body: dict[str, Any]) -> dict[str, Any]:
        if body.get("stream"):
            raise ValueError("a batch cannot stream")
        return body


class _Named(BaseModel):
    custom_id: str = Field(max_length=1024)


@dataclass(frozen=True)
class Line:
    """One line of the input: either a `call` or a `problem`."""

    number: int
    id: str  # a digest of the call, by which its answer is known wherever the line moves
    custom_id: str | None
    call: Call | None = None
    problem: str = ""


def read_lines(path: Path, model: str | None) -> Iterator[Line]:
    """The lines that are not blank. `model`, if given, replaces the one in each body."""
    if _is_one_array(path):
        raise LockstepError(
            f"{path} is one JSON array, but a batch has a request on each line: "
            "`jq -c '.[]'` converts it"
        )
    first_uses: dict[str, int] = {}  # by the digest of a custom_id
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(_bounded_lines(file), 1):
            if text is not None and not text.strip():
                continue
            try:
                call = _parse(text)
                if (first := first_uses.setdefault(_digest(call.custom_id), number)) != number:
                    raise LockstepError(f"custom_id is the same as on line {first}")
            except LockstepError as error:
                yield Line(number, f"{ID_PREFIX}line_{number}", _name_in(text), problem=str(error))
                continue
            if model:
                call.body["model"] = model
            yield Line(number, ID_PREFIX + _digest(call.model_dump()), call.custom_id, call)


def _is_one_array(path: Path) -> bool:
    with path.open("rb") as file:
        opening = file.read(_EDGE_BYTES).removeprefix(BOM_UTF8).lstrip()
        file.seek(max(0, file.seek(0, os.SEEK_END) - _EDGE_BYTES))
        return opening.startswith(b"[") and file.read().rstrip().endswith(b"]")


def _bounded_lines(file: TextIO) -> Iterator[str | None]:
    """The file's lines, with None for one that is too long."""
    while text := file.readline(MAX_LINE_CHARACTERS + 1):
        is_too_long = len(text.removesuffix("\n")) > MAX_LINE_CHARACTERS
        while is_too_long and text and not text.endswith("\n"):
            text = file.readline(MAX_LINE_CHARACTERS)
        yield None if is_too_long else text.strip()


def _parse(text: str | None) -> Call:
    if text is None:
        raise LockstepError(f"the line is over {MAX_LINE_CHARACTERS:,} characters")
    try:
        return Call.model_validate_json(text.encode())
    except UnicodeError as error:
        raise LockstepError("the line is not UTF-8") from error
    except ValidationError as error:
        problem = ": ".join(filter(None, first_problem(error)))
        raise LockstepError(problem.replace(" at line 1 column", " at column")) from error


def _name_in(text: str | None) -> str | None:
    try:
        return _Named.model_validate_json(text or "").custom_id
    except ValidationError:
        return None


def _digest(value: Any) -> str:
    return blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=12).hexdigest()
