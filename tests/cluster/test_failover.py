"""Two groups of two ranks on worker nodes, and everything that can befall them.

$LOCKSTEP_CHAOS_FAULTS=200 makes the campaign the long one. `-rP` shows the pauses.
"""

import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import cycle, islice, pairwise

import anthropic
import httpx
import psutil
import pytest

from support.clusters import ray_cluster
from support.servers import is_gone, wait_until
from support.traffic import listen, metric, mixed_bodies, streaming

FAULTS = int(os.environ.get("LOCKSTEP_CHAOS_FAULTS", "6"))
pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800 + 60 * FAULTS)]

LONG = {"prompt": "The", "seed": 1, "n": 8, "max_tokens": 1000, "ignore_eos": True}
KEPT = httpx.Limits(keepalive_expiry=None)
RANK = "ray::RankActor"


@pytest.fixture(scope="module")
def pair(tiny):
    return tiny | {"tp": 2, "replicas": 2, "watchdog_timeout": 10}


@pytest.fixture(scope="module")
def cluster(pair):
    with ray_cluster(2, 2) as running:
        running.deploy(pair)
        yield running


def busiest(server):
    wait_until(lambda: server.gauge("running"))
    return max(server.replicas(), key=lambda group: group["running"])


def ranks_of(group):
    return [psutil.Process(rank["pid"]) for rank in group["ranks"]]


def freeze(process):
    """Until all of its threads have stopped, one of them may still accept a connection."""
    process.suspend()
    threads = [psutil.Process(thread.id) for thread in process.threads()]
    wait_until(lambda: all(thread.status() == psutil.STATUS_STOPPED for thread in threads))


def test_no_stream_can_tell_that_ranks_and_nodes_die_and_freeze(cluster, server):
    def kill_node(ranks):
        (worker,) = [
            each for each in cluster.workers if ranks[0] in cluster.processes(RANK, [each])
        ]
        cluster.kill_worker(worker)
        cluster.add_worker(2)

    def freeze_and_thaw(rank):
        rank.suspend()
        time.sleep(3.5)
        rank.resume()

    lethal = {
        "kill a leader": lambda ranks: ranks[0].kill(),
        "kill a follower": lambda ranks: ranks[1].kill(),
        "kill a node": kill_node,
        "freeze a rank for good": lambda ranks: rng.choice(ranks).suspend(),
    }
    passing = {
        "freeze a leader for 3.5 s": lambda ranks: freeze_and_thaw(ranks[0]),
        "freeze a follower for 3.5 s": lambda ranks: freeze_and_thaw(ranks[1]),
    }
    rng, bodies = random.Random(0), mixed_bodies(200 if FAULTS > 6 else 32)
    names = list(islice(cycle([*lethal, *list(passing) * 6]), FAULTS))
    rng.shuffle(names)
    with ThreadPoolExecutor(16) as pool:
        twins = list(pool.map(lambda body: listen(server.http, body), bodies))

    struck = []
    with streaming(server.http, bodies, clients=4) as results:
        for name in names:
            wait_until(lambda: len(server.replicas()) == 2, 300)
            victim = busiest(server)
            ranks = ranks_of(victim)
            struck.append((name, time.monotonic()))
            (lethal | passing)[name](ranks)
            if name in lethal:
                wait_until(lambda ranks=ranks: all(map(is_gone, ranks)), 60)
            is_kept = name in passing
            wait_until(lambda it=victim["id"], kept=is_kept: (it in str(server.replicas())) == kept)
        wait_until(lambda: len(server.replicas()) == 2, 300)

    report, log = server.http.get("/cluster").json(), cluster.logs("worker-*.err")
    print(f"{len(results)} streams, of which {report['failovers']} requests were resumed")
    freezes = sum(name.startswith("freeze") for name in names)
    print(f"{log.count('has stalled')} stalls were acted on, for {freezes} freezes")
    gaps = [gap for _, heard in results for gap in pairwise([heard.sent, *heard.arrivals])]
    for kind in lethal | passing:
        pauses = [
            max((end - start for start, end in gaps if start < at + 0.5 and end > at), default=0)
            for name, at in struck
            if name == kind
        ]
        median = statistics.median(pauses)
        print(f"{kind}, {len(pauses)} times: paused {median:.2f} s, at most {max(pauses):.2f} s")
    print(f"The longest pause of all was {max(end - start for start, end in gaps):.2f} s")

    assert [index for index, heard in results if heard != twins[index]] == []
    assert report["failovers"] >= len(report["recent_failovers"]) >= 2
    assert metric(server, "lockstep:failovers_total") == report["failovers"]
    assert log.count("has not answered for 10 s") == names.count("freeze a rank for good")

    wait_until(server.is_idle, 20)
    assert set(cluster.processes(RANK)) == {
        rank for group in server.replicas() for rank in ranks_of(group)
    }
    inventory = cluster.inventory()
    assert (inventory["placement_groups"], inventory["slots"] - inventory["free_slots"]) == (2, 4)


