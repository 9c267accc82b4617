import codecs
import math
import os
import random
import shlex
import subprocess

import pytest
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from lockstep.cli.main import main
from lockstep.cluster.launch import local
from lockstep.deployments.config import ServerConfig
from support.charts import Rendering
from support.installs import ROOT

URL = "git+https://git.example/lockstep@main"
GPU_CLUSTER = ("--config", ROOT / "configs/gpu-cluster.yaml", "--api-key", "s3cret")


@pytest.fixture
def launch(tmp_path, capsys):
    def run(provider, *flags, edit=str.encode, package=URL):
        text = (ROOT / f"configs/ray/{provider}.yaml").read_text()
        (file := tmp_path / "cluster.yaml").write_bytes(edit(text.replace("CHANGE-ME", "ours")))
        main(["launch-config", "--cluster", str(file), "--package", package, *map(str, flags)])
        return yaml.safe_load(capsys.readouterr().out)

    return run


def workers_of(launched):
    types = launched["available_node_types"].items()
    return {name: (each["min_workers"], each["max_workers"]) for name, each in list(types)[1:]}


def serving_config_of(launched):
    _, _, text, *_ = shlex.split(launched["head_setup_commands"][-1])
    return ServerConfig.model_validate(yaml.safe_load(text))


def changing(old, new):
    return lambda text: text.replace(old, new).encode()


@pytest.mark.parametrize("provider", ["aws", "gcp", "ssh"])
def test_rays_schema_takes_each_file_as_it_ships_and_once_fitted(launch, provider):
    validate_config(prepare_config(launch(provider, *GPU_CLUSTER)))
    shipped = (ROOT / f"configs/ray/{provider}.yaml").read_text()
    validate_config(prepare_config(yaml.safe_load(shipped) | {"max_workers": 1}))


def test_one_kind_of_worker_holds_all_the_gpu_models(launch):
    launched = launch("aws", *GPU_CLUSTER)
    assert workers_of(launched) == {"four-gpus": (1, 4)}
    assert launched["max_workers"] == 4
    assert "--nodes 2 " in launched["head_start_ray_commands"][-1]


