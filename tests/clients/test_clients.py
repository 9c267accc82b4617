"""Agent SDKs and evaluation tools, unmodified, against the real model."""

import json
import os
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.cluster

QUESTION = "Describe a cat in one sentence."  # no sample would match its greedy answer by luck
PROGRAMS = sorted(Path(__file__).with_name("programs").glob("*.py"))


@pytest.fixture
def run(server, tmp_path):
    """Runs a program of the clients' environment, which knows the server by the usual variables."""
    if not (environment := os.environ.get("LOCKSTEP_TEST_CLIENTS")):
        pytest.skip("set $LOCKSTEP_TEST_CLIENTS to an environment with requirements.txt")
    variables = {
        "MODEL": server.model,
        "QUESTION": QUESTION,
        "HOME": str(tmp_path),
        **dict.fromkeys(["OPENAI_BASE_URL", "HOSTED_VLLM_API_BASE"], f"{server.url}/v1"),
        **dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], "unused"),
        "ANTHROPIC_BASE_URL": server.url,
        # These would go to their makers' servers.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
        "HF_HUB_OFFLINE": "1",
    }

    def run(program, *arguments):
        command = [f"{environment}/bin/{program}", *map(str, arguments)]
        done = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-4000:]
        return done.stdout

    return run


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_a_client_streams_the_same_text_and_gets_calls_and_typed_answers(server, run, program):
    expected = server.chat(QUESTION, temperature=0).choices[0].message.content
    results = [json.loads(line) for line in run("python", program).splitlines() if line[:1] == "{"]
    assert results
    for result in results:
        assert result.pop("text") == expected
        assert set(result.values()) <= {"green", "black"}


def test_lm_eval_scores_and_generates_with_the_server_s_tokenizer(server, run, tmp_path):
    rows = [
        {"text": "The capital of France is", "choices": ["Berlin", "Paris"], "answer": 1},
        {"text": "The capital of Italy is", "choices": ["Rome", "Tokyo"], "answer": 0},
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    shared = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "rows.json"}},
        "test_split": "test",
        "doc_to_text": "text",
    }
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices"},
        "write": {"generation_kwargs": {"until": ["."], "max_gen_toks": 6, "do_sample": False}},
    }
    for name, task in tasks.items():
        settings = shared | task | {"task": name, "doc_to_target": "answer"}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(settings))
    backend = f"model={server.model},base_url={server.url}/v1/completions,tokenizer_backend=remote"
    flags = [
        "--tasks",
        "choose,write",
        "--include_path",
        ".",
        "--output_path",
        ".",
        "--log_samples",
    ]
    run("lm_eval", "--model", "local-completions", "--model_args", backend, *flags)

    def responses(task):
        (samples,) = tmp_path.rglob(f"samples_{task}_*.jsonl")
        return [json.loads(line)["filtered_resps"] for line in samples.read_text().splitlines()]

    for row, scores, (text,) in zip(rows, responses("choose"), responses("write"), strict=True):
        assert text == server.text(row["text"], temperature=0, max_tokens=6, stop=["."])
        for choice, (score, _) in zip(row["choices"], scores, strict=True):
            echoed = server.complete(f"{row['text']} {choice}", max_tokens=0, echo=True, logprobs=0)
            assert float(score) == sum(echoed.choices[0].logprobs.token_logprobs[5:])
