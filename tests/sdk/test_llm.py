"""vLLM's offline API, against transformers."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lockstep import LLM, LockstepError, LoRARequest, SamplingParams
from support.adapters import logprobs_by, write_adapter

ASK = [{"role": "user", "content": "Tea?"}]


@pytest.fixture(scope="module")
def llm(fast_model):
    with LLM(fast_model, max_model_len=256, device="cpu", trust_remote_code=True, seed=0) as made:
        yield made


def test_replies_and_scores_are_those_of_transformers(llm, fast_model):
    tokenizer = AutoTokenizer.from_pretrained(fast_model)
    model = AutoModelForCausalLM.from_pretrained(fast_model, dtype=torch.float32)
    greedy = SamplingParams(temperature=0, max_tokens=6, logprobs=2, prompt_logprobs=0)
    (result,) = llm.chat(ASK, greedy)
    text = tokenizer.apply_chat_template(ASK, tokenize=False, add_generation_prompt=True)
    prompt, reply = tokenizer.encode(text), result.outputs[0]
    assert (result.prompt, result.prompt_token_ids) == (text, prompt)
    scores = model(torch.tensor([prompt + reply.token_ids])).logits[0].log_softmax(-1)
    assert scores[len(prompt) - 1 : -1].argmax(-1).tolist() == reply.token_ids
    ours = zip(
        [*result.prompt_logprobs[1:], *reply.logprobs], prompt[1:] + reply.token_ids, strict=True
    )
    for place, (entries, token) in enumerate(ours):
        assert entries[token].logprob == pytest.approx(scores[place, token].item(), abs=2e-4)
    assert [entry.rank for entry in reply.logprobs[0].values()] == [1, 2]

    same = llm.generate([text, {"prompt": text}, {"prompt_token_ids": prompt}], greedy)
    assert [each.outputs[0].text for each in same] == [reply.text] * 3


def test_choices_differ_and_a_seed_replays_them(llm):
    (first,) = llm.generate("Once", SamplingParams(n=3))
    (again,) = llm.generate("Once", SamplingParams(n=3, seed=first.outputs[0].seed))
    assert first.outputs == again.outputs
    assert len({each.text for each in first.outputs}) == 3
    assert {(len(each.token_ids), each.finish_reason) for each in first.outputs} == {(16, "length")}
    (chosen,) = llm.generate("Once", SamplingParams(structured_outputs={"choice": ["No."]}))
    assert chosen.outputs[0].text == "No."


@pytest.mark.parametrize(
    ("prompts", "params", "cause"),
    [
        (["Hi", " tea" * 300], None, "prompt 1: the prompt has 300 tokens"),
        ({"prompt": "Hi", "multi_modal_data": {}}, None, "prompt 0: it must be a text"),
        ("Hi", SamplingParams(top_p=2), "top_p"),
        ("Hi", [SamplingParams()] * 2, "1 prompts but 2"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(llm, prompts, params, cause):
    with pytest.raises(LockstepError, match=cause):
        llm.generate(prompts, params)


def test_a_setting_that_lockstep_lacks_is_refused():
    with pytest.raises(LockstepError, match="enable_sleep_mode"):
        LLM("any", enable_sleep_mode=True)


def test_each_prompt_may_have_its_own_adapter(tiny_model, tmp_path):
    adapted, prompt = write_adapter(tiny_model, tmp_path), list(range(5, 30))
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLM(tiny_model, enable_lora=True, device="cpu") as llm:
        with pytest.raises(LockstepError, match="the adapter lost"):
            llm.generate([prompt], params, lora_request=LoRARequest("lost", 2, tmp_path / "no"))
        outputs = llm.generate(
            [prompt] * 2, params, lora_request=[LoRARequest("a", 1, tmp_path), None]
        )
    ours, base = (
        [at[token].logprob for at, token in zip(each.prompt_logprobs[1:], prompt[1:], strict=True)]
        for each in outputs
    )
    assert ours == pytest.approx(logprobs_by(adapted, prompt).tolist(), abs=2e-4)
    assert base != pytest.approx(ours, abs=0.1)
