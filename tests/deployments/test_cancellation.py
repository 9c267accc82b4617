"""A client that leaves takes its work with it."""

import random
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from support.servers import hanging_request, wait_until

ENDLESS = {"max_tokens": 2000, "ignore_eos": True}


@pytest.mark.parametrize("stream", [True, False])
def test_a_disconnect_stops_generation(server, stream):
    start = server.gauge("generated_tokens")
    with hanging_request(server, prompt="Once", stream=stream, **ENDLESS):
        wait_until(lambda: server.gauge("generated_tokens") > start + 20)
        at_disconnect = server.gauge("generated_tokens")
    wait_until(server.is_idle)
    assert server.gauge("generated_tokens") - at_disconnect < 100


def test_a_stop_string_stops_generation_too(server):
    start = server.gauge("generated_tokens")
    server.complete("Once", stop=" ", seed=1, **ENDLESS)
    wait_until(server.is_idle)
    assert server.gauge("generated_tokens") - start < 100


def test_streams_dropped_at_random_leave_nothing_held(server):
    def read_then_drop(chunks):
        with server.complete(f"Story {chunks}:", stream=True, **ENDLESS) as stream:
            return len(list(islice(stream, chunks)))

    rng, before = random.Random(0), server.text("Once", seed=1)
    for _ in range(5):
        lengths = [rng.randrange(6) for _ in range(32)]
        with ThreadPoolExecutor(32) as pool:
            assert list(pool.map(read_then_drop, lengths)) == lengths
        wait_until(server.is_idle, seconds=20)
    assert server.text("Once", seed=1) == before
