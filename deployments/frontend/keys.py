"""API keys. Only their digests are kept, or sent through Ray."""

import hmac
import os
import re
from collections.abc import Iterable
from hashlib import sha256

from lockstep.engine.errors import LockstepError, StartupError

KEY_VARIABLE = "LOCKSTEP_API_KEY"


class KeyRefusedError(LockstepError):
    """The call has no valid API key."""


def digests_of(keys: Iterable[str], source: str) -> list[str]:
    """The keys' digests. An empty key is refused: it is most often an unset variable."""
    keys = list(keys)
    if not all(re.fullmatch(r"[!-+\--~]+", key) for key in keys):
        raise StartupError(f"{source}: a key must be printable ASCII with no space or comma")
    return [sha256(key.encode()).hexdigest() for key in keys]


def digests_from_environment() -> list[str]:
    if (keys := os.environ.get(KEY_VARIABLE)) is None:
        return []
    return digests_of(keys.replace(",", " ").split() or [""], KEY_VARIABLE)


def tenant_of(authorizations: Iterable[str], digests: list[str]) -> str:
    """The digest of the first valid `Bearer KEY`. With no keys, all callers are one tenant."""
    if not digests:
        return ""
    for authorization in authorizations:
        scheme, _, key = authorization.strip().partition(" ")
        offered = sha256(key.strip().encode()).hexdigest()
        matches = [hmac.compare_digest(offered, digest.lower()) for digest in digests]
        if scheme.lower() == "bearer" and any(matches):
            return offered
    raise KeyRefusedError("send a valid API key, as the header Authorization: Bearer KEY")
