"""One prefill accepts a true reply, and finds the first token of a false one."""

import json

import pytest

from lockstep.cli.main import main

CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
SCHEMA = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
BODIES = {
    "plain": {"prompt": "Once", "max_tokens": 40},
    "longer than a step": {"prompt": "Once", "max_tokens": 700, "ignore_eos": True},
    "filtered": {"prompt": "Once", "max_tokens": 30, "top_p": 0.8, "top_k": 50, "temperature": 0.7},
    "penalised": CHAT | {"max_tokens": 30, "frequency_penalty": 2, "logit_bias": {"300": 8}},
    "greedy": {"prompt": "Once", "temperature": 0, "repetition_penalty": 1.3},
    "stopped": {"prompt": "Once", "max_tokens": 500, "min_tokens": 5, "stop": ["e"]},
    "banned": {"prompt": "Once", "max_tokens": 30, "bad_words": ["the", "in"]},
    "structured": CHAT | {"max_tokens": 60, "structured_outputs": {"json": SCHEMA}},
    "several": {"prompt": ["Once", "Twice", "Once"], "n": 2},
}


def answer(server, body):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    return server.http.post(route, json=body | {"return_token_ids": True}).json()


def verdict(server, request, token_ids, **others):
    body = {"request": request, "token_ids": token_ids} | others
    return server.http.post("/v1/verify", json=body).json()


def failing_at(index):
    return {"verified": False, "first_mismatch": index}


@pytest.mark.parametrize("kind", BODIES)
def test_a_reply_is_verified_and_any_change_to_it_is_found(fast_server, kind):
    request = BODIES[kind] | {"seed": 5}
    *_, choice = answer(fast_server, request)["choices"]
    tokens, own = choice["token_ids"], {"index": choice["index"]}
    text = choice["message"]["content"] if "message" in choice else choice["text"]
    right = {"verified": True, "first_mismatch": None}
    assert verdict(fast_server, request, tokens, text=text, **own) == right
    assert verdict(fast_server, request, tokens, text=text + "!", **own) == failing_at(None)
    for at in 0, len(tokens) // 2, len(tokens) - 1:
        forged = [*tokens[:at], tokens[at] + 1, *tokens[at + 1 :]]
        assert verdict(fast_server, request, forged, **own) == failing_at(at)
    assert verdict(fast_server, request, tokens[:-1], **own) == failing_at(len(tokens) - 1)
    assert verdict(fast_server, request, [*tokens, 300], **own) == failing_at(len(tokens))


def test_verifying_generates_nothing_and_depends_on_the_seed(fast_server):
    reply = answer(fast_server, request := BODIES["plain"])
    tokens, before = reply["choices"][0]["token_ids"], fast_server.gauge("generated_tokens")
    assert verdict(fast_server, request | {"seed": reply["seed"]}, tokens)["verified"]
    assert not verdict(fast_server, request | {"seed": reply["seed"] + 1}, tokens)["verified"]
    assert fast_server.gauge("generated_tokens") == before


@pytest.mark.parametrize(
    ("request_", "others", "field"),
    [
        ({"prompt": "a"}, {}, "seed"),
        ({"prompt": "a", "seed": -1}, {}, "seed"),
        ("a", {}, "request"),
        ({"seed": 1}, {}, "prompt"),
        ({"prompt": "a", "seed": 1}, {"token_ids": [10**6]}, "token_ids"),
        ({"prompt": "a", "seed": 1}, {"index": 1}, "index"),
        ({"prompt": "a", "seed": 1, "best_of": 2}, {}, "best_of"),
        ({"prompt": "a", "use_beam_search": True, "n": 2}, {}, "n"),
    ],
)
def test_what_cannot_be_verified_is_refused_by_its_field(fast_server, request_, others, field):
    assert verdict(fast_server, request_, **{"token_ids": [5]} | others)["error"]["param"] == field


def test_the_command_checks_a_batch_and_names_what_was_altered(fast_server, tmp_path, capsys):
    with_ids = {"return_token_ids": True, "max_tokens": 9}
    bodies = {
        "ids": {"prompt": "a", "n": 2} | with_ids,
        "chat": CHAT | with_ids,
        "bare": {"prompt": "a"},
    }
    lines = [
        {
            "custom_id": name,
            "url": "/v1/chat/completions" if name == "chat" else "/v1/completions",
            "body": body,
        }
        for name, body in bodies.items()
    ]
    source, sink = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text("\r\n\r\n".join(map(json.dumps, lines)), "utf-8-sig")
    for command in "batch", "verify":
        main([command, str(source), str(sink), fast_server.url])
    assert "All 3 answers are verified; 1 had to be asked again" in capsys.readouterr().err

    records = {it["custom_id"]: it for it in map(json.loads, sink.read_text().splitlines())}
    last = {name: it["response"]["body"]["choices"][-1] for name, it in records.items()}
    last["ids"]["token_ids"][4] += 1
    last["chat"]["message"]["content"] += "!"
    last["bare"]["text"] += "!"
    sink.write_text("".join(json.dumps(each) + "\n" for each in records.values()))
    with pytest.raises(SystemExit, match="3 of 3 answers are not verified"):
        main(["verify", str(source), str(sink), fast_server.url])
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "bare: asked again, the model gives another answer",
        "chat: choice 0 has a text or a finish reason that its tokens do not give",
        "ids: choice 1 differs at token 4",
    ]


def test_what_else_a_reply_claims_is_checked_too(fast_server):
    reply = answer(fast_server, request := BODIES["plain"] | {"seed": 5})
    tokens, reason = (reply["choices"][0][name] for name in ("token_ids", "finish_reason"))
    claims = {"finish_reason": reason, "choices": 1, "weight_version": reply["weight_version"]}
    assert verdict(fast_server, request, tokens, **claims)["verified"]
    assert not verdict(fast_server, request, tokens, finish_reason="abort")["verified"]
    for wrong, cause in ({"choices": 2}, "1 choices"), ({"weight_version": "old"}, "weights old"):
        assert cause in verdict(fast_server, request, tokens, **wrong)["error"]["message"]
