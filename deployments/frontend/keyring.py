"""The keys that a gateway accepts: those of its settings, and those of a file that it watches."""

import asyncio
import logging
from collections.abc import Iterable
from pathlib import Path

from lockstep.deployments.config import ServerConfig
from lockstep.deployments.frontend.key_file import read_key_file
from lockstep.deployments.frontend.keys import (
    KeyRefusedError,
    Rights,
    digest_of,
    digests_from_environment,
)
from lockstep.engine.errors import StartupError

logger = logging.getLogger(__name__)

_POLL_S = 0.5


class Keyring:
    """Rights by a key's digest. A bad file changes nothing, and no file opens the server."""

    def __init__(self) -> None:
        self.is_stale = False  # whether the file, as it is now, could not be read
        self.by_name: dict[str, Rights] = {}
        self._unnamed: dict[str, Rights] = {}
        self._named: dict[str, Rights] | None = {}  # None if the file has never been read
        self._path: Path | None = None
        self._loaded_stamp: object = None
        self._served: set[str] = set()

    @property
    def lacks_file(self) -> bool:
        return self._named is None

    def configure(self, config: ServerConfig) -> None:
        digests = map(str.lower, config.api_key_sha256 + digests_from_environment())
        self._unnamed = dict.fromkeys(digests, Rights())
        self._served = {name for model in config.models for name in model.names}
        if (path := config.api_keys_file) != self._path:
            self._path, self._named, self.is_stale = path, None if path else {}, False
            if path:
                self._load(path)

    def identify(self, authorizations: Iterable[str]) -> tuple[str, Rights]:
        """The tenant and rights of the first valid `Bearer KEY`. With no keys, all are one caller.

        Digests are compared, so the time that it takes tells nothing of a key.
        """
        if not (self._unnamed or self._path):
            return "", Rights()
        for authorization in authorizations:
            scheme, _, key = authorization.strip().partition(" ")
            digest = digest_of(key.strip())
            rights = (self._named or {}).get(digest) or self._unnamed.get(digest)
            if rights and scheme.lower() == "bearer":
                # A name's keys are one tenant. The space keeps it apart from any key's digest.
                return digest_of(f"name {rights.name}") if rights.name else digest, rights
        raise KeyRefusedError("send a valid API key, as the header Authorization: Bearer KEY")

    async def watch(self) -> None:
        """Reads the file when it has changed and then rested: an editor may be half way through."""
        last = None
        while True:
            await asyncio.sleep(_POLL_S)
            if path := self._path:
                stamp = await asyncio.to_thread(_stamp, path)
                if stamp == last != self._loaded_stamp:
                    await asyncio.to_thread(self._load, path)
                last = stamp

    def _load(self, path: Path) -> None:
        self._loaded_stamp = _stamp(path)
        try:
            named = read_key_file(path)
        except StartupError as error:
            self.is_stale = path == self._path
            logger.error("The named keys stay as they were: %s", error)
            return
        if path == self._path:  # the settings may have changed meanwhile
            self._named, self.is_stale = named, False
            self.by_name = {rights.name: rights for rights in named.values()}
            logger.info("Read %d named key(s) from %s", len(named), path)
            for name in {name for it in named.values() for name in it.models or ()} - self._served:
                logger.warning("%s names the model %r, which is not served", path, name)


def _stamp(path: Path) -> object:
    """What changes when the file does, or when Kubernetes points its link at another."""
    try:
        status = path.expanduser().stat()
    except OSError as error:
        return error.errno
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
