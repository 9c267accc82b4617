"""A checksum of every byte of a file, cheap enough to take of a large model at each start.

The pieces of a file are summed on all cores, just after loading has put them in the page cache.
A large file's checksum is then kept on disk, so that the other ranks of a host, and later starts,
read nothing. It tells versions of a model apart; it is no defence against a forger.
"""

import fcntl
import os
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from hashlib import blake2b
from pathlib import Path

from lockstep.engine.checkpoint.hub import download_cache

_PIECE_BYTES = 4 * 2**20
_MOST_THREADS = 32  # more would only wait for memory
_LEAST_REMEMBERED_BYTES = 64 * 2**20
_DIGEST_BYTES = 16


def checksum_of_all(paths: Iterable[Path], remembers: bool = True) -> str:
    """Of these files' contents, in this order."""
    return _digest(" ".join(map(checksum if remembers else _computed, paths)).encode())[:16]


def checksum(path: Path) -> str:
    if path.stat().st_size >= _LEAST_REMEMBERED_BYTES:
        with suppress(OSError, ValueError):  # the cache may be full, read-only or no folder
            return _remembered(path)
    return _computed(path)


def _remembered(path: Path) -> str:
    """A note is trusted while the file's change time, which no program can set, stays the same."""
    from huggingface_hub import cached_assets_path  # slow to import

    assets = Path(elsewhere).with_name("assets") if (elsewhere := download_cache()) else None
    folder = cached_assets_path("lockstep", subfolder="checksums", assets_dir=assets)
    with (folder / _digest(os.fsencode(path.resolve()))).open("a+") as note:
        fcntl.flock(note, fcntl.LOCK_EX)  # one process reads the file, and the rest wait for it
        status = path.stat()
        state = f"{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
        note.seek(0)
        noted_state, _, digest = note.read().partition(" ")
        if noted_state != state or len(digest) != 2 * _DIGEST_BYTES:
            digest = _computed(path)
            note.truncate(0)
            note.write(f"{state} {digest}")
        return digest


def _computed(path: Path) -> str:
    if path.stat().st_size < _LEAST_REMEMBERED_BYTES:  # so few pieces would give too few bits
        return _digest(path.read_bytes())
    threads = min(os.cpu_count() or 1, _MOST_THREADS)
    with path.open("rb") as file, ThreadPoolExecutor(threads) as pool:
        starts = range(0, path.stat().st_size, _PIECE_BYTES)
        return _digest(b"".join(pool.map(partial(_crc_of_piece, file.fileno()), starts)))


def _crc_of_piece(descriptor: int, start: int) -> bytes:
    return zlib.crc32(os.pread(descriptor, _PIECE_BYTES, start)).to_bytes(4)


def _digest(content: bytes) -> str:
    return blake2b(content, digest_size=_DIGEST_BYTES).hexdigest()
