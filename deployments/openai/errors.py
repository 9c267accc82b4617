"""Every failure, in OpenAI's shape."""

import logging
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from lockstep.engine.errors import LockstepError, RequestError, UnavailableError

logger = logging.getLogger(__name__)


class UnknownModelError(RequestError):
    pass


def describe_error(error: Exception) -> tuple[int, dict[str, Any]]:
    """The HTTP status and the body."""
    message, code = str(error), None
    match error:
        case UnknownModelError():
            status, code = 404, "model_not_found"
        case RequestError():
            status = 400
        case HTTPException():
            status, message = error.status_code, error.detail
        case UnavailableError():
            status = 503
        case LockstepError():
            status = 500
        case _:
            logger.error("A request failed in the gateway", exc_info=error)
            status, message = 500, "the server failed on this request; its log has the cause"
    kind = "invalid_request_error" if status < 500 else "server_error"
    field = error.field if isinstance(error, RequestError) else None
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


async def _respond(request: Request, error: Exception) -> Response:
    status, body = describe_error(error)
    return JSONResponse(body, status, error.headers if isinstance(error, HTTPException) else None)


ERROR_HANDLERS = dict.fromkeys([LockstepError, HTTPException, Exception], _respond)
