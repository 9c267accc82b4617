"""There is no GPU here, so the tests that need one describe it to PyTorch's callers."""

import shutil
import sys
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import constants

from lockstep.cli.doctor import checks
from lockstep.cli.main import main


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(checks, "count_gpus", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "NVIDIA H100")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "can_device_access_peer", lambda *_: True)
    monkeypatch.setattr(torch.cuda.nccl, "version", lambda: (2, 28, 9))
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)


def test_this_installation_passes(capsys):
    main(["doctor"])
    report = capsys.readouterr().out
    assert all(name in report for name in checks.CHECKS)


def test_one_broken_library_hides_no_other_finding(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lockstep.kernels.cpu._native", None)
    monkeypatch.setitem(sys.modules, "ray.serve", None)
    with pytest.raises(SystemExit, match=r"failed: Kernels, Ray$"):
        main(["doctor"])
    report = capsys.readouterr().out
    assert "C++17 compiler" in report
    assert "Hub cache" in report


def test_an_old_ray_gets_the_command_that_replaces_it(monkeypatch):
    monkeypatch.setattr(checks, "version", lambda _: "2.40.0")
    verdict, _, fix = checks.ray()
    assert verdict == "failed"
    assert "pip install 'ray[serve]" in fix


def test_a_cache_that_cannot_be_written_fails_unless_nothing_is_fetched(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file" / "hub"))
    for is_offline, verdict in (False, "failed"), (True, "ok"):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
        assert checks.hub_cache().verdict == verdict


def test_a_driver_that_pytorch_cannot_use_is_noticed(monkeypatch, tmp_path):
    monkeypatch.setattr(checks, "_NVIDIA_DRIVER", tmp_path)
    monkeypatch.setattr(checks, "count_gpus", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert "CUDA build" in checks.devices().fix


def test_old_or_mixed_gpus_are_noticed(two_gpus, monkeypatch):
    assert checks.devices() == ("ok", "2 x NVIDIA H100", "")
    monkeypatch.setattr(torch.cuda, "get_device_name", ["NVIDIA H100", "NVIDIA A100"].__getitem__)
    assert checks.devices().verdict == "warning"
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (7, 5)].__getitem__)
    assert checks.devices().verdict == "failed"


def test_dockers_shared_memory_is_too_little_for_nccl(two_gpus, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=64 * 2**20))
    verdict, _, fix = checks.shared_memory()
    assert verdict == "failed"
    assert "--shm-size" in fix


@pytest.mark.parametrize(
    ("setting", "is_usable"),
    [("l", True), ("=lo", True), ("ib9,lo", True), ("^=l", True), ("=l", False), ("^l", False)],
)
def test_nccls_interface_must_exist(two_gpus, monkeypatch, setting, is_usable):
    monkeypatch.setattr(checks.socket, "if_nameindex", lambda: [(1, "lo")])
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", setting)
    assert (checks.nccl().verdict != "failed") == is_usable
