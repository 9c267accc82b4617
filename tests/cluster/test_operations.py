"""Deploying, changing, scaling and deleting models on a cluster whose head can hold no rank.

The tests share it. Each passes alone, but their order saves restarts, and the last takes a node.
"""

import re
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import yaml

from lockstep.cluster.launch.head_watch import find_raylet
from lockstep.deployments.frontend.keys import digests_of
from support.clusters import ray_cluster
from support.installs import ROOT
from support.servers import LOCKSTEP, free_port, hanging_request, is_gone, wait_until
from support.traffic import listen, mixed_bodies, streaming

pytestmark = pytest.mark.cluster

SERVE = Path(LOCKSTEP).with_name("serve")
BODIES = mixed_bodies(8)
SHORT = {"prompt": "The", "max_tokens": 50, "ignore_eos": True, "seed": 1}
CROWD = {"prompt": ["The"] * 8, "n": 128, "max_tokens": 1000, "ignore_eos": True}
BRISK = {"drain_timeout": 3}  # Serve waits that long even for a group that was never placed
NOTHING_HELD = {"slots": 3, "free_slots": 3, "placement_groups": 0}
GATEWAY = "lockstep:gateway"


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(1, 1, 1) as running:
        yield running


@pytest.fixture
def own_serve(cluster):
    """For a test that starts Serve in a way of its own."""
    cluster.drive("serve.shutdown()")
    yield
    cluster.drive("serve.shutdown()")


@pytest.fixture
def damaged(tiny, tmp_path):
    """A model's entry, whose fault shows only once a rank loads it."""
    weights = shutil.copytree(tiny["model"], tmp_path / "model") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    return tiny | {"model": str(weights.parent)}


def groups(server, model="tiny"):
    return [group["id"] for group in server.replicas() if group["model"] == model]


def state_of(server, model):
    models = server.http.get("/cluster").json()["models"]
    return next(each for each in models if each["name"] == model)


def leaders(server):
    return {group["model"]: group["ranks"][0]["pid"] for group in server.replicas()}


def last_line_of_refusal(result):
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def serve_run(cluster, file):
    result = cluster.run(SERVE, "run", "--non-blocking", "--address", cluster.address, file)
    assert result.returncode == 0, result.stderr
    return cluster.server


def test_too_many_ranks_are_refused_with_what_is_needed_and_what_exists(cluster, tiny):
    result = cluster.try_to_deploy(tiny | {"tp": 2, "replicas": 2})
    assert result.returncode == 1
    assert "need 4 lockstep_rank, and the cluster has 3" in result.stderr.splitlines()[-1]


def test_a_worker_s_raylet_is_found_by_the_head_that_it_joined(cluster):
    host, port = cluster.address.split(":")
    assert find_raylet(host, int(port)) in cluster.processes("raylet/raylet")
    assert find_raylet(host, cluster.port) is None


def test_a_serve_config_of_version_1_is_served_through_its_proxy_and_can_be_deployed_over(
    cluster, own_serve, tiny, tmp_path
):
    stored = (ROOT / "tests/cli/version-1/serve.yaml").read_text()
    stored = stored.replace("9000", str(cluster.port)).replace("0.0.0.0", "127.0.0.1")
    config = yaml.safe_load(stored)
    gateways, *_, model = config["applications"]  # the nodes have no room for all of its models
    settings = model["args"] | tiny | {"served_model_name": model["args"]["model"]}
    model["args"], gateways["deployments"][0]["user_config"]["models"] = settings, [settings]
    (file := tmp_path / "serve.yaml").write_text(
        yaml.dump(config | {"applications": [gateways, model]})
    )
    server = serve_run(cluster, file)
    wait_until(lambda: server.answers("/ready"), 300)
    heard = listen(server.http, SHORT)
    with hanging_request(server, **CROWD):
        wait_until(lambda: server.gauge("running"))
    wait_until(server.is_idle, 30)
    assert cluster.processes("ProxyActor")
    assert f"Serve's proxy has port {cluster.port}" in cluster.logs("worker-*.err")

    refusal = last_line_of_refusal(cluster.try_to_deploy(tiny, host="localhost"))
    assert f"already listens on 127.0.0.1:{cluster.port}" in refusal
    assert listen(cluster.deploy(settings).http, SHORT) == heard


