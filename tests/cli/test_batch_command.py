import json
import random
import signal
import subprocess
import threading
import time
import tracemalloc
from collections import deque
from contextlib import nullcontext
from email.utils import formatdate
from pathlib import Path

import psutil
import pytest
from tenacity import wait_none

from lockstep.cli.client.endpoint import Endpoint
from lockstep.cli.commands.batch import input, output, sending
from lockstep.cli.main import main
from lockstep.deployments.http.bodies import MAX_BODY_BYTES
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


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(sending, "_BACK_OFF", wait_none())
    monkeypatch.setattr(sending, "_JITTER", wait_none())


@pytest.fixture
def started(fake, monkeypatch):
    """The MODELs that were started. The fake server stands in for each."""
    models = []

    def start(model, settings):
        models.append(model)
        name = settings.get("served_model_name", model)
        return nullcontext((Endpoint(fake.url, model=name), None))

    monkeypatch.setattr("lockstep.cli.client.targets.private_server", start)
    return models


def test_the_answers_are_those_of_the_api(fast_server, batch):
    settings = {"max_tokens": 4, "seed": 1}
    chat = request("chat", messages=[{"role": "user", "content": "Hi"}], **settings)
    chat["url"] = "/v1/chat/completions"
    refused = request("refused", prompt="Hi", top_p=2)
    batch.input.write_bytes(lines(request("text", prompt="Hi", **settings), refused, chat))
    assert "1 of 3 lines failed" in batch.run(fast_server.url)

    records = {record["custom_id"]: record for record in batch.records}
    text, reply = (records[name]["response"]["body"]["choices"][0] for name in ("text", "chat"))
    assert text["text"] == fast_server.text("Hi", **settings)
    assert (
        reply["message"]["content"] == fast_server.chat("Hi", **settings).choices[0].message.content
    )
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
        lines(request("e") | {"temperature": 0}): "temperature is a setting: move it into body",
        lines(request("c", stream=True)): "cannot stream",
        lines(request("d", prompt="x" * 12_000)): "over 5,000 characters",
    }
    batch.input.write_bytes(b"".join([lines(request(1)), b"\n", *faults, lines(request(2))]))
    assert "10 of 12 lines failed" in batch.run(fake.url)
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
def test_retry_after_is_honoured(batch, as_date, no_pauses):
    times = []

    def answer(body):
        times.append(time.time())
        pause = formatdate(times[0] + 1.3, usegmt=True) if as_date else "0.3"
        if len(times) > 8:
            return echo(body)
        return 429, {"Retry-After": pause if len(times) == 1 else "0"}, "full"

    batch.input.write_bytes(lines(request(1)))
    with fake_server(answer) as fake:
        assert batch.run(fake.url) is None
    assert times[1] - times[0] > 0.29


def test_passing_faults_are_retried_and_a_lost_server_ends_the_run(batch, no_pauses):
    batch.input.write_bytes(lines(*map(request, range(3))))
    with fake_server(
        lambda body: (503, {}, "down") if len(fake.bodies) < 14 else echo(body)
    ) as fake:
        assert "1 of 3 lines failed" in batch.run(fake.url, "--concurrency=1")
        fake.answer = lambda body: (200, {"Content-Length": "999"}, "cut short")
        assert "did not answer" in batch.run(fake.url)
    assert batch.names == [1, 2]


def test_calls_that_are_refused_together_do_not_return_together(batch, monkeypatch):
    pauses = []

    async def note(seconds):
        pauses.append(seconds)

    monkeypatch.setattr("asyncio.sleep", note)
    batch.input.write_bytes(lines(*map(request, range(8))))
    with fake_server(
        lambda body: echo(body) if fake.bodies.count(body) > 1 else (429, {"Retry-After": 3}, "")
    ) as fake:
        assert batch.run(fake.url) is None
    waits = set(filter(None, pauses))
    assert len(waits) == 8 and all(3 <= each <= 3.5 for each in waits)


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