@pytest.mark.parametrize("seed", range(20))
def test_workers_are_the_smallest_that_fit_and_just_enough(launch, seed):
    rng = random.Random(seed)
    size, fewest = rng.randint(1, 20), rng.randint(0, 5)
    most = fewest + rng.randint(1, 5)
    launched = launch("gcp", "a/b", "--tp", size, "--min-replicas", fewest, "--max-replicas", most)
    ((name, counts),) = workers_of(launched).items()
    gpus = launched["available_node_types"][name]["resources"]["GPU"]
    assert gpus == min(8, 2 ** math.ceil(math.log2(size)))

    def holds(nodes):
        return nodes * (gpus // size) if size <= gpus else nodes * gpus // size

    for nodes, groups in zip(counts, (fewest, most), strict=True):
        assert holds(nodes - 1) < groups <= holds(nodes)
    (model,) = serving_config_of(launched).models
    assert (model.device, model.span_nodes) == ("cuda", "never" if size <= gpus else "allow")


def test_cpu_ranks_get_cpu_workers(launch):
    assert workers_of(launch("aws", "a/b", "--threads", 8, "--replicas", 3)) == {"cpu": (2, 2)}


def test_cpu_ranks_divide_their_worker_s_cores(launch):
    launched = launch("aws", "a/b", "--device", "cpu", "--replicas", 2)
    assert (workers_of(launched), serving_config_of(launched).models[0].threads) == (
        {"cpu": (1, 1)},
        8,
    )


def test_the_head_reads_the_settings_as_they_were_meant(launch):
    config = serving_config_of(launch("ssh", "a/b", "--host", "0.0.0.0", "--no-api-key"))
    assert config.stored()["api_key_sha256"] == []
    assert config.models[0].generation_config == "auto"


@pytest.mark.parametrize("name", ['it\'s $(x) `y` "z"', "a\n\nb: c\n", "no", "1e3", "é 🙂", " a"])
def test_text_stays_text(launch, name):
    launched = launch("ssh", "a/b", "--served-model-name", name)
    assert serving_config_of(launched).models[0].name == name


def test_a_built_in_chat_format_needs_no_file(launch):
    launched = launch("ssh", "a/b", "--chat-template", "llama2")
    assert str(serving_config_of(launched).models[0].chat_template) == "llama2"
    assert launched["file_mounts"] == {}


def test_a_file_from_windows_gives_the_same(launch):
    def as_on_windows(text):
        return codecs.BOM_UTF8 + text.replace("\n", "\r\n").encode()

    assert launch("aws", "a/b", edit=as_on_windows) == launch("aws", "a/b")


def test_nodes_and_pods_set_serve_up_as_a_local_server_does(launch):
    commands = " ".join(launch("ssh", "a/b")["setup_commands"])
    variables = Rendering().variables("gateways")
    shared = ("RAY_SERVE_RUN", "RAY_USAGE", "RAY_worker")
    for name, value in local._SETTINGS.items():
        if name.startswith(shared):
            assert f"{name}={value}" in commands
            assert variables[name] == value


@pytest.mark.parametrize("provider", ["aws", "gcp", "ssh"])
def test_nodes_and_pods_ask_for_rays_token(launch, provider):
    assert launch(provider, "a/b")["auth_mode"] == "token"
    assert Rendering().cluster["authOptions"] == {"mode": "token"}


@pytest.mark.parametrize(
    ("provider", "flags", "options", "cause"),
    [
        ("gcp", [], {"edit": changing("ours", "CHANGE-ME")}, "still says `project_id: CHANGE-ME`"),
        ("ssh", [], {"edit": changing("head_ip", "head")}, "needs head_ip"),
        ("ssh", [], {"edit": changing("[ours]", "ours")}, "provider.worker_ips"),
        ("ssh", [], {"edit": changing("auth:", "auth: [")}, "line"),
        ("ssh", [], {"edit": changing("name: lockstep", "name: a;b")}, "cluster_name"),
        ("aws", [], {"edit": changing("type: head", "type: chief")}, "head_node_type"),
        ("aws", [], {"edit": changing("idle_timeout_minutes", "max_workers")}, "from the replicas"),
        ("aws", [], {"edit": changing("head_setup", "head_start_ray")}, "remove head_start_ray"),
        ("aws", ["--device", "cuda"], {"edit": changing("GPU:", "TPU:")}, "type with a GPU"),
        ("ssh", ["--host", "0.0.0.0"], {}, "anyone who can reach"),
        ("aws", ["--threads", 64], {}, "enough CPUs"),
        ("aws", ["--chat-template", "lost.jinja"], {}, "no file lost.jinja"),
        ("aws", ["--tokenizer", "."], {}, "absolute path on the nodes"),
        ("aws", ["--draft-model", "."], {}, "absolute path on the nodes"),
        ("aws", ["--timeout", 0], {}, "at least 1"),
        ("aws", [], {"package": "lockstep-serve"}, "--package takes"),
        ("aws", [], {"package": "lost.whl"}, "no file lost.whl"),
    ],
)
def test_a_mistake_is_named(launch, provider, flags, options, cause):
    with pytest.raises(SystemExit, match=cause):
        launch(provider, "a/b", *flags, **options)


def test_every_node_gets_the_shared_cache_and_nccl_s_settings_as_text(launch, tmp_path):
    odd = "it's $(echo no) `a` \\n %s"
    ours = {
        "weights": {"path": str(folder := tmp_path / odd)},
        "nccl": {"interface": "^docker", "rdma": {"adapters": "=mlx5_0:1", "gidIndex": 0}},
        "env": {"NOTE": odd, "COUNT": 3, "FLAG": True},
    }
    launched = launch("ssh", "a/b", edit=lambda text: (text + yaml.dump(ours)).encode())
    validate_config(prepare_config(launched))
    check, _, write_profile, *_ = launched["setup_commands"]

    def shell(script):
        home = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
        return subprocess.run(["bash", "-c", script], env=home, capture_output=True, text=True)

    assert "is not a folder on this node" in shell(check).stderr
    folder.mkdir(), (tmp_path / ".lockstep").mkdir()
    listing = shell(f"{check} && {write_profile} && . ~/.lockstep/profile && env").stdout
    assert set(listing.splitlines()) >= {
        f"HF_HUB_CACHE={folder}/huggingface/hub",
        *("NCCL_SOCKET_IFNAME=^docker", "NCCL_IB_HCA==mlx5_0:1", "NCCL_IB_GID_INDEX=0"),
        *(f"NOTE={odd}", "COUNT=3", "FLAG=true"),
    }
    with pytest.raises(SystemExit, match=r"nccl\.interfac"):
        launch("ssh", "a/b", edit=lambda text: (text + "nccl: {interfac: eth0}").encode())


def test_a_pinned_model_gets_its_type_of_node_and_the_others_theirs(launch, tmp_path):
    models = [{"model": "a/b", "worker_pool": "eight-gpus"}, {"model": "c/d", "replicas": 2}]
    (config := tmp_path / "config.yaml").write_text(yaml.dump({"models": models}))
    launched = launch("aws", "--config", config)
    validate_config(prepare_config(launched))
    assert workers_of(launched) == {"eight-gpus": (1, 1), "one-gpu": (2, 2)}
    pools = [each.worker_pool for each in serving_config_of(launched).models]
    types = launched["available_node_types"]
    assert [types[pool]["resources"][f"lockstep_pool_{pool}"] for pool in pools] == [8, 1]
    for provider, cause in ("aws", "one of cpu, one-gpu"), ("ssh", "only a cloud"):
        with pytest.raises(SystemExit, match=cause):
            launch(provider, "a/b", "--worker-pool", "absent")
