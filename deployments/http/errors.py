"""Every failure as an HTTP answer, in the shape of the protocol that was asked."""

from difflib import SequenceMatcher

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from lockstep.deployments.frontend.errors import Failure
from lockstep.engine.errors import LockstepError

_LEAST_LIKENESS = 0.7  # of a path to a route, for the route to be what was meant


async def respond_with_error(request: Request, error: Exception) -> Response:
    failure = Failure.of(error)
    if isinstance(error, HTTPException) and failure.status in (404, 405):
        failure = failure._replace(message=_no_such_route(request))
    if caller := request.scope.get("caller"):
        caller.record_refusal(failure)  # `Catalog.admitting` records the calls that it turns away
    headers = error.headers if isinstance(error, HTTPException) else _headers(failure)
    return JSONResponse(failure.for_path(request.scope["path"]), failure.status, headers)


def _headers(failure: Failure) -> dict[str, str]:
    if failure.retry_after_s:
        return {"retry-after": str(failure.retry_after_s)}
    return {"www-authenticate": "Bearer"} if failure.status == 401 else {}


def _no_such_route(request: Request) -> str:
    path = request.scope["path"][:200]
    routes = [route for route in request.app.routes if route.include_in_schema]

    def likeness(route: Route) -> tuple[bool, float]:
        is_match = bool(route.path_regex.fullmatch(path))
        return is_match, SequenceMatcher(a=route.path_format, b=path.lower()).ratio()

    nearest = max(routes, key=likeness)
    advice = f"the nearest is {min(nearest.methods)} {nearest.path_format}"
    if likeness(nearest) < (False, _LEAST_LIKENESS):
        advice = "/openapi.json lists them"
    return f"there is no route {request.method} {path}: {advice}"


ERROR_HANDLERS = dict.fromkeys(
    [LockstepError, HTTPException, ClientDisconnect, Exception], respond_with_error
)
