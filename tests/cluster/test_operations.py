"""Deploying, changing, scaling and deleting models on a cluster whose head can hold no rank."""

import sys
import time
from pathlib import Path

import psutil
import pytest

from support.clusters import ray_cluster
from support.servers import LOCKSTEP, free_port, hanging_request, is_gone, wait_until
from support.traffic import listen, mixed_bodies, streaming

pytestmark = pytest.mark.cluster

SERVE = Path(LOCKSTEP).with_name("serve")
BODIES = mixed_bodies(8)
CROWD = {"prompt": ["The"] * 8, "n": 128, "max_tokens": 1000, "ignore_eos": True}
BRISK = {"drain_timeout": 3}  # Serve waits that long even for a group that was never placed
NOTHING_HELD = {"slots": 3, "free_slots": 3, "placement_groups": 0}


@pytest.fixture(scope="module")
def cluster():
    with ray_cluster(3) as running:
        yield running


def groups(server, model="tiny"):
    return [group["id"] for group in server.replicas() if group["model"] == model]


def state_of(server, model):
    models = server.http.get("/cluster").json()["models"]
    return next(each for each in models if each["name"] == model)


def delete(cluster, application):
    script = (
        "import ray, sys; from ray import serve; ray.init(sys.argv[1]); serve.delete(sys.argv[2])"
    )
    assert cluster.run(sys.executable, "-c", script, cluster.address, application).returncode == 0


def test_too_many_ranks_are_refused_with_what_is_needed_and_what_exists(cluster, tiny):
    result = cluster.try_to_deploy(tiny | {"tp": 2, "replicas": 2})
    assert result.returncode == 1
    assert "need 4 lockstep_rank, and the cluster has 3" in result.stderr.splitlines()[-1]


def test_serve_s_own_command_deploys_it_and_a_model_that_cannot_be_placed_blocks_no_other(
    cluster, tiny, tmp_path
):
    config = cluster.write_config(tiny, tiny | {"served_model_name": "huge", "tp": 4} | BRISK)
    (file := tmp_path / "serve.yaml").write_text(
        cluster.run(LOCKSTEP, "serve-config", "--config", config).stdout
    )
    result = cluster.run(SERVE, "run", "--non-blocking", "--address", cluster.address, file)
    assert result.returncode == 0, result.stderr
    server = cluster.server
    wait_until(lambda: server.answers("/ready?model=tiny"), 300)
    assert server.complete("The", max_tokens=3, min_tokens=3).usage.completion_tokens == 3
    assert not server.answers("/health")
    wait_until(lambda: state_of(server, "huge")["problem"])
    status = cluster.run(LOCKSTEP, "status", server.url)
    assert status.returncode == 1
    assert "need 4 lockstep_rank, and the cluster has 3" in status.stdout

    cluster.deploy(tiny)
    wait_until(lambda: cluster.inventory()["placement_groups"] == 1)


def test_a_new_port_is_refused_since_serve_cannot_change_it(cluster, tiny):
    cluster.deploy(tiny)
    result = cluster.try_to_deploy(tiny, port=free_port())
    assert result.returncode == 1
    assert f"already listens on 127.0.0.1:{cluster.port}" in result.stderr.splitlines()[-1]


def test_keys_are_not_dropped_unless_the_file_says_so(cluster, tiny):
    server = cluster.deploy(tiny, api_key_sha256=["0" * 64])
    assert "the running server has API keys" in cluster.try_to_deploy(tiny).stderr
    assert not server.answers("/cluster")
    wait_until(lambda: cluster.deploy(tiny, api_key_sha256=[]).answers("/cluster"))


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
    server = cluster.deploy(
        tiny | elastic | BRISK | {"tp": 2}
    )  # so a second group never finds room
    wait_until(lambda: cluster.inventory()["placement_groups"] == 1 == len(groups(server)))
    serving, twins = groups(server), [listen(server.http, body) for body in BODIES]
    with streaming(server.http, BODIES, clients=1) as results:
        with hanging_request(server, **CROWD):
            wait_until(lambda: cluster.inventory()["placement_groups"] == 2)
        wait_until(lambda: cluster.inventory()["placement_groups"] == 1)
    assert groups(server) == serving
    assert all(heard == twins[index] for index, heard in results)


def test_nothing_leaks_when_the_controller_dies_with_a_replica_or_a_model_is_deleted(cluster, tiny):
    server = cluster.deploy(tiny)
    (lost,) = server.replicas()
    for process in cluster.processes("ServeController") + cluster.processes("lockstep-tiny:groups"):
        process.kill()
    wait_until(lambda: groups(server) not in ([], [lost["id"]]), 300)
    assert not psutil.pid_exists(lost["ranks"][0]["pid"])

    for _ in range(3):
        cluster.deploy(tiny)
        ranks = cluster.processes("ray::RankActor")
        assert len(ranks) == 1
        delete(cluster, "lockstep-tiny")
        wait_until(lambda: cluster.inventory() == NOTHING_HELD)
        wait_until(lambda ranks=ranks: all(map(is_gone, ranks)))