def test_serve_s_own_command_deploys_it_and_its_gateways_are_replaced_with_no_call_lost(
    cluster, own_serve, tiny, tmp_path
):
    key = cluster.server.key
    public = {"host": "0.0.0.0", "gateways": 2, "api_key_sha256": digests_of([key], "")}
    huge = tiny | {"served_model_name": "huge", "tp": 4} | BRISK
    config = cluster.write_config(tiny, huge, **public)
    (file := tmp_path / "serve.yaml").write_text(
        cluster.run(LOCKSTEP, "serve-config", "--config", config).stdout
    )
    server = serve_run(cluster, file)
    wait_until(lambda: server.answers("/ready?model=tiny"), 300)
    assert not cluster.processes("ProxyActor")
    assert len(cluster.processes(GATEWAY)) == 2
    assert len(cluster.processes(GATEWAY, cluster.workers)) == 1

    # A model that cannot be placed blocks no other.
    wait_until(lambda: state_of(server, "huge")["problem"] and server.answers("/health"))
    assert not server.answers("/health?all=true")
    status = cluster.lockstep("status", server.url, "--api-key", key)
    assert status.returncode == 1
    assert "need 4 lockstep_rank, and the cluster has 3" in status.stdout

    old, twin = cluster.processes(GATEWAY), listen(server.http, SHORT)
    with streaming(server.http, [SHORT], clients=1) as results:
        cluster.deploy(tiny, **public)
        wait_until(lambda: all(map(is_gone, old)))
    assert all(heard == twin for _, heard in results)
    wait_until(lambda: cluster.inventory()["placement_groups"] == 1)


def test_a_port_that_another_server_has_is_refused(cluster, own_serve, tiny):
    with socket.create_server(("127.0.0.1", cluster.port)):
        refusal = last_line_of_refusal(cluster.try_to_deploy(tiny))
    assert f"cannot listen on port {cluster.port} of 127.0.0.1" in refusal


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


def test_a_new_port_is_refused_while_gateways_run(cluster, tiny):
    cluster.deploy(tiny)
    result = cluster.try_to_deploy(tiny, port=free_port())
    assert result.returncode == 1
    assert f"already listens on 127.0.0.1:{cluster.port}" in result.stderr.splitlines()[-1]


def test_keys_are_not_dropped_unless_the_file_says_so(cluster, tiny):
    server = cluster.deploy(tiny, api_key_sha256=["0" * 64])
    assert "the running server has API keys" in cluster.try_to_deploy(tiny).stderr
    assert not server.answers("/cluster")
    wait_until(lambda: cluster.deploy(tiny, api_key_sha256=[]).answers("/cluster"))


def test_a_model_is_added_beside_the_others_and_a_bad_change_is_rolled_back(cluster, tiny, damaged):
    server = cluster.deploy(tiny)
    before, text = leaders(server), server.text("The", seed=1)
    flags = ["--served-model-name=other", "--device=cpu", "--threads=1", "--kv-cache-tokens=32768"]
    added = cluster.run(LOCKSTEP, "serve", tiny["model"], *flags, f"--address={cluster.address}")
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


def test_a_dry_run_says_what_would_change_and_changes_nothing(cluster, tiny):
    def plan(*models, **settings):
        flags = ["--config", cluster.write_config(*models, **settings), "--dry-run"]
        result = cluster.lockstep("serve", *flags, "--address", cluster.address)
        return [line for line in result.stdout.splitlines() if " INFO " not in line]

    other, third = (tiny | {"served_model_name": name} for name in ("other", "third"))
    before = leaders(server := cluster.deploy(tiny, other))
    assert plan(tiny, other) == ["keep    the gateways", "keep    tiny", "keep    other"]
    assert plan(tiny | {"max_num_seqs": 8}, third, log_level="error") == [
        'update  the gateways: log_level "info" -> "error"',
        "replace tiny: max_num_seqs 256 -> 8",
        "add     third",
        "remove  other",
    ]
    assert plan(tiny | {"replicas": 2}, other, api_key_sha256=["0" * 64])[:2] == [
        "update  the gateways: 1 API key(s) added and 0 removed",
        "update  tiny: replicas null -> 2",
    ]
    assert "need 1 lockstep_pool_h100" in plan(tiny | {"worker_pool": "h100"})[-1]
    assert leaders(server) == before and server.answers("/ready")


def test_beside_another_release_s_groups_one_model_cannot_be_upgraded_alone(cluster, tiny):
    cluster.deploy(tiny)
    old = "name='lockstep-2/tiny/old', namespace='serve'"
    cluster.drive(f"ray.remote(type('Old', (), {{}})).options({old}, lifetime='detached').remote()")
    try:
        alone = [tiny["model"], "--served-model-name=other", f"--address={cluster.address}"]
        assert "upgrade all, with --config" in cluster.lockstep("serve", *alone).stderr
    finally:
        cluster.drive(f"ray.kill(ray.get_actor({old}))")


