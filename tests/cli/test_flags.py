"""A mistake on the command line is one clear line."""

import re
import socket
import subprocess
from pathlib import Path

import pytest

from lockstep.cli.commands import serve
from lockstep.cli.main import main
from lockstep.cli.settings.server import read_settings
from lockstep.deployments.config import ModelConfig
from support.servers import LOCKSTEP, free_port


@pytest.fixture
def complaint(capsys):
    def last_line(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(list(map(str, arguments)))
        assert ending.value.code
        is_argparse_s = ending.value.code == 2
        return (capsys.readouterr().err if is_argparse_s else ending.value.code).splitlines()[-1]

    return last_line


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tp", 0], "--tensor-parallel-size: input should be greater than or equal to 1"),
        (["--port", "http"], "--port: input should be a valid integer"),
        (["--dtype", "int4"], "invalid choice"),
        (["--gpu-memory-utilization", 90], "--gpu-memory-utilization"),
        (["--max-model-len", 5000], "trained for 1024"),
        (["--device", "cuda", "--tp", 64], "need a GPU each"),
        (["--revision", "main"], "no revision"),
        (["--chat-template", "absent.jinja"], "absent.jinja"),
        (["--enable-lora"], "unrecognized arguments: --enable-lora"),
        (["--min-replicas", 0], "needs max_replicas"),
        (["--api-key", ""], "--api-key: a key must be"),
    ],
    ids=str,
)
def test_a_bad_flag(complaint, tiny_model, flags, cause):
    assert cause in complaint("serve", tiny_model, "--port", free_port(), *flags)


def test_a_cluster_that_is_not_there(tiny_model):
    """In a process of its own, since it configures Ray."""
    command = [LOCKSTEP, "serve", tiny_model, "--address", "127.0.0.1:1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert "cannot join the Ray cluster" in result.stderr.splitlines()[-1]


def test_a_port_in_use(complaint, tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in complaint("serve", tiny_model, "--port", taken.getsockname()[1])


def test_a_benchmark_with_no_server(complaint):
    assert "did not answer" in complaint("bench", f"127.0.0.1:{free_port()}")


def test_vllm_s_spellings_mean_the_same(monkeypatch):
    configs = []
    monkeypatch.setattr(serve, "run", lambda options: configs.append(read_settings(options)))
    main(["serve", "a_b", "--tp", "2", "--dtype", "float16", "--max-model-len", "4096"])
    main(["serve", "a_b", "--generation-config", "vllm"])
    theirs = "--model=a_b --tensor_parallel_size 2 --dtype Half --max_model_len=4K"
    main(["serve", *theirs.split(), "--trust-remote-code"])
    assert configs[0].model_dump() == configs[2].model_dump()
    assert configs[1].models[0].generation_config == "none"


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    for name in ModelConfig.model_fields.keys() - {"model"}:
        assert re.search(f"`--(no-)?{name.replace('_', '-')}`", manual), name
