"""The router's decisions, on a simulated cluster."""

import asyncio
import functools
import inspect
from dataclasses import replace
from itertools import pairwise

import pytest

from lockstep.cluster.rpc.gossip import RETENTION_S
from lockstep.deployments.config import ModelConfig
from lockstep.deployments.serve.autoscaling import demand
from lockstep.engine.errors import GenerationError, OverloadedError, RequestError, UnavailableError
from lockstep.engine.scheduling.scheduler import Load
from support.loops import until
from support.simulation import routing_cost
from support.simulation.calls import Call
from support.simulation.clusters import Cluster, simulate
from support.simulation.engines import POISON, WORDS

LONG = {"max_tokens": 100, "ignore_eos": True}


class Scene(Cluster):
    async def begin(self, groups):
        self.gateway = await self.add_gateway()
        self.router = self.gateway.router
        for _ in range(groups):
            await self.join()

    async def join(self):
        group = self.add_group()
        await until(lambda: group.id in [link.group_id for link in self.router.replicas.ready])
        return group

    def send(self, prompt=WORDS[:4], **settings):
        return Call.of(f"call-{next(self.numbers)}", prompt, **settings).start(self.gateway)

    async def runner_of(self, call):
        await until(lambda: any(call.id in group.calls for group in self.groups))
        return next(group for group in self.groups if call.id in group.calls)

    async def require_whole(self, *calls):
        for call in calls:
            await call.ended()
            assert call.replies == call.undisturbed("first", self.input_processor.tokenizer), (
                call.error
            )


def simulated(groups=1, **settings):
    """The test takes a `Scene`, and then its parameters."""

    def decorate(test):
        @functools.wraps(test)
        def run(tiny_model, **parameters):
            async def scenario(clock):
                scene = Scene(clock, tiny_model, **settings)
                await scene.begin(groups)
                await test(scene, **parameters)

            simulate(scenario)

        scene, *others = inspect.signature(test).parameters.values()
        run.__signature__ = inspect.Signature([scene.replace(name="tiny_model"), *others])
        return run

    return decorate


@simulated(max_num_seqs=2)
async def test_a_draining_group_s_replies_move_as_others_have_room(scene):
    scene.step_s = lambda: 0.2
    calls = [scene.send(WORDS[n : n + 4], **LONG) for n in range(2)]
    await until(lambda: all(call.arrivals for call in calls))
    old, new = scene.groups[0], await scene.join()
    short = scene.send(max_tokens=20, ignore_eos=True)
    await until(lambda: short.arrivals)
    old.drain(300)
    await asyncio.sleep(1)
    assert (len(old.calls), len(new.calls)) == (1, 2)
    await until(lambda: old.process.is_dead)
    assert not any(call.task.done() for call in calls)
    await scene.require_whole(*calls)
    assert scene.router.metrics.failovers_everywhere == 0


@simulated(groups=0)
async def test_among_many_groups_a_prompt_still_finds_its_prefix(scene):
    for _ in range(40):
        scene.add_group()
    await until(lambda: len(scene.router.replicas.ready) == 40)
    for turns in range(2, 8):
        await scene.send((list(WORDS) * 200)[: 20 * turns], max_tokens=2).ended()
    assert sum(group.engine.load.generated_tokens > 0 for group in scene.groups) == 1


def test_many_groups_share_many_streams_evenly(tiny_model):
    calls, groups, _ = routing_cost.run(tiny_model, replicas=40, streams=300, tokens=8)
    assert all(len(call.replies[0][1]) == 8 for call in calls)
    assert max(group.engine.load.generated_tokens for group in groups) <= 2 * 8 * 300 / 40


@simulated()
async def test_a_reply_resumes_only_where_the_bits_would_be_the_same(scene):
    call = scene.send(**LONG)
    await until(lambda: call.arrivals)
    scene.groups[0].kill()
    scene.weights = "another dtype"
    different = await scene.join()
    await asyncio.sleep(5)
    assert (different.calls, scene.router.held) == (set(), 1)
    scene.weights = "first"
    await scene.join()
    await scene.require_whole(call)
    assert scene.router.metrics.failovers_everywhere == 1


@simulated()
async def test_a_reply_that_runs_to_the_end_of_the_context_ends_where_it_would_have(scene):
    call = scene.send(ignore_eos=True)
    await until(lambda: call.arrivals)
    scene.groups[0].kill()
    for context, held in (160, 1), (256, 0):
        scene.limits = replace(scene.limits, max_model_len=context)
        await scene.join()
        assert scene.router.held == held
    await scene.require_whole(call)


