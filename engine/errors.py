"""Errors whose message is meant for the user, as it stands."""

from pathlib import Path

from pydantic import ValidationError


class LockstepError(Exception):
    """The base of every error that Lockstep raises on purpose."""


class StartupError(LockstepError):
    """The model cannot be served with these files and settings."""


class RequestError(LockstepError):
    """The request is at fault, in `field` if one can be named."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field


class ContextLengthError(RequestError):
    """The prompt, or the reply that it asks for, does not fit in the context."""


class GenerationError(LockstepError):
    """A valid request failed while it ran."""


class UnavailableError(LockstepError):
    """No engine can take the request now. A retry may succeed."""


class OverloadedError(UnavailableError):
    """The queue is full."""


def first_line(error: Exception) -> str:
    """PyTorch appends a C++ stack."""
    return str(error).partition("\n")[0]


def first_problem(error: ValidationError) -> tuple[str, str]:
    """The path of the field at fault, such as `messages[0].role`, and what is wrong with it."""
    problem = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:80]}" for step in problem["loc"])
    if problem["type"] == "extra_forbidden":
        problem["msg"] = "this key is not supported"
    message = problem["msg"].removeprefix("Value error, ")
    return "".join(steps).removeprefix("."), message[:1].lower() + message[1:]


def invalid_file(path: Path, error: ValidationError) -> StartupError:
    """The error for a file that does not fit its schema."""
    return StartupError(": ".join(filter(None, [str(path), *first_problem(error)])))
