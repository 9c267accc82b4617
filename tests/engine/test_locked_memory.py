"""RDMA's need of locked memory, on a machine described by files laid out as Linux has them."""

import resource
from unittest import mock

import pytest

from lockstep.engine.devices import requirements
from lockstep.engine.errors import StartupError

MIB = 2**20


@pytest.fixture
def start(tmp_path, monkeypatch):
    def start(limit=8 * MIB, device="uverbs0", port="4: ACTIVE", capabilities=0, **variables):
        files = {
            f"dev/{device}": "",
            "sys/mlx5_0/ports/1/state": port,
            "status": f"Name:\tray::RankActor\nCapEff:\t{capabilities:016x}\n",
        }
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(requirements, "_RDMA_DEVICES", tmp_path / "dev")
        monkeypatch.setattr(requirements, "_RDMA_ADAPTERS", tmp_path / "sys")
        monkeypatch.setattr(requirements, "_PROCESS_STATUS", tmp_path / "status")
        with (
            mock.patch.dict("os.environ", variables, clear=True),
            mock.patch("resource.getrlimit", return_value=(65536, limit)),
            mock.patch("resource.setrlimit") as set_limit,
        ):
            requirements.require_lockable_memory()
        return set_limit.call_args.args

    return start


@pytest.mark.parametrize("machine", [{}, {"NCCL_IB_DISABLE": "0"}, {"capabilities": 0xA80425FB}])
def test_a_runtimes_default_limit_is_refused_with_the_way_out(start, machine):
    with pytest.raises(StartupError, match=r"limit is 8192 KiB.*LimitMEMLOCK=infinity"):
        start(**machine)


@pytest.mark.parametrize(
    "machine",
    [
        {"limit": resource.RLIM_INFINITY},
        {"limit": 4096 * MIB},
        {"capabilities": 0x4000},
        {"device": "rdma_cm"},
        {"port": "1: DOWN"},
        {"NCCL_IB_DISABLE": "1"},
        {"NCCL_NET": "Socket"},
    ],
    ids=str,
)
def test_any_other_machine_starts_and_may_lock_up_to_its_hard_limit(start, machine):
    limit = machine.get("limit", 8 * MIB)
    assert start(**machine) == (resource.RLIMIT_MEMLOCK, (limit, limit))
