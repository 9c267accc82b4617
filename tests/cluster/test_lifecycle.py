"""Servers from start to stop, on real Ray."""

import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from support.families import WRITERS
from support.models import REAL_MODEL, edit_json
from support.servers import interrupt, is_gone, launching, serving, wait_until

pytestmark = pytest.mark.cluster

BOAT = "A good name for a boat is"


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def test_replicas_of_two_ranks_share_the_work_and_answer_as_one_rank_does(server):
    def seeded(target):
        return target.complete(BOAT, seed=0, logprobs=5).choices[0]

    with serving(REAL_MODEL, "--tp", 2, "--replicas", 2) as pair:
        wait_until(lambda: len(pair.replicas()) == 2)
        assert seeded(pair) == seeded(pair) == seeded(server)
        assert all(replica["generated_tokens"] for replica in pair.replicas())
        with ThreadPoolExecutor(4) as pool:
            assert (
                len(set(pool.map(lambda each: each.complete(BOAT).seed, [pair, server] * 4))) == 8
            )


@pytest.mark.parametrize(
    "stop", [interrupt, lambda process: process.terminate()], ids=["ctrl-c", "term"]
)
def test_stopping_leaves_no_process(tiny_model, stop):
    with serving(tiny_model, "--tp", 2) as server:
        family = descendants(server)
        stop(server.process)
        assert server.process.wait(60) == 0
        wait_until(lambda: all(map(is_gone, family)), seconds=2)
        assert "Traceback" not in server.log


@pytest.mark.parametrize("processes", [2, 9])
def test_ctrl_c_during_start_up_leaves_no_process(tiny_model, processes):
    with launching(tiny_model) as server:
        wait_until(lambda: len(descendants(server)) >= processes)
        family = descendants(server)
        interrupt(server.process)
        server.process.wait(60)
        wait_until(lambda: all(map(is_gone, family)), seconds=2)
        assert "Traceback" not in server.log


def test_damaged_weights_end_start_up_with_one_line(tiny_model, tmp_path):
    weights = shutil.copytree(tiny_model, tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with launching(weights.parent, "--tp", 2) as server:
        assert server.process.wait(300) == 1
        assert server.log.splitlines()[-1].startswith(f"lockstep: {weights} is truncated")
        assert "Traceback" not in server.log


def test_the_operator_can_ask_for_the_checkpoint_s_sampling_defaults(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1)
    with serving(folder, "--generation-config", "auto") as server:
        assert (
            server.text("The")
            == server.text("The", temperature=0)
            != server.text("The", top_k=0, seed=1)
        )


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_nothing_outside_the_machine_is_contacted(tiny_model, tmp_path):
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", str(trace)]
    with serving(tiny_model, "--tp", 2, under=strace) as server:
        server.text("The")
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_under_nohup_a_hang_up_is_ignored(tiny_model):
    with serving(tiny_model, under=["nohup"]) as server:
        server.process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(3)
        assert server.http.get("/health").status_code == 200


@pytest.mark.parametrize("family", ["meta-llama-2", "yuan-megatron-2x2"])
def test_an_original_checkpoint_is_served_as_it_is(family, tmp_path):
    oracle = WRITERS[family](tmp_path)
    with serving(tmp_path, "--tp", 3) as server:
        choice = server.complete(
            "The old", max_tokens=1, temperature=0, return_token_ids=True
        ).choices[0]
        assert choice.token_ids == [oracle(choice.prompt_token_ids)[-1, :360].argmax()]
        assert server.chat("Hi", max_tokens=3, min_tokens=3).usage.completion_tokens == 3
