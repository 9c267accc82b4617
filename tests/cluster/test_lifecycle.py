"""`lockstep serve` on a Ray of its own, from start to stop.

Starting Ray is slow, so each server shows one way to stop, and before that, all that it can.
"""

import errno
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from support.clusters import descendants, find, stopping_cleanly
from support.families import WRITERS
from support.hosts import attempts_to_reach_outside
from support.models import edit_json
from support.servers import Server, interrupt, is_gone, launching, serving, wait_until
from support.traffic import listen

pytestmark = pytest.mark.cluster

LONG = {"prompt": "The", "max_tokens": 1000, "ignore_eos": True, "seed": 1}


def test_two_ranks_answer_as_one_does_and_a_second_ctrl_c_cuts_a_stream(tiny, tmp_path):
    models = [tiny, tiny | {"served_model_name": "split", "tp": 2}]
    (config := tmp_path / "config.yaml").write_text(yaml.dump({"models": models}))
    spread = ["--gateways", 2, "--host", "0.0.0.0", "--api-key", Server.key]  # with no worker
    with serving(f"--config={config}", *spread) as server:
        whole, split = server, replace(server)
        split.model = "split"
        wait_until(lambda: server.answers("/ready"))
        replies = [each.complete("The", seed=0, logprobs=5) for each in (whole, split, split)]
        assert replies[0].choices == replies[1].choices == replies[2].choices
        with ThreadPoolExecutor(4) as pool:
            seeds = set(pool.map(lambda each: each.complete("The").seed, [whole, split] * 4))
        assert len(seeds) == 8

        def interrupt_twice():
            interrupt(server.process)
            wait_until(lambda: "A second signal cuts them" in server.log)
            interrupt(server.process)

        endless = LONG | {"prompt": ["The"] * 8, "n": 128}
        with stopping_cleanly(server), pytest.raises(httpx.TransportError):
            listen(server.http, endless, on_first_event=interrupt_twice)


def test_a_hang_up_under_nohup_and_a_frozen_gateway_are_survived_and_sigterm_drains(tiny_model):
    with serving(tiny_model, "--tp", 2, "--watchdog-timeout", 8, under=["nohup"]) as server:
        before = server.text("The", seed=1)
        (gateway := find(server, ":gateway")).suspend()
        wait_until(lambda: is_gone(gateway), seconds=30)
        wait_until(lambda: f"Gateway {gateway.pid} is lost" in server.log)
        # A new connection waits in the port's queue. One that was kept alive is lost.
        assert httpx.get(f"{server.url}/ready", timeout=120).status_code == 200
        after = server.curl("/v1/completions", '{"prompt": "The", "seed": 1}')
        assert after["choices"][0]["text"] == before

        server.process.send_signal(signal.SIGHUP)
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(3)
        assert httpx.get(f"{server.url}/health").status_code == 200

        def terminate_mid_stream():
            """As systemd does: every process gets the signal."""
            leader.suspend()
            for process in [server.process, *descendants(server)]:
                process.terminate()
            wait_until(lambda: refuses(server))
            leader.resume()

        with httpx.Client(base_url=server.url, timeout=60) as http:
            twin = listen(http, LONG)
            leader = psutil.Process(server.replicas()[0]["ranks"][0]["pid"])
            with stopping_cleanly(server):
                assert listen(http, LONG, on_first_event=terminate_mid_stream) == twin
                while server.process.poll() is None and "Stopped" not in server.log:
                    server.process.terminate()  # no later signal cuts the clean-up short
                    time.sleep(0.05)


def refuses(server):
    with socket.socket() as caller:
        return caller.connect_ex(("127.0.0.1", httpx.URL(server.url).port)) == errno.ECONNREFUSED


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


def test_original_checkpoints_are_served_with_no_outside_contact_until_ray_dies(
    tiny_model, tmp_path
):
    attempts = attempts_to_reach_outside()
    oracles = {}
    for family in ("meta-llama-2", "yuan-megatron-2x2"):
        (tmp_path / family).mkdir()
        oracles[str(tmp_path / family)] = WRITERS[family](tmp_path / family)
    narrow = shutil.copytree(tiny_model, tmp_path / "narrow")
    edit_json(narrow / "generation_config.json", do_sample=True, top_k=1)
    models = [{"model": str(narrow), "generation_config": "auto"}]
    models += [{"model": folder, "tp": 2} for folder in oracles]
    models[1]["chat_template"] = "llama2"  # Meta's files do not say whether it was tuned
    config = tmp_path / "config.yaml"
    config.write_text(yaml.dump({"models": [each | {"device": "cpu"} for each in models]}))

    for module in ("starlette", "tokenizers", "torch"):  # in the working directory
        (tmp_path / f"{module}.py").write_text("raise SystemExit('a stray file was run')")
    (scratch := tmp_path / ("a-long-folder-of-slurm-s" * 3)).mkdir()
    # Ray looks up localhost in both families, which goes to DNS where /etc/hosts lacks either.
    (hosts := tmp_path / "hosts").write_text(Path("/etc/hosts").read_text() + "\n::1 localhost\n")
    under = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
    under += ["env", "-C", tmp_path, f"TMPDIR={scratch}"]
    with serving(f"--config={config}", under=under) as server:
        greedy = server.text("The", temperature=0)
        assert server.text("The") == greedy != server.text("The", top_k=0, seed=1)
        for name, oracle in oracles.items():
            server.model = name
            (choice,) = server.complete(
                "The old", max_tokens=1, temperature=0, return_token_ids=True
            ).choices
            assert choice.token_ids == [oracle(choice.prompt_token_ids)[-1, :360].argmax()]
            assert server.chat("Hi", max_tokens=3, min_tokens=3).usage.completion_tokens == 3

        with stopping_cleanly(server, status=1):
            find(server, "raylet/raylet").kill()
        assert "lockstep: Ray's raylet has died" in server.log.splitlines()[-1]

    assert attempts_to_reach_outside() == attempts


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
@pytest.mark.parametrize(
    ("family", "unassigned"), [(socket.AF_INET, "192.0.2.1"), (socket.AF_INET6, "2001:db8::1")]
)
def test_outside_contact_would_be_counted(family, unassigned, kind):
    attempts = attempts_to_reach_outside()
    with socket.socket(family, kind) as caller:
        assert caller.connect_ex((unassigned, 53))
    assert attempts_to_reach_outside() > attempts
