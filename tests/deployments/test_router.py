"""The router's decisions, with groups that do as a test says."""

import asyncio
from array import array
from types import SimpleNamespace

import pytest

from lockstep.cluster.link import GroupLink
from lockstep.cluster.messages import Standing
from lockstep.deployments.autoscaling import demand
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.routing import roster, router
from lockstep.deployments.routing.ticket import Ticket
from lockstep.engine.errors import GenerationError, OverloadedError, UnavailableError
from lockstep.engine.request import Output, Request, SamplingParams, Token
from lockstep.engine.scheduling.blocks import PrefixDigests
from lockstep.engine.scheduling.scheduler import Load
from support.loops import on_a_loop

EDITION = SimpleNamespace(shares_tokens_with=lambda group: True)


class Group(GroupLink):
    def __init__(self, config, fingerprint):
        info = SimpleNamespace(config=config, fingerprint=fingerprint)
        super().__init__("id", info, Standing(Load(0, 0, 1024, 0, 0, 0), 0, False), None, None)

    @property
    def requests(self):
        return [request for request in self._unsent.requests if request.id in self._listeners]

    def has_delivered(self, request_id):
        return True

    def post(self, notices):
        pass

    def answer(self, request, **gain):
        self._listeners[request.id](Output(request.id, **gain))


class Scene:
    def __init__(self, **settings):
        self.router = router.Router(ModelConfig(model="m", **settings))

    def add_group(self, fingerprint="same"):
        group = Group(self.router.config, fingerprint)
        self.router.roster.editions[group] = EDITION
        self.router._welcome(group)
        return group

    def lose(self, group):
        del self.router.roster.editions[group]
        self.router._mourn(group)

    def send(self, prompt=(1,)):
        heard = []
        self.router.submit(
            Ticket(Request(list(prompt), SamplingParams()), EDITION, heard.append, "")
        )
        return heard


@pytest.fixture(autouse=True)
def no_ray(monkeypatch):
    monkeypatch.setattr(roster.Roster, "_discover", lambda self: asyncio.sleep(0))
    monkeypatch.setattr(router, "_TICK_S", 0.001)


@on_a_loop
async def test_a_reply_resumes_from_its_tokens_and_only_where_the_bits_would_be_the_same():
    scene = Scene()
    first, heard = scene.add_group(), scene.send()
    first.answer(*first.requests, tokens=[Token(5), Token(6)])
    different = scene.add_group("another dtype")
    scene.lose(first)
    assert (different.requests, scene.router.held) == ([], 1)
    (resumed,) = scene.add_group().requests
    assert resumed.generated == [5, 6]
    assert len(heard) == scene.router.tally.failovers_everywhere == 1


@on_a_loop
async def test_a_prompt_s_scores_are_not_repeated_after_a_loss():
    scene, scores = Scene(), [Token(number) for number in range(5)]
    first, heard = scene.add_group(), scene.send()
    first.answer(*first.requests, prompt_tokens=scores[:3])
    scene.lose(first)
    second = scene.add_group()
    second.answer(*second.requests, prompt_tokens=scores[:2])
    second.answer(*second.requests, prompt_tokens=scores[2:])
    assert [score for output in heard for score in output.prompt_tokens] == scores


@pytest.mark.parametrize("guilty", range(4))
@on_a_loop
async def test_a_request_that_kills_every_group_is_failed_and_its_neighbours_are_not(guilty):
    scene, deaths = Scene(), 0
    group = scene.add_group()
    heard = [scene.send([number]) for number in range(4)]
    while not all(heard):
        if any(request.prompt == [guilty] for request in group.requests):
            scene.lose(group)
            group, deaths = scene.add_group(), deaths + 1
            continue
        for request in group.requests:
            group.answer(request, tokens=[Token(5)], finish_reason="length")
        await asyncio.sleep(0.001)
    assert deaths == 3
    assert isinstance(heard.pop(guilty)[0].error, GenerationError)
    assert [outputs[0].finish_reason for outputs in heard] == ["length"] * 3


@on_a_loop
async def test_a_request_that_makes_progress_outlives_any_number_of_groups():
    scene = Scene()
    heard = scene.send()
    for _ in range(10):
        group = scene.add_group()
        group.answer(*group.requests, tokens=[Token(5)])
        scene.lose(group)
    assert [output.error for output in heard] == [None] * 10


@on_a_loop
async def test_the_queue_has_a_bound_and_a_deadline():
    scene = Scene(max_num_seqs=1, max_queued_requests=1, queue_timeout=1)
    group, running, waiting = scene.add_group(), scene.send(), scene.send()
    group.answer(group.requests[0], tokens=[Token(5)])
    with pytest.raises(OverloadedError):
        scene.router.admit()
    while not waiting:
        await asyncio.sleep(0.01)
    assert isinstance(waiting[0].error, UnavailableError)
    assert "queue_timeout of 1 s" in str(waiting[0].error)
    assert len(running) == len(group.requests) == 1
    scene.router.admit()


@on_a_loop
async def test_a_model_that_may_sleep_is_unwell_only_when_it_has_lost_work():
    scene = Scene(min_replicas=0, max_replicas=1)
    states = [scene.router.state]
    scene.send()
    states.append(scene.router.state)
    group = scene.add_group()
    states.append(scene.router.state)
    scene.lose(group)
    assert [*states, scene.router.state] == ["asleep", "waking", "ready", "unavailable"]


@on_a_loop
async def test_the_group_with_the_longest_prefix_is_preferred_until_it_is_overloaded():
    scene, prompt = Scene(), range(64)
    short, longest = scene.add_group(), scene.add_group()
    digests = PrefixDigests("", array("i", prompt))
    short.cached, longest.cached = {digests.of(0)}, set(map(digests.of, range(3)))
    for _ in range(6):
        scene.send(prompt)
    assert (len(longest.requests), len(short.requests)) == (5, 1)


@on_a_loop
async def test_a_new_group_takes_a_share_of_a_full_one_s_queue():
    scene = Scene(max_num_seqs=2)
    full = scene.add_group()
    for _ in range(10):
        scene.send()
    assert len(scene.add_group().requests) == len(full.requests) == 5


@pytest.mark.parametrize(
    ("running", "waiting", "held", "groups"),
    [(0, 0, 0, 0), (8, 0, 10, 1), (8, 16, 10, 3), (2, 2, 80, 2), (1, 0, 100, 1)],
)
def test_demand_follows_the_queue_and_the_cache(running, waiting, held, groups):
    load = Load(running, waiting, 100, held, 0, 0)
    assert demand(load, ModelConfig(model="m", max_num_seqs=8)) == pytest.approx(groups)
