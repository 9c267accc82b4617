"""`pipeline()`, whose engine is a child process."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from lockstep import (
    ChatTemplateConfig,
    GenerationConfig,
    LockstepError,
    PytorchEngineConfig,
    pipeline,
)
from lockstep.engine.checkpoint.metadata import Checkpoint
from support.families import WRITERS
from support.servers import is_gone, wait_until

PROMPTS = ["Hi, pls intro yourself", "Shanghai is"]
SAMPLING = {"top_k": 40, "top_p": 0.8, "temperature": 0.6, "repetition_penalty": 1.002}


@pytest.fixture(scope="module")
def pipe(fast_model):
    with pipeline(
        fast_model, backend_config=PytorchEngineConfig(session_len=256, device_type="cpu")
    ) as made:
        yield made


def short(**settings):
    return GenerationConfig(max_new_tokens=12, **settings)


def test_a_string_is_a_user_s_message_unless_told_otherwise(pipe):
    question = "What is the capital of France?"
    response = pipe(question, short())
    assert len(response.token_ids) == 12
    assert response.token_ids == pipe([{"role": "user", "content": question}], short()).token_ids
    assert (
        pipe(question, short(), do_preprocess=False).input_token_len == 7 < response.input_token_len
    )


def test_a_session_is_a_conversation(pipe):
    session = pipe.chat("Hi", gen_config=short())
    turns = [("user", "Hi"), ("assistant", session.response.text), ("user", "And?")]
    expected = pipe([{"role": role, "content": text} for role, text in turns], short())
    assert pipe.chat("And?", session, short()).history[1] == ("And?", expected.text)


def test_token_ids_are_a_prompt_and_have_a_loss(pipe):
    response = pipe([5, 6, 7], short(logprobs=0))
    scores = [
        each[token] for each, token in zip(response.logprobs, response.token_ids, strict=True)
    ]
    whole, prompt = pipe.get_ppl([[5, 6, 7, *response.token_ids], [5, 6, 7]])
    assert 14 * whole - 2 * prompt == pytest.approx(-sum(scores))


def test_tools_reach_the_template(pipe):
    tools = [{"type": "function", "function": {"name": "now"}}]
    assert (
        pipe("Hi", short(), tools=tools).input_token_len
        > pipe("Hi", short(), enable_thinking=False).input_token_len
    )
    with pytest.raises(LockstepError, match="tools needs a prompt that takes the chat template"):
        pipe([5, 6], tools=tools)


def test_when_decoding_is_greedy(pipe):
    def replies(**settings):
        return {response.text for response in pipe(["Name a boat."] * 6, short(**settings))}

    (greedy,) = replies()
    assert replies(do_sample=False, temperature=2) == replies(top_k=1) == {greedy}
    assert len(replies(do_sample=True)) > 1
    assert len(replies(temperature=1)) > 1
    assert replies(repetition_penalty=0.1, do_sample=False) != {greedy}


def test_beams_find_a_likelier_reply_than_greedy_decoding(pipe):
    def likelihood(**settings):
        response = pipe("Name a boat.", short(logprobs=0, ignore_eos=True, **settings))
        return sum(map(dict.get, response.logprobs, response.token_ids))

    assert likelihood(num_beams=4, length_penalty=0) > likelihood()
    with pytest.raises(LockstepError, match="num_beams: beam search does not sample"):
        pipe("Name a boat.", num_beams=4, top_k=40)


def test_a_response_format_holds(pipe):
    schema = {"type": "object", "properties": {"afloat": {"type": "boolean"}}}
    schema |= {"required": ["afloat"], "additionalProperties": False}
    formats = [
        {"type": "json_schema", "json_schema": {"name": "boat", "schema": schema}},
        {"type": "regex_schema", "regex_schema": "[0-9]{3}"},
    ]
    boat, number = pipe(PROMPTS, [short(response_format=each) for each in formats])
    assert boat.text in ('{"afloat": true}', '{"afloat": false}')
    assert (len(number.text), number.text.isdigit()) == (3, True)


def test_a_stream_adds_up_to_the_whole_and_a_seed_replays_it(pipe):
    config = short(logprobs=2, **SAMPLING)
    parts = list(pipe.stream_infer(PROMPTS, config))
    seeds = {part.index: part.seed for part in parts}
    for whole in pipe(PROMPTS, [replace(config, random_seed=seeds[n]) for n in range(2)]):
        own = [part for part in parts if part.index == whole.session_id]
        assert "".join(part.text for part in own) == whole.text
        assert [entry for part in own for entry in part.logprobs] == whole.logprobs
        assert [part.generate_token_len for part in own] == list(range(1, len(whole.token_ids) + 1))
        assert [part.finish_reason for part in own if part.finish_reason] == [whole.finish_reason]


def test_stop_words_keywords_and_a_config_for_each_prompt(pipe):
    whole = pipe(PROMPTS[0], request_output_len=12).text
    word = whole.split()[3]
    stopped, brief = pipe(
        [PROMPTS[0]] * 2, [short(stop_words=[word]), GenerationConfig(max_new_tokens=1)]
    )
    assert (stopped.text, stopped.finish_reason) == (whole[: whole.index(word)], "stop")
    assert brief.generate_token_len == 1


def test_messages_may_be_in_openai_s_forms(pipe):
    def reply(question, answer):
        turns = [("user", question), ("assistant", answer), ("user", "Well?")]
        return pipe([{"role": role, "content": text} for role, text in turns], short())

    plain, theirs = reply("Tea?", ""), reply([{"type": "text", "text": "Tea?"}], None)
    assert (theirs.input_token_len, theirs.token_ids) == (plain.input_token_len, plain.token_ids)


def test_a_prompt_that_is_too_long_loses_only_its_own_reply(pipe):
    too_long, nearly = pipe(
        [" tea" * 300, " tea" * 250], GenerationConfig(ignore_eos=True), do_preprocess=False
    )
    assert (too_long.text, too_long.finish_reason) == ("", "error")
    assert "256 tokens" in too_long.error
    assert nearly.generate_token_len == 6


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temprature", 1),
        ("top_p", 2),
        ("max_new_tokens", "many"),
        ("response_format", {"type": "yaml"}),
        ("response_format", {"type": "regex_schema", "regex_schema": "("}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"enum": {1}}}}),
        ("num_beams", 0),
        ("length_penalty", 99),
        ("stop_token_ids", [-1]),
        ("n", 2),
        ("do_sample", "false"),
        ("min_new_tokens", 9999),
    ],
)
def test_a_config_is_checked_when_it_is_used(pipe, name, value):
    config = GenerationConfig()
    setattr(config, name, value)
    with pytest.raises(LockstepError, match=name):
        pipe("Hi", config)


def test_the_newer_order_of_stream_infer_and_bad_words(pipe):
    assert (
        len(list(pipe.stream_infer("Tell a story.", None, GenerationConfig(max_new_tokens=2)))) == 2
    )
    word = pipe("Name a boat.", short()).text.split()[1]
    assert word not in pipe("Name a boat.", short(bad_words=[word])).text


@pytest.mark.parametrize("prompts", [None, [5.0], "\ud800", [{"role": "user"}]], ids=ascii)
def test_a_malformed_prompt_is_refused(pipe, prompts):
    with pytest.raises(LockstepError, match="prompt"):
        pipe(prompts)


def test_threads_share_a_pipeline_and_an_abandoned_stream_blocks_nobody(pipe):
    next(pipe.stream_infer(PROMPTS * 20, GenerationConfig(ignore_eos=True)))
    with ThreadPoolExecutor(4) as pool:
        assert len(set(pool.map(lambda prompt: pipe(prompt, short()).text, PROMPTS * 2))) == 2


def test_a_bad_start_is_one_clear_error(tiny_model, tmp_path):
    with pytest.raises(LockstepError, match="tp: input should be greater"):
        pipeline(tiny_model, tp=0)
    with pytest.raises(LockstepError, match="neither a Jinja file nor"):
        pipeline(tiny_model, None, ChatTemplateConfig("vicuna"))
    with pytest.raises(LockstepError, match="which this tokenizer lacks"):
        pipeline(tiny_model, ChatTemplateConfig("internlm2"))
    with pytest.raises(LockstepError, match="backend_config must be"):
        pipeline(tiny_model, {"tp": 2})
    with pytest.raises(LockstepError, match="trained for 1024"):
        pipeline(tiny_model, PytorchEngineConfig(tp=2, session_len=5000, device_type="cpu"))


@pytest.mark.cluster
def test_several_run_at_once_and_closing_leaves_no_process(tiny_model):
    before = set(psutil.Process().children(recursive=True))
    with (
        pipeline(tiny_model, tp=2, device_type="cpu") as first,
        pipeline(tiny_model, tp=2, device_type="cpu") as second,
    ):
        ranks = set(psutil.Process().children(recursive=True)) - before
        assert len(ranks) == 4
        assert first("Hi", short()).token_ids == second("Hi", short()).token_ids
    wait_until(lambda: all(map(is_gone, ranks)), seconds=5)
    with pytest.raises(LockstepError, match="closed"):
        first("Hi")


SCRIPT = """
import multiprocessing, os, sys, psutil
from lockstep import pipeline, GenerationConfig, PytorchEngineConfig

