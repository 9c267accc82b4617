"""A mistake on the command line is one clear line."""

import re
import shlex
import socket
import subprocess
from pathlib import Path
from typing import get_args

import pytest

from lockstep.cli.commands import serve
from lockstep.cli.main import command_line, main
from lockstep.cli.settings.server import read_settings
from lockstep.deployments.config import ModelConfig
from lockstep.engine.chat.reasoning import REASONING_PARSERS
from lockstep.engine.chat.tools.formats import TOOL_CALL_PARSERS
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
        (["--enable-sleep-mode"], "unrecognized arguments: --enable-sleep-mode"),
        (["--lora-modules", "a=b"], "lora_modules needs enable_lora"),
        (["--enable-lora", "--lora-modules", "a"], "expected NAME=PATH, not a"),
        (["--enable-lora", "--lora-modules", "a=b", "a=c"], "the name a is given twice"),
        (["--cpu-offload-gb", 2], "cpu_offload_gb: only 0 is supported"),
        (["--speculative-config", '{"method": "medusa"}'], "the method must be"),
        (["-dp", 2, "--replicas", 3], "replicas is also set in vLLM's spelling"),
        (["--served-model-name", "a", "a"], "the name a is given twice"),
        (["--allowed-origins", "example.com"], "--allowed-origins: give a site"),
        (["--min-replicas", 0], "needs max_replicas"),
        (["--prefill-tp", 2], "prefill_tp needs prefill_replicas"),
        (["--prefill-replicas", 3, "--prefill-max-replicas", 2], "above prefill_max_replicas"),
        (["--prefill-replicas", 1, "--no-enable-prefix-caching"], "needs prefix caching"),
        (["--kv-offloading-size", 1, "--no-enable-prefix-caching"], "needs prefix caching"),
        (["--tp", 200, "--pp", 2], "over 256"),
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


def test_a_vllm_command_line_and_its_file_mean_what_they_do_there(tmp_path):
    def model_of(line):
        return read_settings(command_line().parse_args(["serve", *shlex.split(line)])).models[0]

    ours = model_of(
        "m --served-model-name a --model-aliases b,c --replicas 2 --prompt-lookup "
        "--num-speculative-tokens 3 --tool-call-parser qwen3_coder --reasoning-parser qwen3"
    )
    theirs = model_of(
        "--served-model-name a b c m -dp 2 --enable-auto-tool-choice --tool-call-parser qwen3_xml "
        """--speculative-config '{"method": "ngram", "num_speculative_tokens": 3}' """
        "--reasoning-parser glm45 --no-async-scheduling --block-size 32 --runner auto"
    )
    (file := tmp_path / "vllm.yaml").write_text(
        "version: 2\nmodel: m\nserved-model-name: [a, b, c]\ndata-parallel-size: 2\nswap-space: 4\n"
        "speculative-config: {method: ngram, num_speculative_tokens: 3}\n"
        "tool-call-parser: qwen3_xml\nreasoning-parser: deepseek_r1\n"
    )
    assert ours == theirs == model_of(f"--config {file}")


def test_every_parser_can_be_named():
    def choices(name):
        return set(get_args(ModelConfig.model_fields[name].annotation))

    assert choices("tool_call_parser") == {"auto", *TOOL_CALL_PARSERS}
    assert choices("reasoning_parser") == {"auto", "none", *REASONING_PARSERS}


def test_the_manual_lists_every_flag():
    manual = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    for name in ModelConfig.model_fields.keys() - {"model"}:
        assert re.search(f"`--(no-)?{name.replace('_', '-')}`", manual), name
