"""A SentencePiece model on two ranks, with a cache of 512 tokens."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import openai
import pytest

from support.models import edit_json, sentencepiece_tokenizer
from support.routes import CONTINUING, TRITON, ask
from support.servers import hanging_request, serving, wait_until

pytestmark = pytest.mark.cluster

BOS = 1


@pytest.fixture(scope="module")
def small(tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("small") / "model")
    edit_json(folder / "generation_config.json", do_sample=True, top_k=40)
    flags = ["--tp", 2, "--kv-cache-tokens", 512, "--served-model-name", "org/tiny 1"]
    with serving(folder, *flags) as server:
        yield server


def test_two_ranks_serve_under_the_chosen_name(small):
    (replica,) = small.replicas()
    assert small.model == replica["model"] == "org/tiny 1"
    assert len({rank["pid"] for rank in replica["ranks"]}) == 2


def test_the_checkpoint_s_sampling_defaults_apply_unless_a_request_has_its_own(small):
    published = small.text("The", seed=1, top_k=40)
    assert small.text("The", seed=1) == published != small.text("The", seed=1, top_k=0)
    assert "samples with top_k 40" in small.log


@pytest.mark.parametrize("prompt", ["The old bridge is", "def walk(path):\n   "])
def test_the_first_space_of_a_reply_is_kept(small, prompt):
    tokenizer = sentencepiece_tokenizer()
    fields = {"max_tokens": 3, "logit_bias": {tokenizer.token_to_id("▁made"): 100}}
    choice = small.complete(prompt, return_token_ids=True, **fields).choices[0]
    assert choice.text == "".join(small.pieces(prompt, **fields)) == " made made made"
    assert prompt + choice.text == tokenizer.decode(choice.prompt_token_ids + choice.token_ids)
    assert small.text(prompt, echo=True, **fields) == prompt + choice.text
    bias = {"embedding_bias_words": "made", "embedding_bias_weights": 100.0}
    assert {ask(small, route, prompt, max_tokens=3, **bias).text for route in TRITON} == {
        choice.text
    }

    biased = {"embedding_bias_words": "made", "embedding_bias_weights": 100, "stream": True}
    body = {"text_input": prompt, "max_tokens": 3, **biased}
    events = small.http.post("/v2/models/ensemble/generate_stream", json=body).text
    assert "".join(re.findall('"text_output":"(.*?)"', events)) == choice.text


def test_chat_text_and_ids_each_get_one_beginning_token(small):
    fields = {"seed": 1, "max_tokens": 8, "return_token_ids": True}
    chat = small.chat("Hello", **fields).choices[0]
    assert chat.prompt_token_ids.count(BOS) == 1
    for prompt in ("<s>[INST] Hello [/INST]", "[INST] Hello [/INST]", chat.prompt_token_ids):
        choice = small.complete(prompt, **fields).choices[0]
        assert (choice.prompt_token_ids, choice.token_ids) == (
            chat.prompt_token_ids,
            chat.token_ids,
        )
    for route, prompt in product(CONTINUING, ["<s>[INST] Hello [/INST]", "[INST] Hello [/INST]"]):
        answer = ask(small, route, prompt, seed=1, max_tokens=8, temperature=1.0)
        assert answer.text == chat.message.content
    insisting = small.chat("Hello", add_special_tokens=True, **fields).choices[0]
    assert insisting.prompt_token_ids == [BOS, *chat.prompt_token_ids]


def test_preempted_requests_get_what_they_get_alone(small):
    def reply(seed):
        return small.text("The", seed=seed, max_tokens=200, frequency_penalty=0.5, ignore_eos=True)

    alone = list(map(reply, range(6)))
    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(reply, range(6))) == alone
    assert small.gauge("preemptions") > 0


def test_a_request_larger_than_the_cache_is_refused_and_the_next_served(small):
    with pytest.raises(openai.BadRequestError, match="512 tokens"):
        small.complete([300] * 500, max_tokens=100)
    assert small.complete([300] * 500, max_tokens=12, ignore_eos=True).usage.total_tokens == 512


def test_a_request_that_is_still_queued_can_be_cancelled(small):
    crowd = {"prompt": [300] * 300, "max_tokens": 200, "ignore_eos": True, "n": 128}
    with hanging_request(small, **crowd):
        wait_until(lambda: small.gauge("waiting") > 100)
        with hanging_request(small, prompt="The", n=128, stream=True):
            wait_until(lambda: small.gauge("waiting") > 128)
        wait_until(lambda: small.gauge("waiting") < 128, seconds=10)
    wait_until(small.is_idle, seconds=10)
