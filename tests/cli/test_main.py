"""What all the commands share: their help, and one line for a user's mistake."""

import os
import re
import socket
import subprocess
from pathlib import Path

import pytest

from lockstep.cli.main import COMMANDS, main
from support.fake_server import fake_server
from support.servers import LOCKSTEP


def help_of(capsys, *arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(arguments))
    return capsys.readouterr().out


def test_no_arguments_list_the_commands(capsys):
    assert re.findall(r"^    (\S+)", help_of(capsys), re.MULTILINE) == list(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_help_opens_with_a_short_usage_and_explains_every_argument(name, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    usage, summary, *sections = help_of(capsys, name, "--help").split("\n\n")
    assert usage.startswith(f"usage: lockstep {name} ") and len(usage) < 80
    assert summary == COMMANDS[name].__doc__
    entries = re.findall(r"^  (\S.*(?:\n   .*)*)", "\n".join(sections), re.MULTILINE)
    assert entries and all(re.search(r"\s\s\w", entry) for entry in entries)


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("inspect ~a-typo/model", "no such user"),
        ("serve --config ~a-typo/config.yaml", "no such user"),
        ("serve config.YAML", "use --config config.YAML"),
        ("inspect ./{long}", "File name too long"),
        ("launch-config m --package p --cluster dated.yaml", "dated.yaml has a value that needs"),
        ("chat {closed}", "no server is there"),
        ("chat http://127.0.0.1:port", "not a URL"),
        ("chat ftp://{closed}", "not a URL"),
        ("batch absent.jsonl out.jsonl {closed}", "absent.jsonl: No such file"),
        ("batch dated.yaml out.jsonl {closed}", "holds no request"),
        ("batch dated.yaml {closed}", "name a file for the output"),
        ("status {closed}", "did not answer"),
        ("perplexity m --text absent.txt", "absent.txt"),
    ],
)
def test_a_mistake_is_one_line(command, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dated.yaml").write_text("created: 2024-13-01")
    with socket.socket() as deaf, pytest.raises(SystemExit, match=f"^lockstep: .*{cause}.*$"):
        deaf.bind(("127.0.0.1", 0))
        main(command.format(closed=f"127.0.0.1:{deaf.getsockname()[1]}", long="x" * 300).split())


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("serve m --tensor-paralel-size 2", "did you mean --tensor-parallel-size?"),
        ("serve --max_model_length=2 m", "--max-model-length: did you mean --max-model-len?"),
        ("batch in out --concurency 2", "did you mean --concurrency?"),
        ("serve m --quux", "--quux (see --help)"),
        ("serve m n", "unrecognized arguments: n"),
        ("--port 1 serve m", "a COMMAND must come before its flags"),
    ],
)
def test_a_misspelt_flag_is_answered_with_the_nearest(command, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    assert message in capsys.readouterr().err


def test_a_reply_is_utf_8_in_any_locale_and_a_closed_pipe_ends_it_quietly():
    def endless(_):
        return 200, {}, iter(lambda: {"choices": [{"delta": {"content": "鬱"}}]}, None)

    environment = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0"}
    with fake_server(endless) as fake:
        script = f"echo Hi | {LOCKSTEP} chat {fake.url} | head -c 3"
        shell = subprocess.run(["sh", "-c", script], capture_output=True, env=environment)
    assert (shell.stdout.decode(), shell.stderr) == ("鬱", b"")
