"""The web console in Chromium, on the real model."""

import json
import math
import random
import re
import shlex
import subprocess
from html import unescape
from html.parser import HTMLParser

import pytest
from markdown_it import MarkdownIt
from selenium.webdriver import ActionChains, Keys

from support.browser import browsing
from support.fake_server import fake_server
from support.relay import relaying
from support.servers import wait_until
from support.traffic import metric

pytestmark = pytest.mark.cluster

TEA = "Here is how to make tea:"
MARKUP = '<img src=x onerror=alert(1)> it\'s $(echo) `b` & "c"'


@pytest.fixture(scope="module")
def browser(server):
    with browsing(server.url) as page:
        yield page


@pytest.fixture
def page(browser, server):
    browser.open_afresh(server.url)
    browser.wait_for("#health.ready")
    yield browser
    assert browser.complaints() == []


@pytest.fixture
def relay(server, page):
    """Stands between the page and the server."""
    with relaying(server.url) as relay:
        page.open_afresh(relay.url)
        page.wait_for("#health.ready")
        yield relay
        page.open_afresh("about:blank")
    page.complaints()  # of the calls that failed


def start_counting(page, max_tokens):
    page.choose("completion")
    page.fill(max_tokens=max_tokens, temperature=0, prompt="1, 2, 3, 4, 5,\n")
    page.wait_for(".token")


def test_the_page_may_reach_only_its_own_server(server, page):
    policy = server.http.get("/").headers["content-security-policy"]
    assert policy.startswith("default-src 'none'") and "unsafe" not in policy
    fetched = page.run("return performance.getEntriesByType('resource').map(each => each.name)")
    assert fetched and all(url.startswith(f"{server.url}/") for url in fetched)


def test_another_site_s_page_cannot_post_to_the_server(server, browser):
    before = metric(server, "lockstep:client_errors_total", status="403")
    with fake_server() as site:
        browser.driver.get(site.url)
        browser.run(
            "return fetch(arguments[0], {method: 'POST', mode: 'no-cors', body: arguments[1]})"
            ".then(response => response.type)",
            f"{server.url}/v1/completions",
            json.dumps({"prompt": TEA, "max_tokens": 1}),
        )
    browser.complaints()  # of the refusal, which the next test must not find
    assert metric(server, "lockstep:client_errors_total", status="403") == before + 1


def test_a_chat_remembers_and_replays_with_the_seed_that_it_shows(server, page):
    first = page.send("Name a boat.", max_tokens=8, system="Be brief.")
    second = page.send("Another?")
    seed = int(page.texts(".turn:last-child .facts b")[0])
    turns = zip(
        ("system", "user", "assistant", "user"),
        ("Be brief.", "Name a boat.", first, "Another?"),
        strict=True,
    )
    messages = [{"role": role, "content": content} for role, content in turns]
    expected = server.chat(messages, seed=seed, temperature=0.7, max_tokens=8)
    assert second == expected.choices[0].message.content
    assert "first token" in page.text(".facts")

    page.find(".turn .replay").send_keys(Keys.ENTER)
    wait_until(lambda: "Replaying" not in page.texts(".verdict")[0])
    assert (page.texts(".verdict"), page.texts(".reply")) == (["✓ Identical", ""], [first, second])
    page.find(".turn:last-child .verify").send_keys(Keys.ENTER)
    page.wait_for(".turn:last-child .verdict:not(:empty)")
    assert page.texts(".verdict")[1] == "✓ Verified"


def test_the_arrow_keys_show_each_token_s_alternatives(server, page):
    page.find("[value=chat]").send_keys(Keys.ARROW_RIGHT)
    expected = server.complete(TEA, max_tokens=6, temperature=0, logprobs=5).choices[0]
    assert page.send(TEA, max_tokens=6, temperature=0) == TEA + expected.text
    assert page.texts(".token") == expected.logprobs.tokens
    tints = page.run(
        "return [...document.querySelectorAll('.token')]"
        ".map(each => parseFloat(each.style.getPropertyValue('--surprise')))"
    )
    shares = [math.exp(logprob) for logprob in expected.logprobs.token_logprobs]
    assert tints == pytest.approx([100 * (1 - share) ** 2 for share in shares], rel=1e-4)

    page.find(".reply").send_keys(Keys.END, Keys.ARROW_LEFT)
    assert len(page.texts("#alternatives li")) == 5
    shown = float(page.text("#alternatives .chosen span").rstrip("%"))
    assert shown == pytest.approx(100 * shares[-2], abs=0.5)
    page.press(Keys.ESCAPE)
    assert not page.find("#alternatives").is_displayed()