@pytest.mark.parametrize(
    "change",
    [
        {"url": "/completions"},
        {"url": "v1/completions/"},
        {"url": "https://api.example/v1/Completions"},
        {"label": "mine", "metadata": {"row": 7}, "prompt": "a copy", "seed": 1},
    ],
    ids=str,
)
def test_another_spelling_of_a_line_is_the_same_request(batch, fake, change):
    outputs = []
    for line in (request(1, seed=1), request(1, seed=1) | change):
        batch.input.write_bytes(lines(line))
        batch.output.unlink(missing_ok=True)
        assert batch.run(fake.url) is None
        outputs.append(batch.output.read_bytes())
    assert outputs[0] == outputs[1]
    assert fake.paths == ["/v1/completions"] * 2


def test_a_json_array_is_named_as_the_cause(batch, fake):
    requests = list(map(request, range(100)))
    one_to_a_line = "[\r\n" + ",\r\n".join(map(json.dumps, requests)) + "\r\n]\r\n"
    for text in (json.dumps(requests), json.dumps(requests, indent=2), one_to_a_line):
        batch.input.write_text(text, encoding="utf-8-sig")
        assert "is one JSON array" in batch.run(fake.url)
    assert not fake.bodies


def test_a_line_is_no_larger_when_it_is_sent(batch, fake):
    batch.input.write_bytes(content := lines(request(1, prompt="鬱" * 1_500_000)))
    assert batch.run(fake.url) is None
    assert fake.sizes[0] < len(content) < MAX_BODY_BYTES
    assert fake.bodies[0]["prompt"] == "鬱" * 1_500_000


def test_a_wrong_model_is_one_message_with_advice(batch, capsys):
    def answer(body):
        return echo(body) if body["model"] == "fake" else (404, {}, {"error": "no such model"})

    batch.input.write_bytes(lines(*(request(name, model="x") for name in range(20)), request(20)))
    with fake_server(answer) as fake:
        assert "20 of 21 lines failed (19 for a cause shown above" in batch.run(fake.url)
    shown = capsys.readouterr().err
    assert shown.count("no such model") == shown.count("--model replaces the name") == 1
    assert batch.names == list(range(21))


def test_a_model_that_no_line_asks_for_is_not_started(batch, started):
    batch.input.write_bytes(lines(request(1, model="theirs")))
    assert "'theirs', not 'org/a': --served-model-name" in batch.run("org/a")
    assert not started


def test_ctrl_c_says_how_to_resume(batch):
    released = threading.Event()
    batch.input.write_bytes(lines(request(1)))
    with fake_server(lambda body: released.wait(300) and echo(body)) as fake:
        command = [LOCKSTEP, "batch", batch.input, batch.output, fake.url]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as running:
            wait_until(lambda: fake.bodies)
            running.send_signal(signal.SIGINT)
            shown = running.communicate()[1]
        released.set()
    assert running.returncode == 130 and "Traceback" not in shown
    assert shown.splitlines()[-1].startswith("Stopped. The same command resumes")


@pytest.mark.parametrize("added", [[], [request(2)]], ids=["finished", "unfinished"])
def test_a_server_with_another_model_is_refused(batch, fake, added):
    batch.input.write_bytes(lines(request(1)))
    batch.run(fake.url)
    before = batch.output.read_bytes()
    batch.input.write_bytes(lines(request(1), *added))
    fake.model = "other"
    assert "answers of 'fake', not of 'other'" in batch.run(fake.url)
    assert (batch.output.read_bytes(), len(fake.bodies)) == (before, 1)


