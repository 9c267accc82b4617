import json
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from lockstep.cluster.replica.placement import (
    group_bundles,
    group_strategy,
    shortage,
    with_share_of_cores,
)
from lockstep.deployments.config import ModelConfig
from lockstep.engine.devices import host


def model(size, span_nodes="auto"):
    return ModelConfig(model="m", device="cuda", tensor_parallel_size=size, span_nodes=span_nodes)


@pytest.fixture
def nodes(monkeypatch):
    def with_gpus(*counts):
        found = [
            {"NodeID": number, "Alive": True, "Resources": {"GPU": count}}
            for number, count in enumerate(counts)
        ]
        monkeypatch.setattr(ray, "nodes", lambda: found)
        monkeypatch.setattr(ray, "cluster_resources", lambda: {"GPU": sum(counts)})

    return with_gpus


@pytest.mark.parametrize("count", [1, 2, 5])
def test_the_strategy_does_not_change_as_like_nodes_come_and_go(nodes, count):
    nodes(*[4] * count)
    strategies = [group_strategy(model(size).groups(1)) for size in (1, 4, 5)]
    assert strategies == ["STRICT_PACK", "STRICT_PACK", "PACK"]


def test_groups_that_fit_in_sum_but_not_whole_are_refused(nodes):
    nodes(4, 4)
    (lack,) = shortage([model(3).groups(2), model(2).groups(1)])
    assert "needs 2 GPU on one node" in lack
    assert shortage([model(3).groups(2), model(2, "allow").groups(1)]) == []
    assert shortage([model(1).groups(2), model(3).groups(2)]) == []


@pytest.mark.parametrize(
    ("cpus", "cores", "models", "threads"),
    [
        (16, 16, [{}], 16),
        (32, 16, [{"tensor_parallel_size": 2}], 8),
        (16, 16, [{"max_replicas": 3}, {}, {"device": "cuda", "replicas": 8}], 4),
        (16, 16, [{}, {"threads": 7}], 2),
        (16, 16, [{"replicas": 20}], None),
        (2, 16, [{}], None),  # a pod with two slots, whose ranks take 8 cores each as it is
    ],
)
def test_cpu_ranks_divide_a_node_s_cores(monkeypatch, cpus, cores, models, threads):
    node = {"NodeID": "one", "Alive": True, "Resources": {"CPU": cpus}}
    monkeypatch.setattr(ray, "nodes", lambda: [node])
    monkeypatch.setattr(ray, "cluster_resources", lambda: node["Resources"])
    monkeypatch.setattr(ray.util, "get_current_placement_group", lambda: None)
    table = {"bundles_to_node_id": {0: "one"}}
    monkeypatch.setattr(ray.util, "placement_group_table", lambda _: table)
    monkeypatch.setattr(host, "cores", lambda: cores)
    configs = [ModelConfig(**{"model": "m", "device": "cpu"} | each) for each in models]
    assert with_share_of_cores(configs[0], [each.groups(1) for each in configs]).threads == threads


@pytest.mark.cluster
def test_groups_pack_when_they_fit_span_when_not_and_see_each_other_s_gpus():
    script = Path(__file__).with_name("logical_gpus.py")
    result = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    groups = json.loads(next(line for line in result.stdout.splitlines() if line.startswith("[[")))

    assert [len({rank["node"] for rank in ranks}) for ranks in groups] == [2, 1, 1]
    for ranks in groups:
        for node in {rank["node"] for rank in ranks}:
            here = [rank for rank in ranks if rank["node"] == node]
            granted = sorted(rank["granted"] for rank in here)  # Ray shows each actor just one
            assert {rank["visible"] for rank in here} == {",".join(granted)}
            assert [rank["index"] for rank in here] == list(range(len(set(granted))))
        assert not any(rank["has_torch"] for rank in ranks)


def test_each_stage_is_a_bundle_and_must_fit_a_node(nodes):
    nodes(4, 4, 4)
    fitting, wide = (
        ModelConfig(model="m", device="cuda", tensor_parallel_size=size, pipeline_parallel_size=2)
        for size in (3, 5)
    )
    groups = fitting.groups(1)
    assert (group_bundles(groups), group_strategy(groups)) == ([{"GPU": 3}] * 2, "PACK")
    assert shortage(fitting.pools(1)) == []
    assert "with stages of 4 GPU, would fit" in shortage(wide.pools(1))[0]
    with_prefill = fitting.model_copy(update={"prefill_replicas": 1, "prefill_tp": 4})
    assert "need 14 GPU" in shortage(with_prefill.pools(1))[0]


@pytest.mark.parametrize(
    "decoding", [{}, {"replicas": 2}, {"max_replicas": 4, "scale_up_delay": 1}]
)
@pytest.mark.parametrize("most", [None, 5])
def test_the_prefill_pool_s_settings_are_a_model_s_own(decoding, most):
    config = ModelConfig(model="m", prefill_replicas=3, prefill_max_replicas=most, **decoding)
    pool = ModelConfig.model_validate(config.prefill_pool.model_dump(mode="json"))
    assert (pool.fewest_replicas, pool.most_replicas, pool.prefill_pool) == (3, most or 3, None)


def test_a_pinned_model_counts_only_its_pool_s_nodes(monkeypatch):
    found = [
        {"NodeID": pool, "Alive": True, "Resources": {"GPU": gpus, f"lockstep_pool_{pool}": gpus}}
        for pool, gpus in (("small", 1), ("large", 8))
    ]
    monkeypatch.setattr(ray, "nodes", lambda: found)
    totals = {"GPU": 9, "lockstep_pool_small": 1, "lockstep_pool_large": 8}
    monkeypatch.setattr(ray, "cluster_resources", lambda: totals)
    small, large = (
        model(2).model_copy(update={"worker_pool": pool}).groups(1) for pool in ("small", "large")
    )
    assert group_bundles(large) == [{"GPU": 1, "lockstep_pool_large": 1}] * 2
    assert (group_strategy(small), group_strategy(large)) == ("PACK", "STRICT_PACK")
    assert shortage([large]) == []
    assert shortage([small]) == ["the ranks need 2 lockstep_pool_small, and the cluster has 1"]