def test_split_characters_stop_strings_and_markup_are_shown_as_the_text_is(server, page):
    page.choose("completion")
    tea = server.text(TEA, max_tokens=8, temperature=0)
    for prompt, stop in ((TEA, tea[-9:-2]), ("鬱蒼 " * 8, ""), (f"{MARKUP} " * 3 + "<img", "")):
        expected = server.text(prompt, max_tokens=8, temperature=0, stop=stop)
        assert page.send(prompt, max_tokens=8, temperature=0, stop_word=stop) == prompt + expected
        assert "".join(page.texts(".turn:last-child .token")) == expected.rstrip("\ufffd")
    assert not page.texts("main img")


def test_each_protocol_s_curl_command_gets_the_same_reply(page):
    reply = page.send(MARKUP, max_tokens=6)
    assert page.text(".question") == MARKUP
    page.find(".turn .copy").click()
    page.wait_for("#curl-dialog[open]")

    def run(route):
        wait_until(lambda: route in page.text("#command"))
        assert ("has the prompt before" in page.text("#caveats")) == (route == "/yuan")
        assert "will differ" not in page.text("#caveats")
        shell = subprocess.run(["sh", "-c", page.text("#command")], capture_output=True, check=True)
        page.press(Keys.ARROW_RIGHT)
        return json.loads(shell.stdout)

    assert run("/v1/chat")["choices"][0]["message"]["content"] == reply
    assert run("/v2/models")["text_output"] == reply
    assert run("/yuan")["resData"]["output"][0]["ans"].endswith("assistant\n" + reply)


def test_escape_stops_a_reply_and_a_refusal_is_shown(server, page):
    start_counting(page, 8000)
    page.press(Keys.ESCAPE)
    wait_until(server.is_idle, seconds=30)
    assert page.text(".facts").endswith("stopped")

    page.send(TEA, max_tokens=9000)
    assert "8192 tokens" in page.text("[role=alert]:not([hidden])")
    (complaint,) = page.complaints()
    assert "400" in complaint


def test_the_cluster_view_is_live(server, page):
    page.find("[href='#cluster']").send_keys(Keys.ENTER)
    (group,) = server.replicas()
    assert page.find("#cluster-view").is_displayed()
    assert page.texts("#groups td")[:3] == [group["id"], server.model, "ready"]
    assert page.texts("#nodes h3") == [group["ranks"][0]["node"]]
    server.complete(TEA, max_tokens=8)
    wait_until(lambda: "no data" not in page.texts("figcaption b"))
    assert len(page.texts("figure:has(.curve)")) == 3


def test_names_and_failovers_stay_text(server, page):
    cluster = server.http.get("/cluster").json()
    cluster["models"][0] |= {"name": MARKUP, "problem": MARKUP, "state": "unavailable"}
    cluster["models"][0] |= {"min_replicas": 0, "adapters": [MARKUP], "prefill_replicas": 1}
    cluster["replicas"].append(
        {"id": "new", "model": MARKUP, "role": "prefill", "state": "starting", "ranks": []}
        | {"running": 0, "waiting": 0}
    )
    cluster["recent_failovers"] = [{"time": 1e9, "model": MARKUP, "group": MARKUP, "requests": 3}]
    text, images = page.run(
        """return import("./console/cluster.js").then(({showCluster}) => {
          showCluster(arguments[0], []);
          const view = document.getElementById("cluster-view");
          return [view.textContent, view.querySelectorAll("img").length];
        })""",
        cluster,
    )
    assert (text.count(MARKUP), images) == (6, 0)
    assert "0 (scales from 0 to 1), and 0 for prefill" in text
    assert "NaN" not in text and "undefined" not in text and "[object" not in text


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    page.send("w" * 120, max_tokens=4)
    backgrounds = set()
    for view, scheme in (("cluster", "dark"), ("playground", "light")):
        page.emulate(340, 700, scheme)
        page.find(f"[href='#{view}']").click()
        page.wait_for(f"#{view}-view:not([hidden])")
        assert page.run("return document.documentElement.scrollWidth") <= 340
        backgrounds.add(page.find("body").value_of_css_property("background-color"))
    assert len(backgrounds) == 2


def test_a_tool_call_is_shown_with_its_arguments_and_bad_json_is_not_sent(page):
    page.fill(tools="[{", prompt="Tea?\n")
    assert page.texts(".turn") == []
    schema = {"type": "object", "properties": {"kind": {"const": MARKUP}}, "required": ["kind"]}
    tool = {"type": "function", "function": {"name": "brew", "parameters": schema}}
    page.find("[name=tool_choice]").send_keys("required")
    page.send("Tea?", tools=json.dumps([tool]), seed=1)
    name, _, arguments = page.texts(".call")[0].partition(" ")
    assert (name, json.loads(arguments)) == ("brew", {"kind": MARKUP})


