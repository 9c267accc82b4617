"""A failed call as a status, a message and the field at fault."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from lockstep.deployments.frontend.keys import ForbiddenError, KeyRefusedError
from lockstep.deployments.frontend.rate_limits import RateLimitError
from lockstep.engine.errors import (
    ContextLengthError,
    LockstepError,
    OverloadedError,
    RequestError,
    UnavailableError,
    first_problem,
)

logger = logging.getLogger(__name__)

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class NotFoundError(RequestError):
    """The request names something that the server does not have."""


class WrongTaskError(RequestError):
    """The model cannot serve this route."""


class UnknownModelError(NotFoundError):
    def __init__(self, name: str, served: Sequence[str] = ()) -> None:
        others = f"; this server has {', '.join(served)}" if served else ""
        super().__init__(f"there is no model {name[:200]!r}{others}", "model")


class Failure(NamedTuple):
    """An error as its caller is told of it. `status` is HTTP's, which gRPC translates."""

    status: int
    message: str
    field: str | None = None
    code: str | None = None
    retry_after_s: int | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        match error:
            case UnknownModelError():
                return cls(404, str(error), error.field, "model_not_found")
            case NotFoundError():
                return cls(404, str(error), error.field)
            case WrongTaskError():
                return cls(400, str(error), error.field, "wrong_task")
            case ForbiddenError():
                return cls(403, str(error), error.field, "permission_denied")
            case ContextLengthError():
                return cls(400, str(error), error.field, "context_length_exceeded")
            case RequestError():
                return cls(400, str(error), error.field)
            case HTTPException():
                return cls(error.status_code, error.detail)
            case ClientDisconnect():
                return cls(400, "the connection closed before the body had arrived")
            case KeyRefusedError():
                return cls(401, str(error), code="invalid_api_key")
            case RateLimitError():
                return cls(429, str(error), None, "rate_limit_exceeded", error.retry_after_s)
            case OverloadedError():
                return cls(429, str(error), code="overloaded", retry_after_s=1)
            case UnavailableError():
                return cls(503, str(error), retry_after_s=5)
            case LockstepError():
                return cls(500, str(error))
        logger.error("A request failed in the gateway", exc_info=error)
        return cls(500, "the server failed on this request; its log has the cause")

    def for_openai(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {
            "error": {"message": self.message, "type": kind, "param": self.field, "code": self.code}
        }

    def for_anthropic(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(
            self.status, "invalid_request_error" if self.status < 500 else "api_error"
        )
        # Agents compact their conversation on these words.
        lead = "prompt is too long: " * (self.code == "context_length_exceeded")
        return {"type": "error", "error": {"type": kind, "message": lead + self.message}}

    def for_path(self, path: str) -> dict[str, Any]:
        """In the shape of the protocol that has this HTTP route."""
        if path.startswith("/v1/messages"):
            return self.for_anthropic()
        if path.endswith("/rerank"):  # Cohere's clients read the message at the top
            return self.for_openai() | {"message": self.message}
        return self.for_triton() if path.startswith("/v2") else self.for_openai()

    def for_triton(self) -> dict[str, Any]:
        return {"error": self.message}


@contextmanager
def naming_the_field(spellings: dict[str, str] | None = None) -> Iterator[None]:
    """Makes errors in the block name their field, as the caller spells it if `spellings` has it."""
    try:
        yield
    except ValidationError as error:
        field, problem = first_problem(error)
        field = (spellings or {}).get(field.partition("[")[0], field)
        raise RequestError(f"{field or 'the request body'}: {problem}", field or None) from error
    except RequestError as error:
        if not (error.field and (spelling := (spellings or {}).get(error.field))):
            raise
        raise type(error)(str(error).replace(error.field, spelling, 1), spelling) from error
