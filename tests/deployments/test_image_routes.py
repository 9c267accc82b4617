"""Pictures in every chat protocol and in the console, on two groups of a small random model."""

import threading
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import psutil
import pytest

from lockstep import LLM, SamplingParams
from support.browser import browsing
from support.pictures import data_url, noise, photograph, question, saved, write_vision_line
from support.servers import serving, wait_until

pytestmark = pytest.mark.cluster

PICTURE = saved(photograph(size=(90, 60)))
SETTINGS = {"seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_vision_line(
        "qwen3_vl", path := tmp_path_factory.mktemp("seer"), max_position_embeddings=2048
    )
    return path


@pytest.fixture(scope="module")
def seer(folder):
    flags = ["--allowed-media-domains", "127.0.0.1", "--limit-mm-per-prompt", '{"image": 3}']
    with serving(folder, "--replicas", 2, *flags) as server:
        yield server


def reply(server, *parts, **fields):
    asked = {"max_tokens": 12} | SETTINGS | fields
    return server.chat([question(*parts)], **asked).choices[0].message.content


def by_url(server, url):
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Tea?"}]
    chat = server.chat([{"role": "user", "content": content}], max_tokens=12, **SETTINGS)
    return chat.choices[0].message.content


def test_every_protocol_and_a_script_give_the_same_reply(seer, folder):
    expected = reply(seer, PICTURE, "Tea?")
    assert expected != reply(seer, photograph("flower", (90, 60)), "Tea?")

    parts = [
        {"type": "input_image", "image_url": data_url(PICTURE), "detail": "auto"},
        {"type": "input_text", "text": "Tea?"},
    ]
    asked = {"model": seer.model, "max_output_tokens": 12, "extra_body": SETTINGS}
    first = seer.client.responses.create(input=[{"role": "user", "content": parts}], **asked)
    second = seer.client.responses.create(input="Why?", previous_response_id=first.id, **asked)
    assert first.output_text == expected
    assert second.usage.input_tokens > first.usage.input_tokens

    source = {"type": "base64", "media_type": "image/png", "data": b64encode(PICTURE).decode()}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "Tea?"}]
    claude = anthropic.Anthropic(base_url=seer.url, api_key="unused").messages
    asked = {"model": seer.model, "messages": [{"role": "user", "content": blocks}]}
    assert claude.create(max_tokens=12, extra_body=SETTINGS, **asked).content[0].text == expected
    assert claude.count_tokens(**asked).input_tokens == first.usage.input_tokens

    def tokens_with(result):
        call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
        answer = {"type": "tool_result", "tool_use_id": "a", "content": result}
        turns = zip(["user", "assistant", "user"], ["Look.", [call], [answer]], strict=True)
        messages = [{"role": role, "content": content} for role, content in turns]
        return claude.count_tokens(model=seer.model, messages=messages).input_tokens

    assert tokens_with(blocks) > tokens_with(blocks[1:]) + 30

    with LLM(folder, device="cpu") as llm:
        (result,) = llm.chat([question(PICTURE, "Tea?")], SamplingParams(max_tokens=12, **SETTINGS))
    assert result.outputs[0].text == expected


@contextmanager
def picture_host():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            host.asked.append(self.path)
            moves = {"/moved": "/a.png", "/away": f"http://localhost:{host.server_port}/b.png"}
            self.send_response(302 if self.path in moves else 200 if "png" in self.path else 404)
            self.send_header("location", moves.get(self.path, ""))
            self.end_headers()
            self.wfile.write(PICTURE)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        host.asked = []
        threading.Thread(target=host.serve_forever, daemon=True).start()
        yield host
        host.shutdown()


def test_only_an_allowed_host_is_ever_asked_for_a_picture(seer):
    with picture_host() as host:
        port = host.server_port
        assert by_url(seer, f"http://127.0.0.1:{port}/moved") == reply(seer, PICTURE, "Tea?")
        for url, words in {
            f"http://localhost:{port}/b.png": "'localhost' is not in --allowed-media-domains",
            f"http://127.0.0.1@localhost:{port}/b.png": "'localhost' is not in",
            f"http://127.0.0.1:{port}/away": "'localhost' is not in",
            f"http://127.0.0.1:{port}/gone": "its host answered 404",
            "file:///b.png": "must begin with data:",
        }.items():
            with pytest.raises(openai.BadRequestError, match=f"image 1: .*{words}"):
                by_url(seer, url)
    assert "/b.png" not in host.asked


def test_limits_are_named_and_only_pictures_may_make_a_body_large(seer):
    large = saved(noise(1800, 1800))
    assert len(large) > 9e6 and reply(seer, large, "Tea?")
    for parts, fields, words in [
        ([PICTURE] * 4, {}, "4 images, over the limit of 3"),
        ([PICTURE, PICTURE[:-99]], {}, "image 2: its file is cut short"),
        ([PICTURE], {"truncate_prompt_tokens": 5}, "cannot be cut"),
    ]:
        with pytest.raises(openai.BadRequestError, match=words):
            reply(seer, *parts, **fields)
    for parts, fields in ([data_url(large)], {}), (["a"], {"metadata": {"url": data_url(large)}}):
        with pytest.raises(openai.APIStatusError, match="apart from its images"):
            reply(seer, *parts, **fields)


@pytest.mark.parametrize("event", ["paste", "drop"])
def test_the_console_sends_a_picture_that_is_pasted_or_dropped(seer, event):
    script = """
        const files = new DataTransfer();
        files.items.add(new File([new Uint8Array(arguments[1])], "a.png", { type: "image/png" }));
        const Kind = arguments[0] === "paste" ? ClipboardEvent : DragEvent;
        const details = { bubbles: true, clipboardData: files, dataTransfer: files };
        document.querySelector("[name=prompt]").dispatchEvent(new Kind(arguments[0], details));
    """
    with browsing(seer.url) as page:
        page.wait_for("#health.ready")
        page.run(script, event, list(PICTURE))
        page.wait_for("#pictures img")
        page.fill(max_tokens=4, temperature=0, prompt="Tea?\n")
        page.wait_for(".reply[aria-busy=false] .token")
        expected = reply(seer, PICTURE, "Tea?", max_tokens=4, temperature=0, ignore_eos=False)
        assert page.text(".reply") == expected
        assert page.find(".question img").get_property("naturalWidth") == 90
        assert page.texts("#pictures img") == page.complaints() == []


def test_a_reply_about_a_picture_survives_its_group(seer):
    asked = {"max_tokens": 1900, "n": 4} | SETTINGS
    expected = seer.chat([question(PICTURE, "Tea?")], **asked).choices[0].message.content
    pieces, victims = [], []
    wait_until(seer.is_idle)
    for chunk in seer.chat([question(PICTURE, "Tea?")], stream=True, **asked):
        pieces += [each.delta.content or "" for each in chunk.choices if each.index == 0]
        if any(pieces) and not victims:
            victims = [group["ranks"][0]["pid"] for group in seer.replicas() if group["running"]]
            psutil.Process(victims[0]).kill()
    assert "".join(pieces) == expected
    assert seer.http.get("/cluster").json()["failovers"] > 0