def test_a_replay_that_is_stopped_or_fails_leaves_the_reply_and_the_history(page, relay):
    original = page.send("Count to 100.", max_tokens=60, temperature=0)
    relay.is_flowing.clear()
    for end, verdict in (lambda: page.press(Keys.ESCAPE), "stopped"), (relay.cut, "not answer"):
        page.find(".replay").click()
        assert page.text(".verdict") == "Replaying"
        end()
        wait_until(lambda verdict=verdict: verdict in page.text(".verdict"))
        assert page.texts(".reply") == [original]
    relay.is_down = False
    page.send("Again.", max_tokens=1)
    page.find(".turn:last-child .copy").click()
    page.wait_for("#copy:enabled")
    assert json.loads(shlex.split(page.text("#command"))[-1])["messages"][1]["content"] == original


def test_a_server_that_freezes_and_is_then_lost_is_said_to_be(server, page, relay):
    start_counting(page, 8000)
    relay.is_flowing.clear()
    page.wait_for("#cluster-view.stale")
    assert page.texts("#health.unavailable") == ["The server does not answer"]

    relay.cut()
    page.wait_for(".turn .error:not([hidden])")
    assert page.text(".turn .error") == (
        "The server was lost, so this reply is incomplete. Replay tries again."
    )
    page.find(".turn .copy").click()
    page.choose("triton")
    wait_until(lambda: page.text("#caveats") == "The server does not answer.")
    assert not page.find("#copy").is_enabled()
    relay.is_down = False
    page.wait_for("#health.ready")
    wait_until(server.is_idle, seconds=30)


def test_a_refused_message_stays_in_the_box_and_replay_takes_the_new_settings(server, page):
    assert page.send("Name a boat.", max_tokens=9000) == ""
    assert page.find("[name=prompt]").get_property("value") == "Name a boat."
    assert len(page.complaints()) == 1
    page.fill(max_tokens=4, temperature=0)
    page.find(".replay").click()
    page.wait_for(".reply[aria-busy=false] .token")
    expected = server.chat("Name a boat.", max_tokens=4, temperature=0).choices[0].message.content
    assert (page.texts(".reply"), page.texts(".facts .model")) == ([expected], [server.model])
    assert page.find("[name=prompt]").get_property("value") == page.text(".turn .error") == ""


def test_a_double_click_sends_and_does_not_stop(page):
    page.choose("completion")
    page.fill(max_tokens=30, temperature=0, prompt="1, 2, 3, 4, 5,")
    ActionChains(page.driver).double_click(page.find("#send")).perform()
    page.wait_for(".reply[aria-busy=false]")
    assert [facts.endswith("30 tokensat the limit") for facts in page.texts(".facts")] == [True]


def test_the_replay_of_a_stopped_reply_says_how_much_was_compared(page):
    start_counting(page, 300)
    page.press(Keys.ESCAPE)
    page.wait_for(".reply[aria-busy=false]")
    count = len(page.texts(".token"))
    page.find(".replay").click()
    wait_until(lambda: "Replaying" not in page.text(".verdict"))
    assert page.text(".verdict") == f"✓ Identical in the first {count} of 300 tokens"


def test_a_reload_keeps_the_conversation_and_the_settings(page):
    def seen():
        values = page.run("return [...new FormData(document.forms[0])]")
        return values, page.texts(".turn"), page.texts(".token")

    page.send("Name a boat.", max_tokens=6, system="Be brief.", top_k=7)
    page.choose("tokens")
    page.fill(prompt="Unsent")
    before = seen()
    page.driver.refresh()
    page.wait_for("#health.ready")
    assert seen() == before
    page.find(".replay").click()
    wait_until(lambda: page.text(".verdict") == "✓ Identical")
    page.find("#clear").click()
    page.driver.refresh()
    assert page.texts(".turn") == []


def test_a_reply_that_a_reload_cuts_is_kept_as_stopped(server, page):
    start_counting(page, 8000)
    page.driver.refresh()
    page.wait_for(".token")
    assert page.text(".facts").endswith("stopped") and not page.text(".turn .error")
    wait_until(server.is_idle, seconds=30)


def test_a_phone_has_a_hint_large_buttons_and_a_card_at_the_first_tap(page):
    page.become_a_phone()
    for _ in range(2):
        page.send("Hi", max_tokens=3)
    page.choose("tokens")
    assert page.find(".legend").text.split("\n") == ["certain", "unlikely", "Tap a token"]
    heights = page.run(
        "return [...document.querySelectorAll('button, nav a, .segments label')]"
        ".map(each => each.offsetHeight).filter(Boolean)"
    )
    assert min(heights) >= 44
    for turn in ".turn:first-child", ".turn:last-child":
        page.run(
            "arguments[0].scrollIntoView({block: 'center'})", token := page.find(f"{turn} .token")
        )
        page.tap(token)
        wait_until(
            lambda turn=turn: page.run(f"return document.activeElement.closest('{turn}')"), 10
        )
        assert page.find("#alternatives").is_displayed() and page.texts(f"{turn} .token.chosen")