def test_responses_and_messages_go_on_with_the_same_text_and_no_second_opening(server):
    extra = {"seed": 1, "ignore_eos": True}
    asked = {"model": "tiny", "extra_body": extra}
    claude = anthropic.Anthropic(base_url=server.url, api_key="unused", max_retries=0)

    def response(length):
        stream = server.client.responses.stream(input="Tea?", max_output_tokens=length, **asked)
        with stream as events:
            yield from (each.delta for each in events if each.type == "response.output_text.delta")

    def message(length):
        turns = [{"role": "user", "content": "Tea?"}]
        with claude.messages.stream(messages=turns, max_tokens=length, **asked) as events:
            yield from events.text_stream
            assert len(events.get_final_message().content) == 1

    expected = server.chat("Tea?", max_tokens=1000, **extra).choices[0].message.content
    for deltas_of in response, message:
        list(deltas_of(8))  # a client's first call is so slow that the reply could be over
        wait_until(server.is_idle)
        failovers, deltas = server.http.get("/cluster").json()["failovers"], deltas_of(1000)
        first = next(deltas)
        ranks_of(busiest(server))[0].kill()
        assert first + "".join(deltas) == expected
        wait_until(lambda old=failovers: server.http.get("/cluster").json()["failovers"] > old, 20)


def test_with_no_group_left_a_stream_waits_for_one_whose_first_loading_is_cut_short(
    cluster, server
):
    twin, doomed = listen(server.http, LONG), cluster.processes(RANK)
    health = []

    def kill_everything_twice():
        for rank in doomed:
            rank.kill()
        wait_until(lambda: not server.replicas())
        health.append(server.http.get("/health").status_code)
        wait_until(lambda: set(cluster.processes(RANK)) - set(doomed))
        (set(cluster.processes(RANK)) - set(doomed)).pop().kill()

    assert listen(server.http, LONG, kill_everything_twice) == twin
    assert health == [503]
    wait_until(lambda: len(server.replicas()) == 2, 300)
    wait_until(lambda: len(cluster.processes(RANK)) == 4)


def test_prefix_routing_finds_the_cache_of_a_chat_s_earlier_turns(cluster, server, pair):
    def cached_share(seed):
        def chat(number):
            rng, history, found, possible = random.Random(f"{seed}/{number}"), [], 0, 0
            for _ in range(4):
                possible += len(history) // 16 * 16
                history += [rng.randrange(3, 360) for _ in range(100)]
                usage = server.complete(history, max_tokens=8).usage
                found += usage.prompt_tokens_details.cached_tokens
                time.sleep(0.1)  # a reader's pause, in which the other chats go on
            return found, possible

        with ThreadPoolExecutor(4) as pool:
            found, possible = map(sum, zip(*pool.map(chat, range(24)), strict=True))
        return found / possible

    groups, before = [group["id"] for group in server.replicas()], server.replicas()
    by_prefix = cached_share(0)
    for old, new in zip(before, server.replicas(), strict=True):
        assert new["generated_tokens"] > old["generated_tokens"]
    cluster.deploy(pair | {"routing": "random"})
    at_random = cached_share(1)
    print(f"Of the possible share: {by_prefix:.0%} by prefix, {at_random:.0%} at random")
    assert by_prefix >= 0.9 > at_random
    assert [group["id"] for group in server.replicas()] == groups  # they read no routing setting


def test_a_lost_gateway_ends_only_its_own_streams_and_frees_their_work(cluster, server, pair):
    cluster.deploy(pair, gateways=2)
    gateways = cluster.processes("ServeReplica:lockstep:gateway")
    assert len(gateways) == 2
    body, heard = LONG | {"n": 2}, []

    def connected_while_frozen(gateway):
        """The gateways share a port, so these clients are the other one's."""
        clients = [httpx.Client(base_url=server.url, timeout=300, limits=KEPT) for _ in range(6)]
        for client in clients:
            freeze(gateway)
            client.get("/health")
            gateway.resume()
        return clients

    def outcome(client):
        asked = body if client in spared else LONG | {"n": 32}  # which cannot end before the kill
        with closing(client), suppress(httpx.TransportError):
            return listen(client, asked, lambda: heard.append(None))

    twin = listen(server.http, body)
    spared, doomed = map(connected_while_frozen, gateways)
    with ThreadPoolExecutor(12) as pool:
        outcomes = pool.map(outcome, spared + doomed)
        wait_until(lambda: len(heard) == 12)
        gateways[0].kill()
    assert list(outcomes) == [twin] * 6 + [None] * 6
    wait_until(cluster.server.is_idle, 30)
