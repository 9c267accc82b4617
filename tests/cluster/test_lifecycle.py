"""Servers from start to stop, on real Ray."""

import errno
import re
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from lockstep.cluster.launch.head_watch import find_raylet
from support.clusters import ray_cluster
from support.families import WRITERS
from support.models import REAL_MODEL, edit_json
from support.servers import LOCKSTEP, interrupt, is_gone, launching, serving, wait_until
from support.traffic import listen, streaming

pytestmark = pytest.mark.cluster

BOAT = "A good name for a boat is"
LONG = {"prompt": "The", "max_tokens": 50, "ignore_eos": True, "seed": 1}


def descendants(server):
    family = psutil.Process(server.process.pid).children(recursive=True)
    return [each for each in family if not is_gone(each)]


def test_replicas_of_two_ranks_answer_as_one_rank_does_and_a_second_ctrl_c_cuts_a_stream(server):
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

        def interrupt_twice():
            interrupt(pair.process)
            wait_until(lambda: "A second signal cuts them" in pair.log)
            interrupt(pair.process)

        with stopping_cleanly(pair), pytest.raises(httpx.TransportError):
            listen(pair.http, LONG | {"max_tokens": 4000}, on_first_event=interrupt_twice)


def find(server, title):
    (process,) = [each for each in descendants(server) if title in each.name() + each.cmdline()[0]]
    return process


@contextmanager
def stopping_cleanly(server, status=0):
    family, home = descendants(server), Path(find(server, "gcs_server").environ()["HOME"])
    yield
    assert server.process.wait(60) == status
    wait_until(lambda: all(map(is_gone, family)) and not home.exists(), seconds=2)
    assert "Traceback" not in server.log


def test_a_hang_up_under_nohup_and_a_frozen_gateway_are_survived_and_sigterm_drains(tiny_model):
    with serving(tiny_model, "--tp", 2, "--watchdog-timeout", 8, under=["nohup"]) as server:
        before = server.text("The", seed=1)
        (gateway := find(server, ":gateway")).suspend()
        wait_until(lambda: is_gone(gateway), seconds=30)
        wait_until(lambda: f"Gateway {gateway.pid} is lost" in server.log)
        # A new connection waits in the port's queue. One that was kept alive is lost.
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

        body = LONG | {"max_tokens": 1000}
        with httpx.Client(base_url=server.url, timeout=60) as http:
            twin, leader = (
                listen(http, body),
                psutil.Process(server.replicas()[0]["ranks"][0]["pid"]),
            )
            with stopping_cleanly(server):
                assert listen(http, body, on_first_event=terminate_mid_stream) == twin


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


def test_a_command_that_is_killed_leaves_no_process_and_no_folder(tiny_model):
    with serving(tiny_model) as server, stopping_cleanly(server, status=-signal.SIGKILL):
        server.process.kill()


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

    (scratch := tmp_path / ("a-long-folder-of-slurm-s" * 3)).mkdir()
    with serving(f"--config={config}", under=["env", f"TMPDIR={scratch}"]) as server:
        greedy = server.text("The", temperature=0)
        assert server.text("The") == greedy != server.text("The", top_k=0, seed=1)
        for name, oracle in oracles.items():
            server.model = name
            (choice,) = server.complete(
                "The old", max_tokens=1, temperature=0, return_token_ids=True
            ).choices
            assert choice.token_ids == [oracle(choice.prompt_token_ids)[-1, :360].argmax()]
            assert server.chat("Hi", max_tokens=3, min_tokens=3).usage.completion_tokens == 3

        # Starting Ray is slow, so this server also shows what follows from Ray's death.
        with stopping_cleanly(server, status=1):
            find(server, "raylet/raylet").kill()
        assert "lockstep: Ray's raylet has died" in server.log.splitlines()[-1]


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(1, 1, 1) as running:
        yield running


def leaders(server):
    return {group["model"]: group["ranks"][0]["pid"] for group in server.replicas()}