@simulated(groups=2, max_num_batched_tokens=4)
async def test_a_prompt_s_scores_are_not_repeated_after_a_loss(scene):
    call = scene.send(WORDS[:80], prompt_logprobs=1, max_tokens=2)
    group = await scene.runner_of(call)
    await asyncio.sleep(0.2)
    group.kill()
    await scene.require_whole(call)
    assert scene.router.metrics.failovers_everywhere == 1


@pytest.mark.parametrize("guilty", range(4))
@pytest.mark.parametrize("n", [1, 8])
@simulated(max_num_batched_tokens=64)
async def test_a_request_that_kills_every_group_is_failed_and_its_neighbours_are_not(
    scene, guilty, n
):
    supervising = asyncio.create_task(scene.supervise())
    prompts = [[POISON, *WORDS[:70]] if at == guilty else [WORDS[at]] for at in range(4)]
    calls = [scene.send(prompt, n=n, **LONG) for prompt in prompts]
    culprit = await calls.pop(guilty).ended()
    await scene.require_whole(*calls)
    assert isinstance(culprit.error, GenerationError)
    assert len(scene.disruptions) == 3
    supervising.cancel()


@simulated(max_num_seqs=1)
async def test_requests_that_were_only_queued_are_not_suspected(scene):
    calls = [scene.send([word], max_tokens=1) for word in WORDS[:50]]
    scene.step_s = lambda: 60
    for _ in range(2):
        await until(lambda: scene.groups[0].calls)
        await asyncio.sleep(0.1)
        scene.groups[0].kill()
        await scene.join()
    await asyncio.sleep(0.1)
    assert scene.router.replicas.ready[0].outstanding == len(calls)


@simulated()
async def test_the_next_suspect_is_tried_as_soon_as_one_is_cleared(scene):
    calls = [scene.send([word], max_tokens=2) for word in WORDS[:50]]
    scene.step_s = lambda: 60
    for _ in range(2):
        await asyncio.sleep(0.1)
        scene.groups[0].kill()
        if len(scene.disruptions) == 2:
            scene.step_s = lambda: 0.001
        await scene.join()
    began = scene.clock.now
    assert scene.router.held > 40
    await scene.require_whole(*calls)
    assert scene.clock.now - began < 2  # of simulated time


@simulated()
async def test_a_request_that_makes_progress_outlives_any_number_of_groups(scene):
    call = scene.send(**LONG)
    for _ in range(10):
        heard = len(call.arrivals)
        await until(lambda heard=heard: len(call.arrivals) > heard)
        scene.groups[0].kill()
        await scene.join()
    await scene.require_whole(call)


@simulated(max_num_seqs=4, max_queued_requests=2, queue_timeout=1)
async def test_the_queue_has_a_bound_and_a_deadline_for_any_number_of_choices(scene):
    scene.step_s = lambda: 0.1
    running = [scene.send(**LONG) for _ in range(4)]
    for _ in range(2):
        waiting, excess = scene.send(n=2), scene.send()
        assert isinstance((await excess.ended()).error, OverloadedError)
        assert isinstance((await waiting.ended()).error, UnavailableError)
        assert "queue_timeout of 1 s" in str(waiting.error)
    await scene.require_whole(*running)


@pytest.mark.parametrize("settings", [{}, {"beam_width": 2}])
@simulated(queue_timeout=1, max_num_batched_tokens=4)
async def test_the_deadline_does_not_end_a_long_prefill(scene, settings):
    scene.step_s = lambda: 3
    await scene.require_whole(scene.send(WORDS[:40], max_tokens=2, **settings))


@pytest.mark.parametrize("is_leader", [True, False])
@simulated(groups=2, replicas=2)
async def test_a_stream_leaves_a_frozen_group_which_may_then_come_back(scene, is_leader):
    supervising = asyncio.create_task(scene.supervise())
    call = scene.send(**LONG)
    group = await scene.runner_of(call)
    await until(lambda: call.arrivals)
    group.freeze(is_leader)
    await asyncio.sleep(3)
    newcomers = [scene.send(**LONG) for _ in range(8)]
    await scene.require_whole(call, *newcomers)
    assert max(after - before for before, after in pairwise(call.arrivals)) < 3
    assert scene.router.metrics.failovers_everywhere == 1
    group.thaw()
    await until(lambda: group.engine.is_idle and not scene.router.replicas.ready[0].is_stalled)
    await asyncio.sleep(0.1)
    scene.send(**LONG), scene.send(WORDS[1:4], **LONG)
    await until(lambda: group.calls)
    supervising.cancel()


