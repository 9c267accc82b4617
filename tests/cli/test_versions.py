"""Settings keep their meaning from release to release.

In `version-1/`, `serve.yaml` and `cluster.yaml` are what the `serve-config` and `launch-config` of
that version printed for `config.yaml`.
"""

import shlex
from pathlib import Path

import pytest
import yaml

from lockstep.cli.main import command_line, main
from lockstep.cli.settings.server import read_settings
from lockstep.deployments import application
from lockstep.deployments.config import ModelConfig, ServerConfig
from support.charts import REQUIRED, Rendering

STORED = Path(__file__).with_name("version-1")
MEANT = [
    ModelConfig(model="org/plain", generation_config="none", replicas=2),
    ModelConfig(model="org/asked", generation_config="auto", max_replicas=3),
    ModelConfig(
        model="org/overridden", generation_config="none", override_generation_config={"top_k": 5}
    ),
]


@pytest.fixture
def read(tmp_path):
    def settings(text, *flags):
        (file := tmp_path / "config.yaml").write_text(text)
        return read_settings(command_line().parse_args(["serve", "--config", str(file), *flags]))

    return settings


@pytest.fixture
def build(monkeypatch):
    """The settings with which Serve would build a model's application."""
    for step in ("pin_revision", "on_this_cluster", "model_application"):
        monkeypatch.setattr(application, step, lambda config: config)
    return lambda entry: application.model(entry["args"])


def test_an_old_config_file_keeps_its_meaning_and_is_told_of_the_new_one(read, caplog):
    caplog.set_level("INFO")
    config = read((STORED / "config.yaml").read_text())
    assert (config.port, config.models) == (9000, MEANT)
    assert "`version: 2` takes them" in caplog.text


def test_an_old_cluster_file_keeps_its_meaning(read):
    cluster = yaml.safe_load((STORED / "cluster.yaml").read_text())
    _, _, text, *_ = shlex.split(cluster["head_setup_commands"][-1])
    assert read(text).models == MEANT


def test_an_old_serve_config_keeps_its_meaning(build):
    gateways, *models = yaml.safe_load((STORED / "serve.yaml").read_text())["applications"]
    server = ServerConfig.model_validate(gateways["deployments"][0]["user_config"])
    assert (server.host, server.models) == ("0.0.0.0", MEANT)
    assert list(map(build, models)) == [
        each.model_copy(update={"replicas": None}) for each in MEANT
    ]


@pytest.mark.parametrize(
    ("text", "flags", "meaning"),
    [
        ("model: m", [], "none"),
        ("version: 1\nmodel: m", [], "none"),
        ("version: 1\nmodel: m", ["--generation-config", "auto"], "auto"),
        ("version: 2\nmodel: m", [], "auto"),
        ("version: '2'\nmodels: [{model: m}]", [], "auto"),
        ("version: 2\nmodel: m\ngeneration_config: none", [], "none"),
    ],
)
def test_the_version_decides_the_default_and_storing_changes_nothing(read, text, flags, meaning):
    config = read(text, *flags)
    (model,) = config.models
    assert model.generation_config == meaning
    assert read(yaml.dump(config.stored())) == config
    assert ModelConfig.from_stored(model.stored(exclude=set())) == model


def test_flags_alone_take_the_publisher_s_sampling_settings(build, capsys):
    main(["serve-config", "m"])
    gateways, model = yaml.safe_load(capsys.readouterr().out)["applications"]
    server = ServerConfig.model_validate(gateways["deployments"][0]["user_config"])
    assert server.models[0].generation_config == build(model).generation_config == "auto"


@pytest.mark.parametrize("values", sorted((STORED / "chart").iterdir()), ids=lambda path: path.name)
def test_old_chart_values_keep_their_meaning(values):
    """`values.yaml` is all of that version's, as `helm get values --all` would have stored them."""
    old = yaml.safe_load(values.read_text())
    rendering = Rendering(**old | REQUIRED)
    (model,) = rendering.serve_config["applications"][1:]
    config = ModelConfig.from_stored(model["args"])
    assert config.generation_config == "none"
    assert config.tensor_parallel_size == old["settings"]["tensor_parallel_size"]
    assert rendering.groups["workers"]["rayStartParams"]["num-gpus"] == str(
        old["workers"]["gpusPerPod"]
    )
    assert rendering.containers["workers"]["resources"]["requests"] == {
        name: str(amount) for name, amount in old["workers"]["resources"]["requests"].items()
    }


def test_an_old_file_of_machines_still_makes_a_cluster(capsys):
    flags = ["--cluster", str(STORED / "machines.yaml"), "--package", "git+https://example/a"]
    main(["launch-config", "--config", str(STORED / "config.yaml"), *flags])
    new = yaml.safe_load(capsys.readouterr().out)["available_node_types"]
    assert (list(new), new["one-gpu"]["max_workers"]) == (["head", "one-gpu"], 6)
