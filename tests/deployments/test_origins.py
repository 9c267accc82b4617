"""A server with no key, and the web pages that its user's browser may show."""

import httpx
import pytest
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from lockstep.cli.main import command_line
from lockstep.cli.settings.server import read_settings
from lockstep.deployments.http.access import OPEN_PATHS
from lockstep.deployments.http.origins import refuse_other_sites
from lockstep.engine.errors import StartupError

OPEN = "--host 0.0.0.0 --no-api-key"
LISTED = "--allowed-hosts LLM.example,app.example"
PROXY = {"x-forwarded-for": "10.0.0.9"}


def settings(*flags):
    return read_settings(command_line().parse_args(["serve", "m", *flags]))


def status(flags, host, origin, others):
    headers = {"host": host} | ({"origin": origin} if origin else {}) | others
    try:
        refuse_other_sites(Headers(headers), settings(*flags.split()))
    except HTTPException as error:
        return error.status_code
    return 200


@pytest.mark.parametrize(
    ("flags", "host", "origin", "others"),
    [
        ("", "127.0.0.1:8000", None, {}),
        ("", "LocalHost.:9000", "http://localhost.:9000", {}),
        ("", "[::1]:8000", "http://[::1]:8000", {}),
        ("", "host.docker.internal:8000", None, {}),
        ("", "llm.example", "https://llm.example", PROXY),
        ("", "127.0.0.1:8000", "https://llm.example", {"sec-fetch-site": "same-origin"}),
        ("", "127.0.0.1:8000", "http://llm.example:81", {"x-forwarded-host": "llm.example:81, b"}),
        (OPEN, "lockstep.default.svc.cluster.local:8000", None, {}),
        (OPEN, "lockstep.default:8000", None, {}),
        (OPEN, "llm.example:8000", "http://llm.example:8000", {}),
        (OPEN, "llm.example", "https://llm.example:8443", PROXY),
        (LISTED, "llm.example:8000", "http://llm.example:8000", {}),
        (LISTED, "127.0.0.1:8000", "http://app.example", {}),
        (f"{OPEN} {LISTED}", "10.0.0.1:8000", None, {}),
    ],
    ids=str,
)
def test_a_call_that_was_meant_passes(flags, host, origin, others):
    assert status(flags, host, origin, others) == 200


@pytest.mark.parametrize(
    ("flags", "host", "origin", "others"),
    [
        ("", "127.0.0.1:8000", "https://other.example", {}),
        ("", "127.0.0.1:8000", "null", {}),
        ("", "localhost:8000", "http://localhost:3000", {"sec-fetch-site": "same-site"}),
        ("", "localhost:8000", "http://localhost.other.example:8000", {}),
        ("", "other.example", None, {}),
        ("", "other.example:8000", "http://other.example:8000", {}),
        ("", "127.0.0.1.other.example:8000", None, {}),
        ("", "other.example:8000", None, PROXY | {"x-forwarded-host": "localhost"}),
        ("--port 80", "other.example", None, PROXY),
        ("--no-api-key", "other.example:8000", None, {}),
        (OPEN, "llm.example", "https://other.example", PROXY),
        (f"{OPEN} {LISTED}", "other.example", None, PROXY),
    ],
    ids=str,
)
def test_another_site_is_refused(flags, host, origin, others):
    assert status(flags, host, origin, others) == 403


@pytest.mark.parametrize("host", ["[::1", "localhost:http", "localhost:99999"])
def test_a_malformed_host_is_the_caller_s_fault(host):
    assert status("", host, None, {}) == 400


def test_names_are_listed_alike_in_flags_and_files(tmp_path):
    configs = [settings(*LISTED.split())]
    configs += [settings("--allowed-hosts=llm.example", "--allowed-hosts=app.example")]
    for names in ("[llm.example, app.example]", "llm.example, app.example"):
        (file := tmp_path / "config.yaml").write_text(f"allowed_hosts: {names}")
        configs += [settings("--config", str(file))]
    assert [each.allowed_hosts for each in configs] == 4 * [["llm.example", "app.example"]]
    for wrong in ("", "*", "https://llm.example", "llm.example:8000"):
        with pytest.raises(StartupError, match=r"^--allowed-hosts: give a name"):
            settings("--allowed-hosts", wrong)


@pytest.mark.parametrize(
    "foreign", [{"origin": "https://other.example"}, {"host": "other.example"}]
)
def test_a_running_server_refuses_all_but_its_probes(fast_server, foreign):
    with httpx.Client(base_url=fast_server.url, headers=foreign) as page:
        refusal = page.post("/v1/completions", json={"prompt": "a", "max_tokens": 1})
        assert refusal.status_code == page.get("/cluster").status_code == 403
        assert "other.example" in refusal.json()["error"]["message"]
        assert {page.get(path).status_code for path in OPEN_PATHS} == {200}
    assert fast_server.http.get("/cluster", headers={"origin": fast_server.url}).is_success