def test_a_finished_batch_needs_no_server_and_names_its_model(batch, capsys):
    batch.input.write_bytes(lines(request(1)))
    with fake_server(lambda body: (200, {}, {"model": "what a proxy chose"})) as fake:
        assert batch.run(fake.url) is batch.run(fake.url) is None
    capsys.readouterr()
    assert batch.run(fake.url) is None
    assert "1 were there, from fake" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("first", "second", "is_same"),
    [
        ("org/a", "org/b", False),
        ("org/a", "org/a --revision=v2", False),
        ("org/a --served-model-name=x", "org/b --served-model-name=x", False),
        ("URL", "org/a", False),
        ("org/a", "URL", False),
        ("org/a", "org/a --tp=2", True),
        ("folder", "./folder/", True),
        ("URL", "org/a --served-model-name=fake", True),
        ("org/a --served-model-name=fake", "URL", True),
    ],
)
def test_only_the_same_model_resumes(batch, fake, started, monkeypatch, first, second, is_same):
    monkeypatch.chdir(batch.input.parent)
    Path("folder").mkdir()
    batch.input.write_bytes(lines(request(1)))
    assert batch.run(*first.replace("URL", fake.url).split()) is None
    batch.input.write_bytes(lines(request(1), request(2)))
    started.clear()
    complaint = batch.run(*second.replace("URL", fake.url).split())
    if is_same:
        assert (complaint, batch.names) == (None, [1, 2])
    else:
        assert "resume with that model" in complaint
        assert (started, batch.names) == ([], [1])


def test_an_output_of_version_1_resumes_with_its_own_model(batch, fake):
    stored = Path(__file__).with_name("version-1") / "batch.jsonl"
    batch.output.write_bytes(stored.read_bytes())
    batch.input.write_bytes(lines(request(1), request(2), request(3, model="fake"), request(4)))
    fake.model = "other"
    assert "answers of 'fake'" in batch.run(fake.url)
    assert batch.output.read_bytes() == stored.read_bytes()
    fake.model = "fake"
    assert batch.run(fake.url) is None
    assert batch.names == [1, 2, 3, 4]
    assert sorted(body["prompt"] for body in fake.bodies) == ["é 2", "é 4"]


def fail_some(batch, fake, failing):
    fake.answer = lambda body: (400, {}, "no") if body["seed"] in failing else echo(body)
    batch.input.write_bytes(lines(*(request(name, seed=name) for name in range(8))))
    batch.output.unlink(missing_ok=True)
    batch.run(fake.url, "--concurrency=1")
    fake.answer = echo


def test_resuming_writes_no_second_copy(batch, fake):
    fail_some(batch, fake, {3})
    before = batch.output.stat()

    def bytes_written():
        return psutil.Process().io_counters().write_chars

    with output.opened(batch.output, {each["id"] for each in batch.records}) as file:
        start = bytes_written()
        file.keep_only_answers()
        assert bytes_written() - start < before.st_size / 2
        assert sorted(batch.input.parent.iterdir()) == [batch.input, batch.output]
    assert batch.run(fake.url) is None
    assert (batch.names, batch.output.stat().st_ino) == (list(range(8)), before.st_ino)


@pytest.mark.parametrize("seed", range(4))
def test_a_kill_at_any_write_of_a_resumption_loses_no_answer(batch, fake, monkeypatch, seed):
    rng = random.Random(seed)
    fail_some(batch, fake, failing := {seed, *rng.sample(range(8), 2)})
    if seed % 2:
        batch.output.write_bytes(batch.output.read_bytes().replace(b"\n", b"\r\n\r\n"))
    states, write_at = [], output.Output._write_at

    def write_in_halves(self, offset, content):
        for end in (rng.randrange(len(content) + 1), len(content)):
            write_at(self, offset, content[:end])
            states.append(batch.output.read_bytes())

    with monkeypatch.context() as patch:
        patch.setattr(output.Output, "_write_at", write_in_halves)
        batch.run(fake.url)
    assert len(states) > 8
    for state in rng.sample(states, 8):
        batch.output.write_bytes(state)
        fake.bodies.clear()
        assert batch.run(fake.url) is None
        assert batch.names == list(range(8))
        assert {body["seed"] for body in fake.bodies} == failing
