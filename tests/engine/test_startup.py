"""A start-up that cannot succeed ends at once, on every rank, and names its cause."""

import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch

from lockstep.engine.devices import requirements
from lockstep.engine.devices.device import Gpu
from lockstep.engine.distributed import world as distributed
from lockstep.engine.distributed.channel import Channel, Rendezvous, join
from lockstep.engine.errors import StartupError
from lockstep.engine.sampling.sampler import Sampler
from support.engines import driving
from support.startup import as_gpu, follow, run_out_of_memory

pytestmark = pytest.mark.timeout(90)  # a collective would wait for 300 s

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 8, "kv_cache_tokens": 64}


def start(model, **settings):
    with driving(model, **SMALL, **settings) as driver:
        return driver.tokens([5, 6], max_tokens=3, seed=0, ignore_eos=True)


def test_warming_up_changes_no_reply(tiny_model, forked_followers):
    expected = start(tiny_model)
    forked_followers.target = partial(follow, {})
    with as_gpu():
        assert start(tiny_model, tensor_parallel_size=2, shared_memory=False) == expected


@pytest.mark.parametrize("method", ["configure", "sample", "score"])
def test_a_broken_sampler_does_not_start_as_healthy(tiny_model, monkeypatch, method):
    monkeypatch.setattr(Sampler, method, mock.Mock(side_effect=RuntimeError("ptxas failed")))
    with as_gpu(), pytest.raises(StartupError, match="RuntimeError: ptxas failed"):
        start(tiny_model)


def test_a_sampler_with_memory_for_only_one_row_does_not_either(tiny_model, monkeypatch):
    sample = Sampler.sample

    def cramped(sampler, logits, *rest):
        return (run_out_of_memory if len(logits) > 1 else sample)(sampler, logits, *rest)

    monkeypatch.setattr(Sampler, "sample", cramped)
    with as_gpu(), pytest.raises(StartupError, match=r"out of memory: .*--max-num-seqs"):
        start(tiny_model)


@pytest.mark.parametrize(
    ("rank", "fault", "cause"),
    [
        (0, "warming up", "out of memory on rank 0"),
        (2, "warming up", "out of memory on rank 2"),
        (1, "allocating the cache", "out of memory on rank 1"),
        (1, "dying", "rank 1 died"),
    ],
)
def test_one_rank_s_failure_ends_the_others_wait(tiny_model, forked_followers, rank, fault, cause):
    forked_followers.target = partial(follow, {rank: fault})
    with as_gpu(None if rank else fault), pytest.raises(StartupError, match=cause):
        start(tiny_model, tensor_parallel_size=3, shared_memory=False)
    assert not torch.distributed.is_initialized()


def test_a_group_that_forms_after_another_rank_has_failed_is_left_too(
    tiny_model, forked_followers, monkeypatch
):
    c10d, leader = torch.distributed.distributed_c10d, os.getpid()
    publish, has_failed = c10d._update_default_pg, threading.Event()

    def publish_late(group):
        if group is not None and os.getpid() == leader:
            has_failed.wait()
        publish(group)

    def abort():
        distributed.abort_collectives()
        has_failed.set()

    monkeypatch.setattr(c10d, "_update_default_pg", publish_late)
    monkeypatch.setattr("lockstep.engine.distributed.startup.abort_collectives", abort)
    forked_followers.target = partial(follow, {1: "warming up"})
    with as_gpu(), pytest.raises(StartupError, match="out of memory on rank 1"):
        start(tiny_model, tensor_parallel_size=2, shared_memory=False)
    assert not torch.distributed.is_initialized()


def test_a_group_that_broke_while_it_formed_does_not_hinder_the_next(tiny_model):
    broken = RuntimeError("Connection closed by peer")
    with (
        mock.patch("torch.distributed.distributed_c10d.ProcessGroupGloo", side_effect=broken),
        pytest.raises(StartupError, match="closed by peer"),
    ):
        start(tiny_model, tensor_parallel_size=2)
    assert start(tiny_model, tensor_parallel_size=2) == start(tiny_model)


def test_even_a_wait_that_nothing_can_end(tiny_model, forked_followers, monkeypatch):
    never = threading.Event()
    forked_followers.target = partial(follow, {1: "joining"})
    monkeypatch.setattr("lockstep.engine.core.start.form_group", lambda *_: never.wait())
    monkeypatch.setattr("lockstep.engine.distributed.startup._UNWINDING_S", 0.1)
    with as_gpu(), pytest.raises(StartupError, match="out of memory on rank 1"):
        start(tiny_model, tensor_parallel_size=2)
    never.set()


