"""`lockstep chat`, typed at through a terminal."""

import io
import os
import sys
import threading
import time
from contextlib import contextmanager

import pexpect
import psutil
import pytest

from lockstep.cli.main import main
from support.fake_server import fake_server
from support.servers import LOCKSTEP, is_gone, wait_until

PROMPT = "\n(\x1b\\[\\?2004h)?> "


@contextmanager
def chatting(*arguments):
    environment = os.environ | {"TERM": "xterm"}
    command = ["chat", *map(str, arguments)]
    with pexpect.spawn(LOCKSTEP, command, env=environment, encoding="utf-8", timeout=400) as chat:
        chat.expect(PROMPT)
        yield chat


def say(chat, text):
    chat.sendline(text)
    chat.expect(PROMPT)
    return chat.before


def said(*pieces):
    return ({"choices": [{"delta": {"content": piece}}]} for piece in pieces)


def contents(body):
    return [message["content"] for message in body["messages"]]


def test_ctrl_c_stops_the_reply_and_the_chat_goes_on():
    hung_up = threading.Event()

    def endless():
        yield from said("Once \x1b]0;title\x07upon")
        try:
            while True:
                time.sleep(0.02)
                yield from said("")
        finally:
            hung_up.set()

    def answer(body):
        match contents(body)[-1]:
            case "story":
                return 200, {}, endless()
            case "too long":
                return 400, {}, {"error": {"message": "no room"}}
        return 200, {}, said("Bon", "jour é")

    with fake_server(answer) as fake, chatting(fake.url, "--system", "S", "--seed", 0) as chat:
        chat.sendline("story")
        chat.expect_exact("Once ]0;titleupon")
        chat.sendintr()
        chat.expect(r"\[stopped\]")
        chat.expect(PROMPT)
        assert hung_up.wait(60)

        assert "answered 400: no room" in say(chat, "too long")
        assert "Bonjour é" in say(chat, "\x1b[200~two\rlines\x1b[201~")
        assert contents(fake.bodies[-1]) == [
            "S",
            "story",
            "Once \x1b]0;title\x07upon",
            "two\nlines",
        ]

        chat.send("never mind")
        chat.expect("never mind")
        time.sleep(0.5)  # readline sees a signal only while it waits for a key
        chat.sendintr()
        chat.expect(PROMPT)
        say(chat, "/clear")
        say(chat, "hello")
        assert (contents(fake.bodies[-1]), fake.bodies[-1]["seed"]) == (["S", "hello"], 0)
        chat.sendeof()
        chat.expect(pexpect.EOF)
    assert chat.exitstatus == 0


def test_piped_lines_get_the_replies_that_the_api_gives(fast_server, capsys, monkeypatch):
    typed = "\ufeffName a boat.\r\n\r\nAnother.\r\n/exit\r\nUnread.\r\n"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed.encode())))
    main(["chat", fast_server.url, "--seed=7", "--max-tokens=6"])
    messages = []
    for question in ("Name a boat.", "Another."):
        messages.append({"role": "user", "content": question})
        reply = fast_server.chat(messages, seed=7, max_tokens=6).choices[0].message.content
        messages.append({"role": "assistant", "content": reply})
    assert capsys.readouterr().out == "".join(f"{each['content']}\n" for each in messages[1::2])


def test_a_bad_setting_is_refused_before_a_model_starts():
    with pytest.raises(SystemExit, match="--temperature: input should be greater"):
        main(["chat", "no/model", "--temperature=-1"])


@pytest.mark.cluster
def test_a_model_s_server_survives_ctrl_c_and_ends_with_the_terminal(tiny_model):
    with chatting(tiny_model, "--device=cpu", "--max-tokens=4", "--temperature=0") as chat:
        family = psutil.Process(chat.pid).children(recursive=True)
        chat.sendintr()
        chat.expect(PROMPT)
        assert "[length limit]" in say(chat, "Hello")
    wait_until(lambda: all(map(is_gone, family)))