def test_changing_one_model_disturbs_neither_its_streams_nor_another_model(cluster, tiny):
    other = tiny | {"served_model_name": "other"}
    server = cluster.deploy(tiny, other)
    twins = [listen(server.http, body) for body in BODIES]
    before = groups(server), groups(server, "other")
    with streaming(server.http, BODIES, clients=2) as results:
        cluster.deploy(tiny | {"max_num_seqs": 8}, other)
        wait_until(lambda: groups(server) not in ([], before[0]))
    assert all(heard == twins[index] for index, heard in results)
    assert groups(server, "other") == before[1]
    assert server.http.get("/cluster").json()["failovers"] == 0


def test_removing_a_model_that_is_loading_is_one_message_and_spares_others_work(cluster, tiny):
    cluster.deploy(tiny)
    cluster.drive(
        "theirs = serve.deployment(lambda: 1, name='theirs', ray_actor_options={'num_cpus': 0})\n"
        "serve.run(theirs.bind(), name='lockstep-theirs', route_prefix=None)"
    )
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


def test_nothing_leaks_when_the_controller_dies_with_a_replica_or_a_model_is_deleted(cluster, tiny):
    server = cluster.deploy(tiny)
    (lost,) = server.replicas()
    for process in cluster.processes("ServeController") + cluster.processes("lockstep-tiny:groups"):
        process.kill()
    wait_until(lambda: groups(server) not in ([], [lost["id"]]), 300)
    assert not psutil.pid_exists(lost["ranks"][0]["pid"])

    for _ in range(2):
        cluster.deploy(tiny)
        ranks = cluster.processes("ray::RankActor")
        assert len(ranks) == 1
        cluster.drive("serve.delete('lockstep-tiny')")
        wait_until(lambda: cluster.inventory() == NOTHING_HELD)
        wait_until(lambda ranks=ranks: all(map(is_gone, ranks)))


def test_groups_follow_the_load_down_to_zero_and_back(cluster, tiny):
    elastic = {"min_replicas": 0, "max_replicas": 2, "scale_up_delay": 1, "scale_down_delay": 3}
    server = cluster.deploy(tiny | elastic | {"target_requests": 8, "max_queued_requests": 64})

    def is_asleep():
        return not server.http.get("/cluster").json()["replicas"]

    wait_until(is_asleep)
    assert server.answers("/health")
    assert not server.answers("/ready?model=tiny")

    twins = [listen(server.http, body) for body in BODIES]
    with streaming(server.http, BODIES, clients=1) as results:
        with hanging_request(server, **CROWD):
            wait_until(lambda: len(groups(server)) == 2, 300)
        started = time.monotonic()
        wait_until(lambda: len(server.http.get("/cluster").json()["replicas"]) == 1)
        assert time.monotonic() - started >= 3
    assert all(heard == twins[index] for index, heard in results)
    assert server.http.get("/cluster").json()["failovers"] == 0
    wait_until(is_asleep)
    wait_until(lambda: cluster.inventory() == NOTHING_HELD)


def test_scaling_down_gives_up_a_group_that_is_starting_and_keeps_one_that_serves(cluster, tiny):
    elastic = {"max_replicas": 2, "scale_up_delay": 1, "scale_down_delay": 1, "target_requests": 8}
    server = cluster.deploy(tiny | elastic | BRISK | {"tp": 2})  # a second group finds no room
    wait_until(lambda: cluster.inventory()["placement_groups"] == 1 == len(groups(server)))
    serving, twins = groups(server), [listen(server.http, body) for body in BODIES]
    with streaming(server.http, BODIES, clients=1) as results:
        with hanging_request(server, **CROWD):
            wait_until(lambda: cluster.inventory()["placement_groups"] == 2)
        wait_until(lambda: cluster.inventory()["placement_groups"] == 1)
    assert groups(server) == serving
    assert all(heard == twins[index] for index, heard in results)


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

    with streaming(server.http, [SHORT], clients=1) as results:
        assert cluster.run(Path(LOCKSTEP).with_name("ray"), "drain-node", *flags).returncode == 0
        wait_until(lambda: [each["id"] for each in server.replicas()] not in ([], [group["id"]]))
    assert all(heard == results[0][1] for _, heard in results)
    assert follower["node"] not in [rank["node"] for rank in server.replicas()[0]["ranks"]]
    assert server.http.get("/cluster").json()["failovers"] == 0
