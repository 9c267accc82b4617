import json
import re

import pytest

TEA = "Here is how to make tea:"
URL = "/v2/models/ensemble/generate"


def generate(server, **inputs):
    response = server.http.post(
        URL, content=json.dumps({"text_input": TEA, "max_tokens": 40} | inputs)
    )
    assert response.status_code == 200, response.text
    return response.json()


def events(server, **inputs):
    response = server.http.post(
        f"{URL}_stream", json={"text_input": TEA, "max_tokens": 40} | inputs
    )
    assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
    return [json.loads(line.removeprefix("data: ")) for line in response.text.split("\n\n") if line]


@pytest.fixture(scope="module")
def tea(fast_server):
    return fast_server.text(TEA, max_tokens=40, temperature=0)


def test_it_is_greedy_by_default_and_repeats_the_prompt(fast_server, tea):
    reply = generate(fast_server, id="7", bad_words="", stop_words="", pad_id=2, unheard_of=1)
    assert (reply["text_output"], reply["id"], reply["model_version"]) == (TEA + tea, "7", "1")
    assert reply["ignored_inputs"] == ["unheard_of"]
    assert generate(fast_server, parameters={"exclude_input_in_output": True})["text_output"] == tea


@pytest.mark.parametrize("part", [slice(40, 46), slice(41, 43), slice(20, 45)])
def test_it_stops_after_the_first_generated_stop_word(fast_server, tea, part):
    stop = tea[part]
    expected = tea[: tea.index(stop) + len(stop)]
    assert generate(fast_server, stop_words=[stop, "make tea:"])["text_output"] == TEA + expected
    assert (
        "".join(each["text_output"] for each in events(fast_server, stop_words=stop, stream=True))
        == expected
    )


def test_a_stop_word_in_the_prompt_stops_only_when_generated(server):
    prompt = "def quickSort"
    whole = generate(server, text_input=prompt, max_tokens=100, end_id=-1)["text_output"]
    stopped = server.curl(
        URL,
        '{"text_input": "def quickSort", "max_tokens": 100, "bad_words": "", '
        '"stop_words": "quickSort"}',
    )
    end = whole.index("quickSort", len(prompt)) + len("quickSort")
    assert stopped["text_output"] == whole[:end]


def test_sampling_varies_unless_seeded_and_agrees_with_the_other_protocols(fast_server):
    def poem(seed=""):
        body = '"text_input": "背一首诗", "max_tokens": 20, "bad_words": "", "stop_words": "</s>"'
        return fast_server.curl(URL, f'{{{body}, "top_k": 100, "top_p": 1{seed}}}')["text_output"]

    assert len({poem() for _ in range(4)}) > 2
    seeded = poem(', "random_seed": 0')
    assert seeded == poem(', "seed": 0')
    assert seeded == "背一首诗" + fast_server.text("背一首诗", max_tokens=20, top_k=100, seed=0)
    assert (
        len(set(generate(fast_server, temperature=0.9, num_return_sequences=4)["text_output"])) > 2
    )


def test_log_probabilities_counts_and_biases(fast_server):
    reply = generate(fast_server, max_tokens=5, return_log_probs=True, return_num_input_tokens=True)
    expected = (
        fast_server.complete(TEA, max_tokens=5, temperature=0, logprobs=0).choices[0].logprobs
    )
    assert reply["output_log_probs"] == expected.token_logprobs
    assert (reply["cum_log_probs"], reply["num_input_tokens"]) == (sum(expected.token_logprobs), 7)
    biased = generate(
        fast_server, max_tokens=2, embedding_bias_words=" cat", embedding_bias_weights=99
    )
    assert biased["text_output"] == TEA + " cat cat"


@pytest.mark.parametrize(
    ("kind", "guide", "pattern"),
    [
        ("json", "", r"\{.*"),
        ("json_schema", '{"enum": [[1, "tea"]]}', r'\[1, "tea"\]'),
        ("regex", "[0-9]{3} cups", "[0-9]{3} cups"),
        ("ebnf_grammar", 'root ::= kind " tea"\nkind ::= "red" | "white"', "(red|white) tea"),
    ],
)
def test_a_guide_is_followed(fast_server, kind, guide, pattern):
    guided = {"guided_decoding_guide_type": kind, "guided_decoding_guide": guide}
    reply = generate(
        fast_server, max_tokens=12, min_length=1, exclude_input_in_output=True, **guided
    )
    assert re.fullmatch(pattern, reply["text_output"], re.DOTALL)


def test_beams_come_best_first_as_they_do_from_completions(fast_server):
    found = fast_server.complete(TEA, max_tokens=6, n=3, use_beam_search=True, length_penalty=0)
    beams = [choice.text for choice in found.choices]
    search = {"max_tokens": 6, "beam_width": 3, "top_k": 1, "temperature": 1}
    reply = generate(fast_server, return_log_probs=True, **search)
    assert reply["text_output"] == [TEA + beam for beam in beams]
    assert reply["cum_log_probs"] == sorted(set(reply["cum_log_probs"]), reverse=True)
    (event,) = events(fast_server, stream=True, num_return_sequences=2, **search)
    assert event["text_output"] == beams[:2]


def test_min_p_and_the_oldest_clients_minus_one(fast_server):
    sampled = generate(fast_server, max_tokens=8, min_p=0.05, seed=3, end_id=2**32 - 1)[
        "text_output"
    ]
    assert sampled == TEA + fast_server.text(TEA, max_tokens=8, min_p=0.05, seed=3, ignore_eos=True)


def test_without_the_stream_flag_there_is_one_event(fast_server, tea):
    assert [each["text_output"] for each in events(fast_server)] == [TEA + tea]


@pytest.mark.parametrize(
    "inputs",
    [
        {"max_tokens": None},
        {"max_tokens": 9000},
        {"top_p": 2},
        {"end_id": 49_152},
        {"stop_words": [1]},
        {"beam_width": 65},
        {"top_k": 40, "beam_width": 2},
        {"beam_width": 2, "num_return_sequences": 3},
        {"guided_decoding_guide": "a+"},
        {"guided_decoding_guide_type": "structural_tag"},
        {"guided_decoding_guide": "{", "guided_decoding_guide_type": "json_schema"},
        {"guided_decoding_guide": "(", "guided_decoding_guide_type": "regex"},
        {"guided_decoding_guide": "root ::= a", "guided_decoding_guide_type": "ebnf_grammar"},
        {
            "guided_decoding_guide": "root ::= " + "(" * 9000,
            "guided_decoding_guide_type": "ebnf_grammar",
        },
        {"lora_task_id": 3},
        {"seed": 1, "random_seed": 2},
        {"min_length": 20},
        {"unheard_of": [1, 2]},
        {"embedding_bias_words": ["a"]},
    ],
    ids=lambda inputs: str(inputs)[:60],
)
@pytest.mark.parametrize("route", ["", "_stream"])
def test_a_bad_input_is_named_before_any_stream_opens(fast_server, inputs, route):
    response = fast_server.http.post(
        URL + route, json={"text_input": "Hi", "max_tokens": 1} | inputs
    )
    assert response.status_code == 400
    assert next(iter(inputs)) in response.json()["error"]
