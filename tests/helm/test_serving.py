"""The rendered pods and `serveConfigV2` on a real Ray, with this file in KubeRay's place."""

import json
import os
import secrets
import shlex
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from support.charts import Rendering
from support.hosts import FRUGAL_RAY, Host, network
from support.servers import LOCKSTEP, Server, wait_until
from support.traffic import listen

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]

KEY = "a-key-for-the-tests"
TOKEN = secrets.token_hex(32)
PROBER = httpx.Client(timeout=30)
PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


@dataclass
class Pod:
    host: Host
    container: dict
    variables: dict

    def passes(self, *probes):
        return all(self._passes(self.container[name]) for name in probes if name in self.container)

    def _passes(self, probe):
        if "exec" in probe:
            return self.host.start(shlex.join(probe["exec"]["command"]), self.variables).wait() == 0
        return answers("http://{}:{port}{path}".format(self.host.address, **probe["httpGet"]))


def answers(url, **options):
    with suppress(httpx.TransportError):
        return PROBER.get(url, **options).is_success
    return False


def start_pod(rendering, role, host, joining):
    variables = rendering.variables(role) | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": TOKEN}
    variables |= {name: KEY for name, value in variables.items() if isinstance(value, dict)}
    parameters = rendering.groups[role]["rayStartParams"].items()
    flags = " ".join(f"--{name}={value}" for name, value in parameters)
    (host.home / "ray_bootstrap_config.yaml").write_text("{}")  # as the image has
    flags += f" --node-ip-address={host.address}"  # there is no default route to find it by
    variables["LOCKSTEP_LOG_FILE"] = str(host.folder / "lines")  # process 1 is not Ray here
    variables["PATH"] = f"{Path(LOCKSTEP).parent}:{os.environ['PATH']}"
    # A raylet gives up on agents that are slow to start. Kubernetes would try again too.
    host.start(f"until ray start --block {joining} {flags}; do ray stop -f; done", variables)
    return Pod(host, rendering.containers[role], variables)


@pytest.fixture(scope="module")
def rendering(tiny_model):
    return Rendering(
        model=str(tiny_model),
        settings={"tensor_parallel_size": 2, "watchdog_timeout": 300, "worker_pool": "pair"},
        workerPools={"pair": {"groupsAcrossPods": True}},
        logFormat="json",
        gateways={"pods": 1},
        env=FRUGAL_RAY,
    )


@pytest.fixture(scope="module")
def pods(rendering, tmp_path_factory):
    """The last worker is slow to come, so that the probes are seen before the model has loaded."""
    with network(tmp_path_factory.mktemp("pods")) as add_host:
        head = start_pod(rendering, "head", add_host("head", "1g"), "--head")
        wait_until(lambda: head.passes("readinessProbe"), 400)

        def join(role, name):
            address = f"--address={head.host.address}:6379"
            return start_pod(rendering, role, add_host(name, "1g"), address)

        gateway, first = join("gateways", "gateway"), join("pair", "first")
        url = f"http://{head.host.address}:8265/api/serve/applications/"
        headers = {"authorization": f"Bearer {TOKEN}"}
        wait_until(lambda: answers(url, headers=headers), 400)
        httpx.put(url, json=rendering.serve_config, headers=headers, timeout=400).raise_for_status()

        wait_until(lambda: answers(f"http://{gateway.host.address}:8000/v2/health/live"), 400)
        wait_until(lambda: all(pod.passes("livenessProbe") for pod in (head, gateway, first)))
        assert not gateway.passes("startupProbe")
        assert not first.passes("readinessProbe")

        assert rendering.groups["pair"]["replicas"] == 2
        second = join("pair", "second")
        wait_until(lambda: gateway.passes("startupProbe"), 400)
        yield {"head": head, "gateway": gateway, "first": first, "second": second}


@pytest.fixture
def server(pods):
    host = pods["gateway"].host
    return Server(None, f"http://{host.address}:8000", host.folder / "log", KEY)


def applications(pods):
    url = f"http://{pods['head'].host.address}:8265/api/serve/applications/"
    return PROBER.get(url, headers={"authorization": f"Bearer {TOKEN}"}).json()["applications"]


def test_it_answers_from_a_group_across_pods(pods, server):
    assert server.complete("The old", max_tokens=5, ignore_eos=True).usage.completion_tokens == 5
    nodes = {rank["node"] for rank in server.replicas()[0]["ranks"]}
    assert nodes == {pods[name].host.address for name in ("first", "second")}
    assert [name for name in pods if pods[name].host.processes(":gateway")] == ["gateway"]
    assert not any(pod.host.processes("ProxyActor") for pod in pods.values())
    assert httpx.get(f"{server.url}/v1/models").status_code == 401
    for name, start in ("gateway", "Request finished"), ("first", "Rank"), ("second", "Rank"):
        lines = (pods[name].host.folder / "lines").read_text().splitlines()
        assert any(json.loads(line)["message"].startswith(start) for line in lines)


def test_every_probe_passes_even_on_a_pod_with_only_a_rank(pods):
    wait_until(lambda: all(pod.passes(*PROBES) for pod in pods.values()))


def test_serve_reports_what_kuberay_waits_for(pods):
    wait_until(lambda: {each["status"] for each in applications(pods).values()} == {"RUNNING"})


def test_a_gateway_that_is_told_to_stop_finishes_its_streams_and_sheds_its_clients(
    rendering, pods, server
):
    gateway, body = pods["gateway"], {"prompt": "The old", "ignore_eos": True, "seed": 1}

    def connection():
        reply = server.http.post("/v1/completions", json=body | {"max_tokens": 1})
        return reply.raise_for_status().headers.get("connection")

    def run_the_hook():
        gateway.host.start(rendering.stop_hook("gateways"), gateway.variables)
        wait_until(lambda: connection() == "close")

    assert connection() is None
    heard = listen(server.http, body | {"max_tokens": 200}, on_first_event=run_the_hook)
    assert heard == listen(server.http, body | {"max_tokens": 200})


def test_a_worker_that_is_told_to_stop_has_serve_move_its_group_and_then_ends(
    rendering, pods, server
):
    (group,) = server.replicas()
    (worker,) = (pod for pod in pods.values() if pod.host.address == group["ranks"][0]["node"])
    head = pods["head"].host.address
    hook = rendering.stop_hook("pair").replace("390", "300")  # with no wait for a successor

    assert (
        worker.host.start(hook, worker.variables | {"RAY_ADDRESS": f"{head}:6379"}).wait(200) == 0
    )
    assert not server.replicas()
    assert not worker.passes("readinessProbe")
    assert server.http.get("/cluster").json()["failovers"] == 0
    model = applications(pods)[rendering.serve_config["applications"][1]["name"]]
    assert [each["state"] for each in model["deployments"]["groups"]["replicas"]] == ["STARTING"]