def test_the_transcript_keeps_its_place_and_the_card_follows_its_token(page):
    def top_of(selector):
        return page.run(f"return document.querySelector('{selector}').getBoundingClientRect().top")

    def scroll(place):
        page.run(f"document.getElementById('transcript').scrollTop {place}")
        page.run("return new Promise(done => requestAnimationFrame(() => setTimeout(done)))")

    page.emulate(1200, 500, "light")
    page.choose("tokens")
    for _ in range(5):
        page.send("Hi", max_tokens=2)
    scroll("= 150")
    place = top_of(".turn")
    for view in "cluster", "playground":
        page.find(f"[href='#{view}']").click()
        page.wait_for(f"#{view}-view:not([hidden])")
    assert top_of(".turn") == place

    scroll("= 0")
    page.find(".reply").send_keys(Keys.HOME)
    before = top_of("#alternatives")
    scroll("+= 20")
    assert top_of("#alternatives") == pytest.approx(before - 20, abs=1)
    scroll("= 9999")
    assert not page.find("#alternatives").is_displayed()


def test_only_certainty_is_shown_as_100_percent(page):
    script = "return import('./console/dom.js').then(({percent}) => arguments[0].map(percent))"
    shown = page.run(script, [0, 1e-5, 0.034, 0.5, 0.997, 0.99999, 1])
    assert shown == ["0%", "<0.1%", "3.4%", "50%", "99.7%", ">99.9%", "100%"]


def rendered(page, *texts):
    script = """return import("./console/markdown.js").then(({markdown}) =>
        arguments[0].map((text) => markdown(text).map((each) => each.outerHTML).join("")))"""
    return page.run(script, texts)


def test_a_reply_is_markdown_and_its_tokens_are_a_click_away(page):
    page.send("Write hello world in Python, in a code block.", temperature=0, max_tokens=30)
    assert "print(" in page.find(".markdown pre code").text
    assert not page.find(".reply").is_displayed()
    page.choose("tokens")
    assert "```" in page.find(".reply").text
    assert not page.find(".markdown").is_displayed()


def test_markdown_is_read_as_markdown_it_reads_it(page):
    def outline(markup):
        tags = re.sub(r"<(\w+)[^>]*>", r"<\1>", markup.replace("s>", "del>"))
        return re.sub(r"</?(p|thead|tbody)>|\s", "", unescape(tags))

    texts = [
        "**Bold**, *italic*, ***both***, _under_, ~~gone~~, `a*b*c`, ``a`b`` and \\*plain\\*.",
        "snake_case_name, 2 * 3 * 4 and [a **link**](https://example.com/a_b_c)",
        "1. One\n2. Two\n   - Inner\n   - Items\n\n   ```sh\n   ls *\n   ```\n3. Three\n\nAfter",
        "Code:\n\n    def __init__(self):\n\n        a*b*c\n\n- A\n\t- B [c](https://a.example/d_(e))",
        "> Quoted\n> > twice\n\n---\n````md\n```\ninner\n```\n````",
        "Before\n\n| A | B |\n|---|--:|\n| `x` | a \\| b |\n\n```py\nunfinished <b>",
    ]
    (nested,) = rendered(page, "- A\n\n    ```\n    if a:\n      b\n    ```")
    assert "<code>if a:\n  b</code>" in nested
    oracle = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
    assert list(map(outline, rendered(page, *texts))) == [
        outline(oracle.render(it)) for it in texts
    ]


def test_no_text_becomes_markup_a_script_or_a_request(page):
    rng = random.Random(0)
    pieces = [MARKUP, "<script>", "[a](javascript:alert(1))", "![b](https://example.com/x.png)"]
    pieces += ['[c](https://a"onclick="x)', "```", '```"><i>', *"\n\n\n *_`|->#", "- ", "|-|"]
    texts = ["".join(rng.choices(pieces, k=30)) for _ in range(300)]
    texts += [mark * 50_000 for mark in ("> ", "- ", "*a ", "[", "`a``", "_", "|")]
    tags, attributes = set(), set()

    class Reader(HTMLParser):
        def handle_starttag(self, tag, pairs):
            tags.add(tag), attributes.update(name for name, _ in pairs)
            assert tag != "a" or dict(pairs)["href"].startswith("https://")

    Reader().feed("".join(rendered(page, *texts)))
    blocks = {"p", "pre", "blockquote", "ul", "li", "hr", "table", "tr", "th", "td", "h3", "h4"}
    assert {"a", "pre"} <= tags <= blocks | {"a", "code", "em", "strong"}
    assert attributes == {"href", "title", "target", "rel", "data-language"}
