"""The example configs, in Debian's HAProxy and nginx, before the gateways of two machines."""

import csv
import socket
import ssl
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import httpx
import pytest

from support.hosts import require
from support.installs import ROOT
from support.servers import free_port, wait_until
from support.traffic import listen, streaming

pytestmark = pytest.mark.cluster

LONG = {"prompt": "The old", "max_tokens": 1000, "ignore_eos": True, "seed": 1}
SHORT = LONG | {"max_tokens": 3}


@pytest.fixture
def folder():
    with tempfile.TemporaryDirectory() as name:  # short enough for a socket's path
        command = "openssl req -x509 -newkey ed25519 -nodes -keyout - -subj /CN=test -addext"
        pem = subprocess.check_output([*command.split(), "subjectAltName=IP:127.0.0.1"])
        Path(name, "lockstep.pem").write_bytes(pem)
        yield Path(name)


@contextmanager
def balancer(example, command, folder, machines):
    """Only addresses and paths are changed."""
    require(command[0])
    port = free_port()
    text = (ROOT / "configs/load-balancer" / example).read_text()
    changes = {f"10.0.0.{index + 1}": host.address for index, host in enumerate(machines.hosts)}
    changes |= {"bind :443": f"bind 127.0.0.1:{port}", "listen 443": f"listen 127.0.0.1:{port}"}
    changes |= dict.fromkeys(["/etc/haproxy", "/run/haproxy", "/etc/nginx/"], f"{folder}/")
    for old, new in changes.items():
        text = text.replace(old, new)
    (folder / example).write_text(text)

    server = machines.server_at(f"https://127.0.0.1:{port}")
    trust = ssl.create_default_context(cafile=folder / "lockstep.pem")
    headers = server.http.headers
    server.http = httpx.Client(base_url=server.url, headers=headers, verify=trust, timeout=120)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_until(lambda: process.poll() is not None or server.answers("/health"))
            assert process.poll() is None
            yield server
        finally:
            process.terminate()


@pytest.fixture
def haproxy(folder, launched):
    command = ["haproxy", "-db", "-f", folder / "haproxy.cfg"]
    with balancer("haproxy.cfg", command, folder, launched) as server:
        wait_until(lambda: all(gateway.answers("/health") for gateway in launched.gateways))
        wait_until(lambda: all(row["status"] == "UP" for row in servers(folder).values()))
        yield server


@pytest.fixture
def nginx(folder, launched):
    (folder / "main.conf").write_text(
        f"daemon off; pid {folder}/pid; events {{}}\n"
        f"http {{ access_log off; include {folder}/nginx.conf; }}"
    )
    command = ["nginx", "-e", "stderr", "-c", folder / "main.conf"]
    with balancer("nginx.conf", command, folder, launched) as server:
        yield server


def tell_haproxy(folder, command):
    with socket.socket(socket.AF_UNIX) as admin:
        admin.connect(str(folder / "admin.sock"))
        admin.sendall(f"{command}\n".encode())
        return admin.makefile().read()


def servers(folder):
    rows = csv.DictReader(tell_haproxy(folder, "show stat gateways 4 -1").splitlines())
    return {row["svname"]: row for row in rows}


def calls(folder, name):
    return int(servers(folder)[name]["lbtot"])


@contextmanager
def frozen(machines):
    node = machines.gateways[0].replicas()[0]["ranks"][1]["node"]
    (host,) = (host for host in machines.hosts if host.address == node)
    (follower,) = host.processes("ray::RankActor")
    follower.suspend()
    try:
        yield
    finally:
        follower.resume()


def test_streams_arrive_whole_and_in_pieces(launched, haproxy, nginx):
    body = LONG | {"max_tokens": 60}
    direct = listen(launched.gateways[0].http, body)
    for server in haproxy, nginx:
        heard = listen(server.http, body)
        assert heard == direct
        assert len(heard.arrivals) > 1


def test_nothing_is_held_back_and_hanging_up_cancels(launched, haproxy, nginx):
    """With a rank frozen, a comment of eleven bytes is all there is to pass on."""
    gateway = launched.gateways[0]

    def give_up(server):
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=LONG, timeout=10)

    def await_comment(server):
        with server.http.stream("POST", "/v1/completions", json=LONG | {"stream": True}) as reply:
            assert next(reply.iter_lines()) == ": waiting"

    wait_until(gateway.is_idle)
    before = gateway.gauge("generated_tokens")
    with frozen(launched), ThreadPoolExecutor(4) as pool:
        clients = [
            (client, each) for client in (give_up, await_comment) for each in (haproxy, nginx)
        ]
        for call in [pool.submit(*each) for each in clients]:
            call.result()
    listen(gateway.http, SHORT)
    wait_until(lambda: gateway.gauge("generated_tokens") > before and gateway.is_idle())
    assert gateway.gauge("generated_tokens") - before < LONG["max_tokens"]


@pytest.mark.parametrize("means", ["HAProxy's socket", "the drain file"])
def test_draining_a_gateway_fails_no_request(launched, haproxy, folder, means):
    with ExitStack() as stack:
        results = stack.enter_context(
            streaming(haproxy.http, [SHORT, LONG | {"max_tokens": 40}], 4)
        )
        wait_until(lambda: calls(folder, "one") and int(servers(folder)["two"]["scur"]))
        if means == "the drain file":
            (file := launched.hosts[1].home / ".lockstep" / "draining").touch()
            stack.callback(file.unlink)
        else:
            tell_haproxy(folder, "set server gateways/two state drain")
        wait_until(lambda: servers(folder)["two"]["status"].split()[0] in ("DOWN", "DRAIN"))
        taken, finished = calls(folder, "two"), len(results)
        wait_until(lambda: servers(folder)["two"]["scur"] == "0" and len(results) > finished + 8)
        assert calls(folder, "two") == taken
    assert all(heard.choices[0][2] == "length" for _, heard in results)


def test_calls_still_reach_gateways_that_all_fail_their_checks(launched, haproxy, folder):
    with ExitStack() as stack:
        for host in launched.hosts:
            (file := host.home / ".lockstep" / "draining").touch()
            stack.callback(file.unlink)
        wait_until(lambda: all(row["status"] == "DOWN" for row in servers(folder).values()))
        assert haproxy.http.post("/v1/completions", json=SHORT).status_code == 200
