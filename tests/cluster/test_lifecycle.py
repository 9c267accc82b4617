"""Servers from start to stop, on real Ray."""

import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml

from support.families import WRITERS
from support.models import REAL_MODEL, edit_json
from support.servers import interrupt, is_gone, launching, serving, wait_until

pytestmark = pytest.mark.cluster

BOAT = "A good name for a boat is"


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def test_replicas_of_two_ranks_answer_as_one_rank_does_and_ctrl_c_leaves_no_process(server):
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
        assert_stops_cleanly(pair, interrupt)


def assert_stops_cleanly(server, stop):
    family = descendants(server)
    stop(server.process)
    assert server.process.wait(60) == 0
    wait_until(lambda: all(map(is_gone, family)), seconds=2)
    assert "Traceback" not in server.log


def test_a_hang_up_under_nohup_and_a_lost_gateway_are_survived_and_sigterm_is_not(tiny_model):
    with serving(tiny_model, "--tp", 2, under=["nohup"]) as server:
        before = server.text("The", seed=1)
        (gateway,) = [each for each in descendants(server) if ":gateway" in str(each.cmdline())]
        gateway.kill()
        wait_until(lambda: is_gone(gateway))
        # A new connection waits in the port's queue. One that was kept alive is lost.
        after = server.curl("/v1/completions", '{"prompt": "The", "seed": 1}')
        assert after["choices"][0]["text"] == before

        server.process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(3)
        assert server.http.get("/health").status_code == 200
        assert_stops_cleanly(server, subprocess.Popen.terminate)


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


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_nothing_outside_is_contacted_and_no_stray_code_is_run(tiny_model, tmp_path):
    for module in ("starlette", "tokenizers", "torch"):
        (tmp_path / f"{module}.py").write_text("raise SystemExit('a stray file was run')")
    trace = tmp_path / "trace"
    strace = ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", str(trace)]
    with serving(tiny_model, "--tp", 2, under=["env", "-C", tmp_path, *strace]) as server:
        server.text("The")
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


def test_original_checkpoints_are_served_as_they_are_with_their_defaults_if_asked(
    tiny_model, tmp_path
):
    oracles = {}
    for family in ("meta-llama-2", "yuan-megatron-2x2"):
        (tmp_path / family).mkdir()
        oracles[str(tmp_path / family)] = WRITERS[family](tmp_path / family)
    narrow = shutil.copytree(tiny_model, tmp_path / "narrow")
    edit_json(narrow / "generation_config.json", do_sample=True, top_k=1)
    models = [{"model": str(narrow), "generation_config": "auto"}]
    models += [{"model": folder, "tp": 2} for folder in oracles]
    config = tmp_path / "config.yaml"
    config.write_text(yaml.dump({"models": [each | {"device": "cpu"} for each in models]}))

    with serving(f"--config={config}") as server:
        greedy = server.text("The", temperature=0)
        assert server.text("The") == greedy != server.text("The", top_k=0, seed=1)
        for name, oracle in oracles.items():
            server.model = name
            (choice,) = server.complete(
                "The old", max_tokens=1, temperature=0, return_token_ids=True
            ).choices
            assert choice.token_ids == [oracle(choice.prompt_token_ids)[-1, :360].argmax()]
            assert server.chat("Hi", max_tokens=3, min_tokens=3).usage.completion_tokens == 3