def work():
    backend = PytorchEngineConfig(tp=2, device_type="cpu")
    pipe = pipeline(sys.argv[1], backend_config=backend, log_level="INFO")
    assert len(pipe(["Hi", "Shanghai is"], GenerationConfig(max_new_tokens=4))) == 2
    assert "ray" not in sys.modules
    print(*(child.pid for child in psutil.Process().children(recursive=True)), flush=True)
    return pipe
"""


@pytest.mark.cluster
@pytest.mark.parametrize(
    "ending",
    [
        "pipe = work(); os.kill(os.getpid(), 9)",
        "import asyncio\nasync def cell(): return work()\npipe = asyncio.run(cell())",
        "p = multiprocessing.get_context('fork').Process(target=work); p.start(); p.join()",
    ],
    ids=["killed", "in an event loop with no guard", "in a process"],
)
def test_a_script_leaves_no_process(tiny_model, ending):
    result = subprocess.run(
        [sys.executable, "-P", "-c", SCRIPT + ending, tiny_model], capture_output=True, text=True
    )
    pids = list(map(int, result.stdout.split()))
    assert len(pids) == 2, result.stderr
    assert "Traceback" not in result.stderr
    wait_until(
        lambda: (
            not any(psutil.pid_exists(pid) and not is_gone(psutil.Process(pid)) for pid in pids)
        ),
        seconds=5,
    )


@pytest.mark.cluster
@pytest.mark.parametrize(
    ("family", "ranks"), [("qwen", 1), ("chatglm3", 2), ("yuan-megatron-2x2", 1)]
)
def test_other_tokenizers_and_formats_score_as_transformers_does(family, ranks, tmp_path):
    oracle = WRITERS[family](tmp_path)
    prompt = Checkpoint.open(tmp_path).tokenizer.encode(PROMPTS[0])
    config = short(min_new_tokens=12, logprobs=0, random_seed=1, **SAMPLING)
    with pipeline(tmp_path, PytorchEngineConfig(tp=ranks, device_type="cpu")) as pipe:
        reply = pipe(PROMPTS[0], config, do_preprocess=False)
        assert pipe(PROMPTS[0], config).generate_token_len == 12  # in its built-in chat format

    with torch.inference_mode():
        scores = oracle(prompt + reply.token_ids[:-1]).log_softmax(-1)[len(prompt) - 1 :]
    expected = scores[range(12), reply.token_ids].tolist()
    assert list(map(dict.get, reply.logprobs, reply.token_ids)) == pytest.approx(expected, abs=1e-4)
