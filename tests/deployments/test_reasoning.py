"""Reasoning in every protocol, on a server that is started with vLLM's flags."""

import anthropic
import pytest

from support.browser import browsing
from support.servers import serving

pytestmark = pytest.mark.cluster

ASK = [{"role": "user", "content": "Tea?"}]
SITE = "https://chat.example.com"
TEMPLATE = """{% for m in messages %}<|im_start|>{{ m.reasoning_content }}{{ m.content }}<|im_end|>
{% endfor %}{{ greeting }}<think>{{ '</think>' if enable_thinking is false }}"""


@pytest.fixture(scope="module")
def thinker(fast_model, tmp_path_factory):
    (template := tmp_path_factory.mktemp("thinker") / "chat.jinja").write_text(TEMPLATE)
    flags = ["--served-model-name", "thinker", "alias", "--reasoning-parser", "deepseek_r1"]
    flags += ["--enable-auto-tool-choice", "--allowed-origins", f'["{SITE}"]', "--gateways", 2]
    flags += ["--default-chat-template-kwargs", '{"greeting": "Hello"}']
    with serving(fast_model, "--chat-template", template, *flags) as server:
        yield server


def test_every_protocol_gives_the_same_reasoning_and_then_the_structure(thinker):
    schema = {"const": {"a": 1}}
    extra = {"seed": 1, "thinking_token_budget": 8}
    form = {"type": "json_schema", "json_schema": {"schema": schema}}
    chat = thinker.chat(ASK, response_format=form, **extra)
    said = chat.choices[0].message
    assert (said.content, said.reasoning_content) == ('{"a": 1}', said.reasoning)
    assert 8 < chat.usage.completion_tokens_details.reasoning_tokens < 20  # with the end tag's
    chunks = thinker.chat(ASK, stream=True, response_format=form, **extra)
    assert "".join(getattr(it.choices[0].delta, "reasoning", "") for it in chunks) == said.reasoning

    text = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    with thinker.client.responses.stream(
        model="alias", input=ASK, text=text, extra_body=extra
    ) as stream:
        response = stream.get_final_response()
    assert [item.content[0].text for item in response.output] == [said.reasoning, said.content]
    for _ in range(8):  # on new connections, and so from either gateway
        assert thinker.http.get(
            f"/v1/responses/{response.id}", headers={"connection": "close"}
        ).is_success

    client = anthropic.Anthropic(base_url=thinker.url, api_key="unused")
    fields = {
        "model": "alias",
        "messages": ASK,
        "output_config": {"format": {"type": "json_schema", "schema": schema}},
    }
    thinking = {"type": "enabled", "budget_tokens": 8}
    with client.messages.stream(
        max_tokens=99, thinking=thinking, extra_body={"seed": 1}, **fields
    ) as stream:
        thought, answer = stream.get_final_message().content
    assert (thought.thinking, answer.text, bool(thought.signature)) == (
        said.reasoning,
        said.content,
        True,
    )

    again = [*ASK, said.to_dict(), *ASK]
    tokens = thinker.http.post("/tokenize", json={"messages": again}).json()["tokens"]
    prompt = thinker.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert (said.reasoning + said.content in prompt, prompt.endswith("Hello<think>")) == (
        True,
        True,
    )


def test_reasoning_can_be_switched_off_or_hidden(thinker):
    off = thinker.chat(ASK, reasoning_effort="none", max_tokens=4).choices[0].message
    hidden = thinker.chat(ASK, include_reasoning=False, max_tokens=4).choices[0].message
    assert (bool(off.content), bool(hidden.content)) == (True, False)
    assert "reasoning" not in off.to_dict() | hidden.to_dict()


def test_only_a_listed_site_may_call_from_a_browser(thinker):
    def preflight(site):
        headers = {"origin": site, "access-control-request-method": "POST"}
        return thinker.http.options("/v1/messages", headers=headers).status_code

    def call(site):
        response = thinker.http.get("/v1/models", headers={"origin": site})
        return response.status_code, response.headers.get("access-control-allow-origin")

    assert (preflight(SITE), call(SITE)) == (200, (200, SITE))
    assert (preflight("https://other.example.com"), call("https://other.example.com")) == (
        400,
        (403, None),
    )
    assert [model.id for model in thinker.client.models.list()] == ["thinker", "alias"]


def test_the_console_shows_reasoning(thinker):
    with browsing(thinker.url) as page:
        page.wait_for("select[name=model] option")
        page.fill(max_tokens=4, prompt="Tea?\n")
        page.wait_for(".reasoning:not([hidden])")
        assert page.text(".reasoning").removeprefix("Reasoning")
        assert page.complaints() == []
