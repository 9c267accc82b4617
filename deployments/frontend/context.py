"""One call to the API, whatever its protocol."""

import re
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from urllib.parse import quote

from lockstep.deployments.frontend.keys import Rights
from lockstep.deployments.frontend.rate_limits import RateLimits
from lockstep.deployments.frontend.tracing import Tracer
from lockstep.engine.request import fresh_id

LOGGABLE_ID = r"[A-Za-z0-9_.:=+/-]{1,128}"


def loggable_id(offered: str) -> str:
    """Of an id that a caller chose, what a log can show without being misread."""
    if re.fullmatch(LOGGABLE_ID, offered):
        return offered
    return quote(offered[:128], errors="replace") or fresh_id()


@dataclass
class RequestContext:
    """Who made a call, what it is called, and what must be closed when it ends."""

    id: str  # in the reply and in the logs
    tenant: str = ""  # a digest of its key, or of that key's name. Tenants share no cached prefix
    rights: Rights = field(default_factory=Rights)
    rate_limits: RateLimits = field(default_factory=RateLimits)  # the gateway's
    tracer: Tracer = field(default_factory=Tracer)  # likewise
    trace_headers: dict[str, str] = field(default_factory=dict)
    began: float = field(default_factory=time.monotonic)
    has_generated: bool = False  # if so, its generation logs it
    weight_version: str = ""  # of all that has been generated for it so far
    cleanup: ExitStack = field(default_factory=ExitStack)
