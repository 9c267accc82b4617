"""A hub cache that is mounted read-only: what it holds is used, and the rest goes elsewhere."""

import os
from pathlib import Path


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
