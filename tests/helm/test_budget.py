"""The disruption budget never lets a drain take a model's last whole group."""

import os
import random
import subprocess
from itertools import combinations

import pytest

from lockstep.cluster.replica.readiness import FOLDER_VARIABLE, report_state
from support.charts import Rendering


def render(gpus, *models, gateways=2):
    rendering = Rendering(
        model="",
        models=[{"model": f"m{index}", **model} for index, model in enumerate(models)],
        workers={"gpusPerPod": gpus, "groupsAcrossPods": True},
        gateways={"pods": gateways},
        disruptionBudget={"enabled": True},
    )
    budgets = (each["spec"] for each in rendering.of_kind("PodDisruptionBudget"))
    return rendering.groups["workers"]["maxReplicas"], {
        each["selector"]["matchLabels"]["app.kubernetes.io/component"]: each["minAvailable"]
        for each in budgets
    }


def copies(size, count):
    return {"tensor_parallel_size": size, "replicas": count}


@pytest.mark.parametrize(
    ("models", "pods", "kept"),
    [
        ([copies(8, 1)], 2, 2),
        ([copies(8, 2)], 4, 3),
        ([copies(2, 2)], 1, 1),
        ([copies(4, 3)], 3, 2),
        ([copies(4, 1), copies(4, 3)], 4, 4),
        ([copies(4, 2), copies(4, 2)], 4, 3),
        ([{"tensor_parallel_size": 4, "max_replicas": 4}], 4, 1),
    ],
)
def test_a_pod_is_spared_only_if_every_model_can_spare_a_group(models, pods, kept):
    assert render(4, *models, gateways=1) == (pods, {"head": 1, "gateways": 1, "workers": kept})


def place(rng, sizes, pods, gpus):
    """Each group's pods, in any order that Ray might choose. A group that fits is never split."""
    room = [gpus] * pods
    for size in sizes:
        taken = set()
        is_split = size > gpus
        while size and (roomy := [p for p in range(pods) if room[p] >= (1 if is_split else size)]):
            taken.add(pod := rng.choice(roomy))
            ranks = min(size, room[pod])
            room[pod], size = room[pod] - ranks, size - ranks
        yield None if size else taken


@pytest.mark.parametrize("seed", range(10))
def test_every_allowed_set_of_evictions_leaves_every_model_a_group(seed):
    rng = random.Random(seed)
    gpus = rng.choice([2, 4])
    models = [
        {
            "tensor_parallel_size": rng.choice([1, gpus, gpus + 1, 2 * gpus]),
            "min_replicas": (fewest := rng.randint(2, 3)),
            "max_replicas": fewest + rng.randint(0, 1),
        }
        for _ in range(rng.randint(1, 2))
    ]
    pods, kept = render(gpus, *models)
    assert 0 < kept["workers"] <= pods
    for _ in range(100):
        groups = [
            model
            for model in models
            for _ in range(rng.randint(model["min_replicas"], model["max_replicas"]))
        ]
        rng.shuffle(groups)
        places = list(place(rng, [each["tensor_parallel_size"] for each in groups], pods, gpus))
        if None in places:
            continue
        ready = set().union(*places)
        for left in combinations(ready, kept["workers"]):
            whole = [group for group, at in zip(groups, places, strict=True) if at <= set(left)]
            assert all(any(group is model for group in whole) for model in models)


def test_a_worker_is_counted_only_while_it_has_ranks_and_all_of_them_serve(tmp_path, monkeypatch):
    rendering, folder = Rendering(), tmp_path / "ranks"
    assert FOLDER_VARIABLE in rendering.variables("workers")
    monkeypatch.setenv(FOLDER_VARIABLE, str(folder))

    def is_ready():
        probe = rendering.containers["workers"]["readinessProbe"]["exec"]["command"]
        return subprocess.run(probe, capture_output=True).returncode == 0

    assert not is_ready()
    report_state("loading")
    assert not is_ready()
    report_state("serving")
    assert is_ready()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as neighbour:
        (folder / str(neighbour.pid)).write_text("loading\n")
        assert not is_ready()
    assert is_ready()
    (folder / str(os.getpid())).unlink()
    (folder / str(neighbour.pid)).write_text("serving\n")
    assert not is_ready()