@simulated(groups=2)
async def test_neither_a_slow_step_nor_the_gateway_s_own_pause_is_a_stall(scene):
    scene.step_s = lambda: 20
    call = scene.send(max_tokens=3, ignore_eos=True)
    await scene.runner_of(call)
    scene.gateway.process.is_frozen = True
    await asyncio.sleep(10)
    scene.gateway.process.is_frozen = False
    await scene.require_whole(call)
    assert scene.router.metrics.failovers_everywhere == 0


@simulated(groups=0, min_replicas=0, max_replicas=1)
async def test_a_model_that_may_sleep_is_unwell_only_when_it_has_lost_work(scene):
    states, call = [scene.router.availability], scene.send(**LONG)
    await until(lambda: scene.wanted)
    states.append(scene.router.availability)
    await scene.join()
    states.append(scene.router.availability)
    (await scene.runner_of(call)).kill()
    await asyncio.sleep(0.1)
    assert [*states, scene.router.availability] == ["asleep", "waking", "ready", "unavailable"]


@pytest.mark.parametrize("groups_before", [0, 1])
@simulated(groups=0)
async def test_a_model_that_cannot_start_refuses_quickly_and_says_why(scene, groups_before):
    for _ in range(groups_before):
        (await scene.join()).kill()
    scene.fail_to_start(is_final=True)
    for longest_s in (5, 0.1):
        began, call = scene.clock.now, await scene.send().ended()
        assert str(call.error) == "m cannot start: the weights are unreadable"
        assert scene.clock.now - began < longest_s
    await scene.join()
    await scene.require_whole(scene.send())


@simulated()
async def test_the_context_is_known_after_a_live_change(scene):
    scene.config = scene.config.model_copy(update={"queue_timeout": 7})
    await scene.configure(scene.gateway)
    assert scene.router.max_model_len == 192


@simulated()
async def test_a_request_that_cannot_be_sent_fails_alone(scene):
    neighbour, call = scene.send(**LONG), Call.of("bad", [2**70])
    assert isinstance((await call.start(scene.gateway).ended()).error, RequestError)
    await scene.require_whole(neighbour)


@simulated(groups=2)
async def test_the_group_with_the_longest_prefix_is_preferred_until_it_is_overloaded(scene):
    longest = await scene.runner_of(first := scene.send(WORDS[:64]))
    await first.ended()
    for _ in range(6):
        scene.send(WORDS[:64], **LONG)
    await asyncio.sleep(0.5)
    assert (len(longest.calls), sum(len(group.calls) for group in scene.groups)) == (5, 6)


@simulated(max_num_seqs=2)
async def test_a_new_group_takes_a_share_of_a_full_one_s_queue(scene):
    scene.step_s = lambda: 1
    for _ in range(10):
        scene.send(**LONG)
    await scene.join()
    assert [link.outstanding for link in scene.router.replicas.ready] == [5, 5]


@pytest.mark.parametrize("is_cut_off", [False, True])
@simulated()
async def test_gateways_that_have_gone_are_folded_into_one_total(scene, is_cut_off):
    def totals():
        families = (
            each for gateway in scene.gateways for each in gateway.router.metrics.families()
        )
        return [each.samples[0].value for each in families if each.name == "vllm:generation_tokens"]

    async def skip(seconds):
        scene.clock.unix_offset += seconds
        await asyncio.sleep(5)

    for _ in range(6):
        gateway = await scene.add_gateway()
        await Call.of("any", WORDS[:4], max_tokens=10, ignore_eos=True).start(gateway).ended()
        await asyncio.sleep(3)
        if len(scene.gateways) > 2:
            scene.gateways.pop().process.kill()
    if is_cut_off:
        scene.groups[0].kill()
    for _ in range(4):
        await skip(RETENTION_S / 3)
        assert totals() == [60, 60]
    await scene.join()
    await skip(0)
    assert totals() == [60, 60]
    for gossip in scene.router.metrics.gossip, scene.groups[-1].dispatcher._gossip:
        assert len(gossip.reports) == 3


@pytest.mark.parametrize(
    ("running", "waiting", "held", "groups"),
    [(0, 0, 0, 0), (8, 0, 10, 1), (8, 16, 10, 3), (2, 2, 80, 2), (1, 0, 100, 1)],
)
def test_demand_follows_the_queue_and_the_cache(running, waiting, held, groups):
    load = Load(running, waiting, 100, held, 0, 0)
    assert demand(load, ModelConfig(model="m", max_num_seqs=8)) == pytest.approx(groups)
