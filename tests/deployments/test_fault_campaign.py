"""A few seeds of the simulated campaign, and proof that it can find a router's faults."""

import asyncio

import pytest

from lockstep.deployments.frontend.generation import Generation
from lockstep.deployments.routing.router import Router
from support.simulation.campaign import run_campaign


@pytest.mark.parametrize("seed", range(12))
def test_every_call_ends_rightly_and_everything_comes_back(tiny_model, seed):
    assert run_campaign(tiny_model, seed).calls


def test_a_seed_replays(tiny_model):
    first, second = (run_campaign(tiny_model, 12) for _ in range(2))
    assert first.outcomes == second.outcomes and "finished" in first.outcomes
    assert [call.arrivals for call in first.calls] == [call.arrivals for call in second.calls]


def failing_calls_inside_the_router(monkeypatch, cause):
    """As a callback would: one choice's error cancels the others while the router is at work."""
    read = Generation._read

    def read_with_a_callback(generation, index, state):
        def put(output):
            if cause in str(generation._error):
                raise KeyError(index)  # as a callback finds, of a choice that has been cancelled
            if cause in str(output.error):
                generation._error = output.error
                generation._cancel_all()
                generation._has_unread.set()
            asyncio.Queue.put_nowait(state.outputs, output)

        state.outputs.put_nowait = put
        return read(generation, index, state)

    monkeypatch.setattr(Generation, "_read", read_with_a_callback)


def timeouts_re_enter_the_router(monkeypatch):
    failing_calls_inside_the_router(monkeypatch, "queue_timeout")


def losses_re_enter_the_router(monkeypatch):
    failing_calls_inside_the_router(monkeypatch, "died while running")
    resume = Router._resume

    def most_struck_first(router, link, stranded):
        resume(router, link, sorted(stranded, key=lambda state: -state.strikes))

    monkeypatch.setattr(Router, "_resume", most_struck_first)


def queued_requests_are_struck(monkeypatch):
    resume = Router._resume

    def strike_all(router, link, stranded):
        for state in stranded:
            state.is_scheduled = True
        resume(router, link, stranded)

    monkeypatch.setattr(Router, "_resume", strike_all)


@pytest.mark.parametrize(
    ("fault", "first_seed", "finding"),
    [
        (timeouts_re_enter_the_router, 0, "(?s)'queue timer' failed.*KeyError"),
        (losses_re_enter_the_router, 8, "(?s)'replica link' failed.*KeyError"),
        (queued_requests_are_struck, 0, "was blamed"),
    ],
)
def test_the_campaign_finds_a_fault_that_is_put_in(
    tiny_model, monkeypatch, fault, first_seed, finding
):
    """The first seed is one that finds it. Others follow, since any change reshuffles them."""
    fault(monkeypatch)
    with pytest.raises(AssertionError) as caught:
        for seed in range(first_seed, first_seed + 80):
            print(seed)
            run_campaign(tiny_model, seed)
    caught.match(finding)