def test_a_follower_that_dies_before_it_joins_is_not_waited_for(tiny_model, forked_followers):
    forked_followers.target = print
    with pytest.raises(StartupError, match="rank 1 died"):
        start(tiny_model, tensor_parallel_size=2)


def test_ctrl_c_while_loading_leaves_no_thread_inside_pytorch(tiny_model, forked_followers):
    def interrupted(*_):
        assert threading.current_thread() is threading.main_thread()
        raise KeyboardInterrupt

    with (
        mock.patch("lockstep.engine.core.weights.WeightLoader", interrupted),
        pytest.raises(KeyboardInterrupt),
    ):
        start(tiny_model, tensor_parallel_size=2)


@pytest.fixture
def cuda():
    h100 = {"get_device_name.return_value": "H100", "get_device_capability.return_value": (9, 0)}
    with mock.patch("torch.cuda", **h100) as described:
        yield described


def test_an_old_driver_gets_advice(cuda):
    cause = "The NVIDIA driver on your system is too old (found version 11040).\nPlease update it"
    cuda.get_device_name.side_effect = cuda.get_device_capability.side_effect = RuntimeError(cause)
    with pytest.raises(StartupError, match=r"too old \(found version 11040\): install an NVIDIA"):
        Gpu(0, timeout_s=1)


@pytest.mark.parametrize("variables", [{"PATH": ""}, {"CC": "absent-cc"}])
def test_a_missing_compiler_gets_advice(cuda, monkeypatch, variables):
    monkeypatch.delenv("CC", raising=False)
    with mock.patch.dict(os.environ, variables), pytest.raises(StartupError, match="install gcc"):
        Gpu(0, timeout_s=1)


@pytest.mark.parametrize(
    ("capability", "triton", "is_refused"),
    [
        ((7, 5), "3.7.1", True),
        ((9, 0), "3.6.0", False),
        ((10, 0), "3.6.0", True),
        ((12, 0), "3.7.0", True),
        ((10, 0), "3.7.1", False),
        ((10, 3), "3.10.0+git1", False),
    ],
)
def test_blackwell_needs_a_triton_that_fences_its_loads(
    cuda, monkeypatch, capability, triton, is_refused
):
    cuda.get_device_capability.return_value = capability
    monkeypatch.setattr(requirements, "version", lambda _: triton)
    assert bool(requirements.gpu_problem(0)) == is_refused


@pytest.mark.parametrize(
    ("leader", "given", "expected"),
    [
        ("10.0.0.7", {}, ("eth1", "=eth1")),
        ("10.0.0.7", {"NCCL_SOCKET_IFNAME": "ib"}, ("eth1", "ib")),
        ("127.0.0.1", {}, ("lo", "=lo")),
    ],
)
def test_nccl_uses_exactly_the_interface_that_reaches_the_leader(
    monkeypatch, leader, given, expected
):
    monkeypatch.setattr(distributed, "_interface_towards", {"10.0.0.7": "eth1"}.get)
    for name in ("dist", "TCPStore", "FileStore"):
        monkeypatch.setattr(distributed, name, mock.Mock(**{"return_value.port": 1}))
    with mock.patch.dict(os.environ, given, clear=True):
        distributed.join_world(Channel(leader_host=leader), torch.device("cuda", 0), 1)
        assert (os.environ["GLOO_SOCKET_IFNAME"], os.environ["NCCL_SOCKET_IFNAME"]) == expected


@pytest.mark.parametrize("greeting", [b"", b"\0\0", b"GET / HTTP/1.1\r\n\r\n"])
def test_a_stranger_at_the_rendezvous_does_not_stop_the_group(monkeypatch, greeting):
    monkeypatch.setattr("lockstep.engine.distributed.channel._HANDSHAKE_S", 1)
    endpoint = (rendezvous := Rendezvous("127.0.0.1")).endpoint
    with ThreadPoolExecutor() as pool, socket.create_connection(("127.0.0.1", endpoint.port)) as it:
        it.sendall(greeting)
        joining = pool.submit(join, endpoint, 1, 2)
        leader, follower = rendezvous.await_followers(2), joining.result()
        threading.Timer(1.5, follower.all_gather_object, ["late"]).start()  # no timeout is left
        assert leader.all_gather_object("early") == ["early", "late"]
