"""A hub cache on a read-only volume."""

import os
from pathlib import Path

import pytest
from huggingface_hub import constants

from lockstep.engine.checkpoint.hub import download_cache, read_only_snapshot

COMMIT = "a" * 40


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--org--model"
    (snapshot := repository / "snapshots" / COMMIT).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return snapshot


@pytest.fixture
def read_only(tmp_path, monkeypatch):
    """Permissions would not stop root."""
    access = os.access

    def may(path, mode):
        return access(path, mode) and not (mode & os.W_OK and Path(path).is_relative_to(tmp_path))

    monkeypatch.setattr(os, "access", may)


@pytest.mark.parametrize("revision", [None, "main", COMMIT])
def test_what_it_holds_is_used(snapshot, read_only, revision):
    assert read_only_snapshot("org/model", revision) == snapshot


@pytest.mark.parametrize(
    ("name", "revision"), [("org/other", None), ("org/model", "v2"), ("not a name", None)]
)
def test_what_it_lacks_is_downloaded_to_the_users_own_cache(snapshot, read_only, name, revision):
    assert read_only_snapshot(name, revision) is None
    assert download_cache() == str(Path("~/.cache/huggingface/hub").expanduser())


def test_a_writable_cache_is_left_to_the_hubs_client(snapshot):
    assert (read_only_snapshot("org/model", None), download_cache()) == (None, None)
