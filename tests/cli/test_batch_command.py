import json
import random
import subprocess
import threading
import time
import tracemalloc
from collections import deque
from email.utils import formatdate

import pytest

from lockstep.cli.batch import input, sending
from lockstep.cli.main import main
from support.fake_server import echo, fake_server
from support.servers import LOCKSTEP, wait_until


def request(name, **body):
    body = body or {"prompt": f"é {name}"}
    return {"custom_id": str(name), "method": "POST", "url": "/v1/completions", "body": body}


def lines(*requests):
    return "".join(json.dumps(each, ensure_ascii=False) + "\n" for each in requests).encode()


class Batch:
    def __init__(self, folder):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"

    def run(self, url, *flags):
        """The complaint, if there is one."""
        try:
            main(["batch", str(self.input), str(self.output), url, *flags])
        except SystemExit as exit:
            return str(exit)

    @property
    def records(self):
        return [json.loads(line) for line in self.output.read_bytes().splitlines()]

    @property
    def names(self):
        return sorted(int(record["custom_id"]) for record in self.records)


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


@pytest.fixture
def fake():
    with fake_server() as running:
        yield running


def test_the_answers_are_those_of_the_api(server, batch):
    settings = {"max_tokens": 4, "seed": 1}
    chat = request("chat", messages=[{"role": "user", "content": "Hi"}], **settings)
    chat["url"] = "/v1/chat/completions"
    refused = request("refused", prompt="Hi", top_p=2)
    batch.input.write_bytes(lines(request("text", prompt="Hi", **settings), refused, chat))
    assert "1 of 3 lines failed" in batch.run(server.url)

    records = {record["custom_id"]: record for record in batch.records}
    text, reply = (records[name]["response"]["body"]["choices"][0] for name in ("text", "chat"))
    assert text["text"] == server.text("Hi", **settings)
    assert reply["message"]["content"] == server.chat("Hi", **settings).choices[0].message.content
    assert records["text"].keys() == {"id", "custom_id", "response", "error"}
    assert (records["text"]["response"]["status_code"], records["text"]["error"]) == (200, None)
    assert records["refused"]["response"]["body"]["error"]["param"] == "top_p"
    assert records["refused"]["error"]["line"] == 2


def test_bad_lines_are_reported_by_number_and_can_be_mended(batch, fake, capsys, monkeypatch):
    monkeypatch.setattr(input, "MAX_LINE_CHARACTERS", 5000)
    faults = {
        b"{oops\n": "invalid JSON",
        b"[" * 4000 + b"\n": "recursion limit",
        b"[]\n": "should be an object",
        b'{"custom_id": "\xe9"}\n': "not UTF-8",
        lines(request(1, prompt="again")): "the same as on line 1",
        lines(request("a") | {"url": "/cluster"}): "url: input should be",
        lines(request("b") | {"method": "GET"}): "method: input should be 'POST'",
        lines(request("c", stream=True)): "cannot stream",
        lines(request("d", prompt="x" * 12_000)): "over 5,000 characters",
    }
    batch.input.write_bytes(b"".join([lines(request(1)), b"\n", *faults, lines(request(2))]))
    assert "9 of 11 lines failed" in batch.run(fake.url)
    errors = {each["error"]["line"]: each["error"] for each in batch.records if each["error"]}
    shown = capsys.readouterr().err
    for number, cause in enumerate(faults.values(), 3):
        assert cause in errors[number]["message"]
        assert f"line {number}: {errors[number]['message']}" in shown

    batch.input.write_bytes(lines(*map(request, [3, 2, 1])))
    assert batch.run(fake.url) is None
    assert (batch.names, len(fake.bodies)) == ([1, 2, 3], 3)


def test_a_file_saved_on_windows_gives_the_same_output(batch, fake):
    clean, outputs = lines(*map(request, range(3))), []
    for content in (clean, b"\xef\xbb\xbf" + clean.replace(b"\n", b"\r\n \r\n").rstrip()):
        batch.input.write_bytes(content)
        batch.output.unlink(missing_ok=True)
        assert batch.run(fake.url, "--concurrency=1") is None
        outputs.append(batch.output.read_bytes())
    assert outputs[0] == outputs[1]