def last_line_of_refusal(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.fixture
def damaged(tiny, tmp_path):
    """A model's entry, whose fault shows only once a rank loads it."""
    weights = shutil.copytree(tiny["model"], tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    return tiny | {"model": str(weights.parent)}


def test_a_failed_start_is_retried_and_a_redeploy_restarts_what_serve_gave_up(
    cluster, tiny, damaged
):
    refusal = last_line_of_refusal(cluster.try_to_deploy(damaged))
    assert re.search("is truncated.*; tiny did not start", refusal)
    # The gateway does not wait for a broken model, which outlasts Serve's three attempts.
    wait_until(lambda: "is truncated" in cluster.server.http.get("/cluster").text)
    wait_until(lambda: cluster.logs("worker-*.err").count("tiny did not start, and tries") > 3)

    def has_given_up():
        for supervisor in cluster.processes("lockstep-tiny:groups"):
            with suppress(psutil.NoSuchProcess):
                supervisor.kill()
        return "failed to start 3 times" in cluster.server.http.get("/cluster").text

    wait_until(has_given_up)
    shutil.copy(Path(tiny["model"], "model.safetensors"), damaged["model"])
    assert cluster.deploy(damaged).complete("The", max_tokens=1).usage.completion_tokens == 1


def test_a_worker_s_raylet_is_found_by_the_head_that_it_joined(cluster):
    host, port = cluster.address.split(":")
    assert find_raylet(host, int(port)) in cluster.processes("raylet/raylet")
    assert find_raylet(host, cluster.port) is None


def test_the_first_answer_of_a_new_gateway_is_that_it_is_ready(cluster, tiny):
    server, answers = cluster.deploy(tiny), []
    (gateway,) = cluster.processes("lockstep:gateway")
    gateway.kill()

    def is_answered():
        """Until there is a gateway, Serve's proxy holds a call, or fails it in plain text."""
        answers.append(server.http.get("/ready"))
        return "json" in answers[-1].headers["content-type"]

    wait_until(is_answered)
    assert answers[-1].status_code == 200


def test_a_model_is_added_beside_the_others_and_a_bad_change_is_rolled_back(cluster, tiny, damaged):
    server = cluster.deploy(tiny)
    before, text = leaders(server), server.text("The", seed=1)
    flags = ["--served-model-name=other", "--device=cpu", f"--address={cluster.address}"]
    added = cluster.run(LOCKSTEP, "serve", tiny["model"], "--kv-cache-tokens=1024", *flags)
    assert f"Serving tiny, other at {server.url}" in added.stderr
    assert leaders(server).keys() == {"tiny", "other"}

    result = cluster.try_to_deploy(tiny, damaged | {"served_model_name": "other"})
    assert last_line_of_refusal(result).endswith(
        "other did not start, so the previous settings are back in service"
    )
    wait_until(lambda: server.answers("/ready"))
    assert leaders(server)["tiny"] == before["tiny"]
    server.model = "other"
    assert server.text("The", seed=1) == text


def test_removing_a_model_that_is_loading_is_one_message_and_spares_others_work(cluster, tiny):
    script = (
        "import ray, sys; from ray import serve; ray.init(sys.argv[1]); "
        "theirs = serve.deployment(lambda: 1, name='theirs', ray_actor_options={'num_cpus': 0}); "
        "serve.run(theirs.bind(), name='lockstep-theirs', route_prefix=None)"
    )
    cluster.deploy(tiny)
    assert cluster.run(sys.executable, "-c", script, cluster.address).returncode == 0
    with ThreadPoolExecutor(1) as pool:
        old = set(cluster.processes("ray::RankActor"))
        waiting = pool.submit(cluster.try_to_deploy, tiny, tiny | {"served_model_name": "slow"})
        wait_until(lambda: set(cluster.processes("ray::RankActor")) - old)
        for rank in set(cluster.processes("ray::RankActor")) - old:
            rank.suspend()
        removal = cluster.try_to_deploy(tiny)
    assert re.findall("Removing (.*)", removal.stderr) == ["lockstep-slow"]
    assert removal.returncode == 0 and "Traceback" not in removal.stderr
    assert last_line_of_refusal(waiting.result()).endswith(
        "slow was removed while it was starting: deploy it again"
    )


def test_a_group_whose_follower_s_node_is_drained_finishes_its_stream_and_moves(cluster, tiny):
    server = cluster.deploy(tiny | {"tp": 2})
    wait_until(lambda: [len(group["ranks"]) for group in server.replicas()] == [2])
    (group,) = server.replicas()
    follower = group["ranks"][1]
    (node,) = [
        word.partition("=")[2]
        for word in psutil.Process(follower["pid"]).parent().cmdline()
        if word.startswith("--node_id=")
    ]

    flags = [f"--address={cluster.address}", f"--node-id={node}", "--reason-message=eviction"]
    flags += ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--deadline-remaining-seconds=300"]

    with streaming(server.http, [LONG], clients=1) as results:
        assert cluster.run(Path(LOCKSTEP).with_name("ray"), "drain-node", *flags).returncode == 0
        wait_until(lambda: [each["id"] for each in server.replicas()] not in ([], [group["id"]]))
    assert all(heard == results[0][1] for _, heard in results)
    assert follower["node"] not in [rank["node"] for rank in server.replicas()[0]["ranks"]]
    assert server.http.get("/cluster").json()["failovers"] == 0
