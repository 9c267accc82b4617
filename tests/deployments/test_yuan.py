import pytest

POEM = "请帮忙作一首诗，主题是冬至"


def ask(server, *questions, **fields):
    listed = [{"id": f"{n:03}", "ques": text} for n, text in enumerate(questions)]
    response = server.http.put(
        "/yuan", json={"ques_list": listed, "tokens_to_generate": 12} | fields
    )
    assert response.status_code == 200
    assert response.content.isascii()
    return response.json()


def test_an_answer_is_whole_and_is_what_completions_gives(fast_server):
    settings = {"top_k": 5, "top_p": 0.9}
    reply = ask(fast_server, POEM, "Tea?<sep>Yes", random_seed=3, **settings)
    assert (reply["flag"], reply["errCode"], reply["errMessage"]) == (True, "0", "success")
    first, second = (
        fast_server.text(each, max_tokens=12, seed=3, **settings) for each in (POEM, "Tea?<sep>Yes")
    )
    assert reply["resData"]["output"] == [
        {"id": "000", "ans": POEM + first},
        {"id": "001", "ans": "Yes" + second},
    ]


def test_yuan_s_own_example_works_from_curl(fast_server):
    body = f'{{"ques_list":[{{"id":"000","ques":"{POEM}"}}], "tokens_to_generate":500, "top_k":5}}'
    reply = fast_server.curl("/yuan", body, "-X", "PUT")
    (answer,) = reply["resData"]["output"]
    start = fast_server.text(POEM, max_tokens=12, top_k=5, seed=reply["resData"]["seed"])
    assert answer["id"] == "000"
    assert answer["ans"].startswith(POEM + start.rstrip("\ufffd"))


def test_a_search_gives_each_question_its_best_beam(fast_server):
    search = {"max_tokens": 5, "length_penalty": 0.5}
    best = POEM + fast_server.text(POEM, use_beam_search=True, n=3, **search)
    for spelling in ("beam_width", "num_beams"):
        reply = ask(
            fast_server, POEM, POEM, tokens_to_generate=5, length_penalty=0.5, **{spelling: 3}
        )
        assert [each["ans"] for each in reply["resData"]["output"]] == [best, best]


def test_there_is_no_fixed_seed(fast_server):
    outputs = [
        each
        for _ in range(2)
        for each in ask(fast_server, POEM, POEM, top_k=50)["resData"]["output"]
    ]
    assert len({each["ans"] for each in outputs}) > 2


@pytest.mark.parametrize(
    "fields",
    [
        {"ques_list": []},
        {"tokens_to_generate": 0},
        {"tokens_to_generate": 9000},
        {"top_p": 3},
        {"beam_width": 0},
        {"top_k": 5, "beam_width": 2},
        {"do_sample": True, "num_beams": 2},
        {"num_beams": 3, "beam_width": 2},
        {"stop_token": -5},
    ],
    ids=str,
)
def test_bad_input_gets_the_failure_envelope(fast_server, fields):
    reply = ask(fast_server, POEM, **fields)
    assert (reply["flag"], reply["errCode"], reply["resData"]) == (False, 1, {})
    assert next(iter(fields)) in reply["exceptionMsg"]
