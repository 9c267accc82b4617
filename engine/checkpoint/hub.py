"""A repository on the Hugging Face hub, with passing faults retried and lasting ones explained.

The hub's client is slow to import, and most processes never need it, so it is imported on use.
"""

import logging
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from tenacity import (
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_after_attempt,
    wait_exponential,
    wait_random,
)

from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

_ATTEMPTS = 5
_BACK_OFF = wait_exponential(multiplier=0.5) + wait_random(max=0.5)  # about 9 s in all
_TOKEN = "set HF_TOKEN, on every machine that loads the model, to a token of an account"

_Result = TypeVar("_Result")


class HubError(StartupError):
    """The hub did not supply what it was asked for."""


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str | None = None
    cache: str | None = None

    def download(self, patterns: Iterable[str]) -> Path:
        """The snapshot's folder, named after its commit, once it holds the files that match."""
        from huggingface_hub import snapshot_download

        fetch = partial(
            snapshot_download,
            self.name,
            revision=self.revision,
            cache_dir=self.cache or download_cache(),
            allow_patterns=list(patterns),
        )
        return Path(self._ask(fetch))

    def file_names(self, attempts: int = _ATTEMPTS) -> list[str]:
        from huggingface_hub import HfApi

        listing = partial(HfApi().list_repo_files, self.name, revision=self.revision)
        return self._ask(listing, attempts)

    def _ask(self, call: Callable[[], _Result], attempts: int = _ATTEMPTS) -> _Result:
        retrying = Retrying(
            retry=retry_if_exception(_may_pass),
            stop=stop_after_attempt(attempts),
            wait=_BACK_OFF,
            before_sleep=self._log_retry,
            reraise=True,
        )
        try:
            return retrying(call)
        except Exception as error:  # the hub's client raises its HTTP library's errors, too
            raise HubError(self._explain(error)) from error

    def _log_retry(self, state: RetryCallState) -> None:
        cause = _one_line(state.outcome and state.outcome.exception())
        logger.warning("Asking the hub for %s again, after: %s", self.name, cause)

    def _explain(self, error: Exception) -> str:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return (
                f"{self.name} is gated: accept its terms on the hub, and {_TOKEN} that has done so"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return (
                f"{self.name} is neither a folder nor a public repository on the hub. "
                f"If it is private, {_TOKEN} that may read it"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return f"{self.name} has no revision {self.revision!r} on the hub"
        if {401, 403} & set(map(_status, _causes(error))):
            return f"the hub refused access to {self.name}: {_TOKEN} that may read it"
        return f"{self.name} is not a folder, and the hub did not supply it: {_one_line(error)}"


def _may_pass(error: BaseException) -> bool:
    """Whether the hub was busy or out of reach. Its HTTP library differs between its versions."""
    for cause in _causes(error):
        if status := _status(cause):
            return status in (408, 429) or status >= 500
        if any(kind.__name__ == "TransportError" for kind in type(cause).__mro__):
            return True
    return False


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _one_line(error: object) -> str:
    return " ".join(str(error).split())


def read_only_snapshot(name: str, revision: str | None) -> Path | None:
    """A model's folder in a read-only cache. The hub is not asked: no new commit would fit."""
    from huggingface_hub import snapshot_download

    if not _is_read_only():
        return None
    try:
        # With no file allowed, a cache that holds only one format of weights counts as whole.
        return Path(
            snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=[])
        )
    except (FileNotFoundError, ValueError):  # a name that is invalid is reported by the download
        return None


def download_cache() -> str | None:
    """Where downloads go. None is the hub's own choice."""
    return str(Path.home() / ".cache" / "huggingface" / "hub") if _is_read_only() else None


def _is_read_only() -> bool:
    from huggingface_hub import constants

    cache = Path(constants.HF_HUB_CACHE).absolute()
    nearest = next(folder for folder in (cache, *cache.parents) if os.access(folder, os.F_OK))
    return not os.access(nearest, os.W_OK)
