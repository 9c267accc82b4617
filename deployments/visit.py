"""One call to the API, whatever its protocol."""

from contextlib import ExitStack
from dataclasses import dataclass, field

LOGGABLE_ID = r"[A-Za-z0-9_.:=+/-]{1,128}"


@dataclass
class Visit:
    id: str  # in the reply and in the logs
    tenant: str  # the digest of its key. Tenants share no cached prefix
    on_leaving: ExitStack = field(default_factory=ExitStack)
