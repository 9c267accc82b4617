"""How a server is given its keys, and when it may have none."""

from hashlib import sha256
from pathlib import Path

import pytest

from lockstep.cli.main import command_line, main
from lockstep.cli.settings.server import read_settings
from lockstep.engine.errors import StartupError


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.delenv("LOCKSTEP_API_KEY", raising=False)
    monkeypatch.chdir(tmp_path)
    Path("folder").mkdir()
    Path("plain.yaml").write_text("model: org/model")
    Path("public.yaml").write_text("model: org/model\nhost: 0.0.0.0")
    Path("blank.yaml").write_text("model: org/model\nhost: 0.0.0.0\napi_key_sha256:")
    Path("open.yaml").write_text("model: org/model\nhost: 0.0.0.0\napi_key_sha256: []")


def settings(flags):
    return read_settings(command_line().parse_args(["serve", *flags.split()]))


@pytest.mark.parametrize(
    "command",
    [
        *(f"serve-config m --host {host}" for host in ("0.0.0.0", "::", "0", "10.1.2.3", "gpu-1")),
        "serve --config public.yaml",
        "serve --config blank.yaml",
        "serve-config --config plain.yaml --host 0.0.0.0",
        "bring-up --config public.yaml --nodes 1 --timeout 1",
    ],
)
def test_an_address_beyond_loopback_needs_a_key(command, capsys):
    with pytest.raises(SystemExit, match=r"LOCKSTEP_API_KEY.*--no-api-key"):
        main(command.split())
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("host", ["127.0.0.1", "127.0.1.1", "::1", "LocalHost"])
def test_loopback_needs_none(host):
    assert "api_key_sha256" not in settings(f"m --host {host}").stored()


@pytest.mark.parametrize("flags", ["--config open.yaml", "--config public.yaml --no-api-key"])
def test_having_none_can_be_asked_for(flags):
    assert settings(flags).stored()["api_key_sha256"] == []


def test_a_key_in_the_environment_will_do_and_is_never_dropped(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_API_KEY", "a")
    assert settings("--config public.yaml").api_key_sha256 == [sha256(b"a").hexdigest()]
    with pytest.raises(StartupError, match="--no-api-key cannot go with keys"):
        settings("m --no-api-key")


@pytest.mark.parametrize(
    ("flags", "model", "keys"),
    [
        ("org/model --api-key a b", "org/model", "a b"),
        ("org/model --api-key a b/c --api-key=d", "org/model", "a b/c d"),
        ("--config plain.yaml --api-key a b", "org/model", "a b"),
        ("--config plain.yaml --api-key a --api-key b/c", "org/model", "a b/c"),
        ("--api-key a org/model", "org/model", "a"),
        ("--api-key a b folder --port 1", "folder", "a b"),
        ("--config plain.yaml --api-key a folder", "folder", "a"),
    ],
)
def test_one_flag_takes_several_keys(flags, model, keys):
    config = settings(flags)
    assert config.models[0].model == model
    assert config.api_key_sha256 == sorted(sha256(key.encode()).hexdigest() for key in keys.split())


@pytest.mark.parametrize(
    "command",
    [
        "serve --api-key a s3cret",
        "serve --config plain.yaml --api-key a s3cret/too",
        "serve m --api-key a -s3cret",
        "serve m --api-key=a s3cret",
        "serve m --api-key a s3cret,",
        "serve m --apikey s3cret",
        "serve --api-keys=s3cret m",
        "--api-key s3cret serve m",
        "chat 127.0.0.1:1 --api-key a s3cret",
        "chat --api-key a s3cret",
    ],
)
def test_no_mistake_shows_a_key(command, capsys):
    with pytest.raises(SystemExit) as ending:
        main(command.split())
    assert ending.value.code
    assert "s3cret" not in f"{ending.value.code} {capsys.readouterr()}"
