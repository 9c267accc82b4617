"""`lockstep serve` on a Ray of its own, from start to stop.

Starting Ray is slow, so each server shows one way to stop, and before that, all that it can.
"""

import errno
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import psutil
import pytest
import yaml

from support.clusters import descendants, find, stopping_cleanly
from support.families import WRITERS
from support.hosts import require, require_own_network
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
    require("strace")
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
    trace = tmp_path / "trace"
    under = ["env", "-C", tmp_path, f"TMPDIR={scratch}"]
    under += ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,sendto", "-o", trace]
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

    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


CHANGING_NETWORK = """
import subprocess, sys, time
from lockstep.cluster.launch.local import local_ray, private_environment

def run(script):
    subprocess.run(script, shell=True, check=True)

hosts, before, change = sys.argv[1:]
run(f"mount --bind {hosts} /etc/hosts && ip link set lo up && ip link add type veth")
run(f"ip address add fe80::1/64 dev veth0 && {before}")
with private_environment(), local_ray(0, 0, 1):
    import ray

    new_worker = lambda: ray.get(ray.remote(type("Worker", (), {})).remote().__ray_ready__.remote())
    new_worker()
    run(change)
    time.sleep(1.5)
    print("it goes on while it needs no worker", flush=True)
    for _ in range(3):  # one may have been spare
        new_worker()
"""


@pytest.mark.parametrize("change", ["add", "delete"])
def test_a_ray_that_cannot_reach_new_workers_ends_with_the_cause(tmp_path, change):
    require_own_network()
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 localhost\n::1 localhost\n")
    ipv4 = "ip address {} 10.77.0.1/24 dev veth0".format
    command = ["unshare", "--net", "--mount", sys.executable, "-P", "-c", CHANGING_NETWORK, hosts]
    command += [ipv4("add") if change == "delete" else "true", ipv4(change)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.stdout == "it goes on while it needs no worker\n", result.stderr
    assert "this machine has gained or lost IPv4" in result.stderr.splitlines()[-1]
