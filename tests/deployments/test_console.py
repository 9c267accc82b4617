"""The web console in Chromium, on the real model."""

import json
import math
import subprocess

import pytest
from selenium.webdriver import Keys

from support.browser import browsing
from support.fake_server import fake_server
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
    browser.emulate(1200, 760, "light")
    browser.driver.get(server.url)
    browser.wait_for("#health.ready")
    yield browser
    assert browser.complaints() == []


def send(page, prompt, **settings):
    replies = len(page.texts(".reply"))
    page.fill(**settings, prompt=prompt + "\n")
    wait_until(lambda: len(page.texts(".reply[aria-busy=false]")) > replies)
    return page.text(".reply")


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
    first = send(page, "Name a boat.", max_tokens=8, system="Be brief.")
    second = send(page, "Another?")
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
    page.wait_for(".verdict:not(:empty)")
    assert (page.texts(".verdict"), page.texts(".reply")) == (["✓ Identical", ""], [first, second])
    page.find(".turn:last-child .verify").send_keys(Keys.ENTER)
    page.wait_for(".turn:last-child .verdict:not(:empty)")
    assert page.texts(".verdict")[1] == "✓ Verified"


def test_the_arrow_keys_show_each_token_s_alternatives(server, page):
    page.find("[value=chat]").send_keys(Keys.ARROW_RIGHT)
    expected = server.complete(TEA, max_tokens=6, temperature=0, logprobs=5).choices[0]
    assert send(page, TEA, max_tokens=6, temperature=0) == TEA + expected.text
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
    page.find("label:has([value=completion])").click()
    tea = server.text(TEA, max_tokens=8, temperature=0)
    for prompt, stop in ((TEA, tea[-9:-2]), ("鬱蒼 " * 8, ""), (f"{MARKUP} " * 3 + "<img", "")):
        expected = server.text(prompt, max_tokens=8, temperature=0, stop=stop)
        assert send(page, prompt, max_tokens=8, temperature=0, stop_word=stop) == prompt + expected
        assert "".join(page.texts(".turn:last-child .token")) == expected.rstrip("\ufffd")
    assert not page.texts("main img")


def test_each_protocol_s_curl_command_gets_the_same_reply(page):
    reply = send(page, MARKUP, max_tokens=6)
    assert page.text(".question") == MARKUP
    page.find(".turn .copy").click()
    page.wait_for("#curl-dialog[open]")

    def run(route):
        wait_until(lambda: route in page.text("#command"))
        shell = subprocess.run(["sh", "-c", page.text("#command")], capture_output=True, check=True)
        page.press(Keys.ARROW_RIGHT)
        return json.loads(shell.stdout)

    assert run("/v1/chat")["choices"][0]["message"]["content"] == reply
    assert run("/v2/models")["text_output"] == reply
    assert run("/yuan")["resData"]["output"][0]["ans"].endswith("assistant\n" + reply)


def test_escape_stops_a_reply_and_a_refusal_is_shown(server, page):
    page.find("label:has([value=completion])").click()
    page.fill(max_tokens=8000, temperature=0, prompt="1, 2, 3, 4, 5,\n")
    page.wait_for(".token")
    page.press(Keys.ESCAPE)
    wait_until(server.is_idle, seconds=30)
    assert page.text(".facts").endswith("stopped")

    send(page, TEA, max_tokens=9000)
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
    cluster["replicas"].append(
        {"id": "new", "model": MARKUP, "state": "starting", "running": 0, "waiting": 0, "ranks": []}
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
    assert (text.count(MARKUP), images) == (5, 0)
    assert "NaN" not in text and "undefined" not in text


def test_it_fits_a_phone_and_follows_the_colour_scheme(page):
    send(page, "w" * 120, max_tokens=4)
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
    send(page, "Tea?", tools=json.dumps([tool]), seed=1)
    name, _, arguments = page.texts(".call")[0].partition(" ")
    assert (name, json.loads(arguments)) == ("brew", {"kind": MARKUP})
