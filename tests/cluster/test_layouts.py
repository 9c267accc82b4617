"""Stages and prefill replicas on a real Ray, whose nodes have network namespaces of their own."""

import json
import os
import secrets
from pathlib import Path

import pytest

from support.engines import driving, random_prompt, request
from support.hosts import FRUGAL_RAY, network
from support.servers import LOCKSTEP, Server, wait_until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

SETTINGS = {"max_tokens": 150, "ignore_eos": True, "seed": 1, "logprobs": 0, "temperature": 1.0}
KEY = "a-key-for-the-tests"
ENVIRONMENT = FRUGAL_RAY | {
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
    "LOCKSTEP_API_KEY": KEY,
    "PATH": f"{Path(LOCKSTEP).parent}:{os.environ['PATH']}",
}


def start_node(host, flags, slots):
    (host.home / "ray_bootstrap_config.yaml").write_text("{}")  # asks no metadata service
    flags += f" --node-ip-address={host.address} --num-cpus=0 --object-store-memory={100 * 2**20}"
    flags += f" --resources='{json.dumps({'lockstep_rank': slots})}'"
    host.start(f"until ray start --block {flags}; do ray stop -f; done", ENVIRONMENT)
    log = host.folder / "log"
    wait_until(lambda: log.exists() and "Ray runtime started" in log.read_text(), 300)


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    """Each node holds two ranks: a stage of the decoding replica, or both of the prefiller's."""
    with network(tmp_path_factory.mktemp("nodes")) as add_host:
        head, *workers = hosts = [add_host(name, "1g") for name in ("head", "one", "two")]
        start_node(head, "--head --include-dashboard=false", slots=2)
        for worker in workers:
            start_node(worker, f"--address={head.address}:6379", slots=2)
        flags = "--tp 2 --pp 2 --prefill-replicas 1 --prefill-tp 1 --prefill-threshold 48"
        flags += " --device cpu --threads 1 --kv-cache-tokens 512 --kv-offloading-size 0.05"
        flags += " --generation-config none --watchdog-timeout 120 --host 0.0.0.0"
        command = f"lockstep serve {tiny_model} {flags} --address {head.address}:6379"
        assert head.start(command, ENVIRONMENT).wait(600) == 0, (head.folder / "log").read_text()
        server = Server(None, f"http://{head.address}:8000", head.folder / "log", KEY)
        wait_until(lambda: len(server.replicas()) == 2)
        yield server, {host.address: host for host in hosts}


@pytest.fixture(scope="module")
def one_rank(tiny_model):
    with driving(tiny_model) as driver:
        yield lambda prompt: [
            (it.id, it.logprob) for it in driver.run(request(prompt, **SETTINGS))[0].tokens
        ]


def heard(server, prompt, on_first_event=lambda: None):
    body, tokens = SETTINGS | {"prompt": prompt, "stream": True, "return_token_ids": True}, []
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                on_first_event() if not tokens else None
                (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                logprobs = (choice["logprobs"] or {}).get("token_logprobs", [])
                tokens += zip(choice["token_ids"], logprobs, strict=True)
    return tokens


def group(server, role):
    return next(each for each in server.replicas() if each["role"] == role)


def process_of(rank, hosts):
    """Its pid is of the node's own namespace."""

    def is_it(process):
        status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
        return next(it for it in status if it.startswith("NSpid")).split()[-1] == str(rank["pid"])

    return next(filter(is_it, hosts[rank["node"]].processes("RankActor")))


def test_each_stage_has_a_node_and_a_long_prompt_comes_from_the_prefill_replica(cluster, one_rank):
    server, _ = cluster
    places = {(rank["stage"], rank["node"]) for rank in group(server, "decode")["ranks"]}
    assert len(places) == len({node for _, node in places}) == 2
    for length in 20, 100:
        prompt = random_prompt(length, length, 300)
        assert heard(server, prompt) == one_rank(prompt)
    assert server.gauge("transferred_tokens") == 96
    metrics = server.http.get("/metrics").text
    assert "lockstep:kv_transferred_tokens_total" in metrics
    assert 'pipeline_parallel_size="2"' in metrics


def test_a_reply_outlasts_a_stage_and_the_prefill_replica(cluster, one_rank):
    (server, hosts), prompt = cluster, random_prompt(90, 1, 300)
    first_stage = next(it for it in group(server, "decode")["ranks"] if it["stage"] == 0)
    victims = [process_of(it, hosts) for it in (first_stage, group(server, "prefill")["ranks"][0])]
    assert heard(server, prompt, lambda: [each.kill() for each in victims]) == one_rank(prompt)
    assert server.http.get("/cluster").json()["failovers"] == 1

    wait_until(lambda: len(server.replicas()) == 2, 300)
    before, prompt = server.gauge("transferred_tokens"), random_prompt(70, 2, 300)
    assert heard(server, prompt) == one_rank(prompt)
    assert server.gauge("transferred_tokens") == before + 64
