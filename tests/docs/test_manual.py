"""The README and the manual: links lead somewhere, examples run, and the surface is all listed."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import lockstep
from lockstep.cli.main import command_line, main
from lockstep.cli.settings.server import read_settings
from lockstep.deployments.frontend.catalog import Catalog
from lockstep.deployments.serve.gateway import all_routes

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
DEFAULT_ADDRESS = re.compile(r"(127\.0\.0\.1|localhost):8000")
CURL = rf"curl [^\n]*{DEFAULT_ADDRESS.pattern}"
LONG_REPLY = r'tokens\w*": \d{3}'


def examples(language, pattern=""):
    return [
        pytest.param(code, id=f"{page.name}:{number}")
        for page in PAGES
        for number, (kind, code) in enumerate(BLOCK.findall(page.read_text()))
        if kind == language and re.match(pattern, code)
    ]


def prose(page):
    return BLOCK.sub("", page.read_text())


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def aimed_at(server, code):
    return DEFAULT_ADDRESS.sub(server.url.removeprefix("http://"), code)


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\(docs/([\w-]+\.md)", PAGES[0].read_text()))
    assert linked == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("script", examples("sh", r"(?s).*\blockstep [a-z]"))
def test_every_command_is_understood(script):
    for command in re.findall(r"(?<![\w/-])lockstep ([a-z][^&|>#\n]*)", script.replace("\\\n", "")):
        required = command.partition("[")[0]  # a synopsis has its options in brackets
        assert command_line().parse_args(shlex.split(required)).run


@pytest.mark.parametrize("settings", examples("yaml", r"port:"))
def test_every_config_file_is_valid(settings, tmp_path):
    (file := tmp_path / "config.yaml").write_text(settings)
    assert read_settings(command_line().parse_args(["serve", "--config", str(file)])).models


def require_answer(server, command):
    reply = json.loads(output_of("sh", "-ec", aimed_at(server, command)))
    assert reply.get("choices") or reply.get("text_output") or reply.get("flag"), reply


@pytest.mark.parametrize("command", examples("sh", rf"(?=(?s:.*){LONG_REPLY}){CURL}"))
def test_every_call_with_curl_for_a_long_reply_is_answered(fast_server, command):
    require_answer(fast_server, command)


@pytest.mark.parametrize("command", examples("sh", rf"(?!(?s:.*){LONG_REPLY}){CURL}"))
def test_every_other_call_with_curl_is_answered(server, command):
    require_answer(server, command)


@pytest.mark.parametrize("program", examples("python", r"from |import "))
def test_every_program_prints_its_answer(server, program):
    assert output_of(sys.executable, "-P", "-c", aimed_at(server, program)).strip()


def test_the_public_surface_is_listed_in_full(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    commands = re.findall(r"^    ([a-z][\w-]*)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    routes = [route.path_format for route in all_routes(Catalog(directory=None), responses=None)]
    listed = re.findall(r"`([^`]+)`", (ROOT / "docs" / "public-surface.md").read_text())
    families = tuple(name.removesuffix("...") for name in listed if name.endswith("/..."))
    assert "serve" in commands
    assert all(f"`{name}`" in (ROOT / "docs" / "commands.md").read_text() for name in commands)
    for name in *commands, *routes, *lockstep.__all__:
        assert name in listed or name.startswith(families), name