def test_a_killed_run_resumes_and_excludes_others_while_it_lives(batch):
    released = threading.Event()

    def answer(body):
        if body["seed"] >= 20:
            released.wait(300)
        return echo(body)

    batch.input.write_bytes(lines(*(request(name, seed=name) for name in range(40))))
    with fake_server(answer) as fake:
        command = [LOCKSTEP, "batch", batch.input, batch.output, fake.url, "--concurrency=4"]
        with subprocess.Popen(command) as first:
            wait_until(lambda: len(fake.bodies) == 24)
            complaint = batch.run(fake.url)
            first.kill()
        released.set()
        assert "another batch is writing" in complaint
        assert batch.run(fake.url) is None
    assert batch.names == list(range(40))
    assert sorted(body["seed"] for body in fake.bodies[24:]) == list(range(20, 40))


def test_an_output_cut_at_any_byte_is_completed(batch, fake):
    batch.input.write_bytes(lines(*map(request, range(4))))
    batch.run(fake.url, "--concurrency=1")
    whole = batch.output.read_bytes()
    end = whole.index(b"\n")
    for cut in [0, 3, end, end + 1, len(whole), *random.Random(0).sample(range(len(whole)), 15)]:
        batch.output.write_bytes(whole[:cut])
        fake.bodies.clear()
        assert batch.run(fake.url, "--concurrency=1") is None
        assert batch.output.read_bytes() == whole
        assert len(fake.bodies) == 4 - whole[: cut + 1].count(b"\n")


def test_no_other_file_is_overwritten(batch, fake):
    batch.input.write_bytes(lines(request(1)))
    batch.run(fake.url)
    stale = batch.output.read_bytes()
    batch.input.write_bytes(content := lines(request(1, prompt="changed")))
    for theirs, cause in [
        (stale, "has changed"),
        (content, "not a batch's"),
        (b"x", "not a batch"),
    ]:
        batch.output.write_bytes(theirs)
        assert cause in batch.run(fake.url)
        assert batch.output.read_bytes() == theirs
    for link in (batch.output.symlink_to, batch.output.hardlink_to):
        batch.output.unlink()
        link(batch.input)
        assert "is the input" in batch.run(fake.url)
    assert batch.input.read_bytes() == content
    assert len(list(batch.input.parent.iterdir())) == 2


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(batch, as_date, monkeypatch):
    monkeypatch.setattr(sending, "_PAUSES_S", (0, 0))
    times = []

    def answer(body):
        times.append(time.time())
        pause = formatdate(times[0] + 1.3, usegmt=True) if as_date else "0.3"
        if len(times) > 4:
            return echo(body)
        return 429, {"Retry-After": pause if len(times) == 1 else "0"}, "full"

    batch.input.write_bytes(lines(request(1)))
    with fake_server(answer) as fake:
        assert batch.run(fake.url) is None
    assert times[1] - times[0] > 0.29


def test_passing_faults_are_retried_and_a_lost_server_ends_the_run(batch, monkeypatch):
    monkeypatch.setattr(sending, "_PAUSES_S", (0, 0))
    batch.input.write_bytes(lines(*map(request, range(3))))
    with fake_server(
        lambda body: (503, {}, "down") if len(fake.bodies) < 6 else echo(body)
    ) as fake:
        assert "1 of 3 lines failed" in batch.run(fake.url, "--concurrency=1")
        fake.answer = lambda body: (200, {"Content-Length": "999"}, "cut short")
        assert "did not answer" in batch.run(fake.url)
    assert batch.names == [1, 2]


def test_the_key_comes_from_the_environment(batch, monkeypatch):
    batch.input.write_bytes(lines(request(1, model="theirs")))
    with fake_server(key="first") as fake:
        assert "set $LOCKSTEP_API_KEY" in batch.run(fake.url, "--model=ours")
        monkeypatch.setenv("LOCKSTEP_API_KEY", "first,second")
        assert batch.run(fake.url, "--model=ours") is None
    assert batch.records[0]["response"]["body"] == {"echo": {"model": "ours"}}


def test_memory_does_not_grow_with_the_size_of_the_files(batch, fake):
    fake.bodies = deque(maxlen=0)
    batch.input.write_bytes(lines(*(request(name, prompt="x" * 200_000) for name in range(150))))
    tracemalloc.start()
    try:
        assert batch.run(fake.url, "--concurrency=2") is batch.run(fake.url) is None
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < batch.output.stat().st_size / 3
