"""API keys and their rights. Only their digests are kept, or sent through Ray."""

import os
import re
from collections.abc import Iterable
from hashlib import sha256
from typing import NamedTuple

from lockstep.engine.errors import LockstepError, RequestError, StartupError

KEY_VARIABLE = "LOCKSTEP_API_KEY"
KEY_PATTERN = r"^[!-+\--~]+$"
KEY_RULE = "a key must be printable ASCII with no space or comma"


class KeyRefusedError(LockstepError):
    """The call has no valid API key."""


class ForbiddenError(RequestError):
    """The call's key is valid, and may not do this."""


class Rights(NamedTuple):
    """What a key may do. The defaults hold for a key with no name, and if there are no keys."""

    name: str = ""
    models: frozenset[str] | None = None  # None is all
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    is_admin: bool = True

    def may_call(self, model_names: list[str]) -> bool:
        return self.models is None or not self.models.isdisjoint(model_names)

    def require_admin(self, deed: str, field: str | None = None) -> None:
        if not self.is_admin:
            raise ForbiddenError(f"{deed} needs a key with `admin: true`", field)


def digest_of(key: str) -> str:
    return sha256(key.encode()).hexdigest()


EMPTY_DIGEST = digest_of("")


def digests_of(keys: Iterable[str], source: str) -> list[str]:
    """The keys' digests. An empty key is refused: it is most often an unset variable."""
    keys = list(keys)
    if not all(re.fullmatch(KEY_PATTERN, key) for key in keys):
        raise StartupError(f"{source}: {KEY_RULE}")
    return list(map(digest_of, keys))


def digests_from_environment() -> list[str]:
    if (keys := os.environ.get(KEY_VARIABLE)) is None:
        return []
    return digests_of(keys.replace(",", " ").split() or [""], KEY_VARIABLE)
