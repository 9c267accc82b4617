"""The scheduler, with no model: a toy device checks that every step reads the right cache."""

import cProfile
import random
from collections import Counter, deque
from unittest import mock
from zlib import crc32

import pytest

from lockstep.engine.config import EngineConfig
from lockstep.engine.kv_cache import block_pool
from lockstep.engine.kv_cache.layout import CacheLayout
from lockstep.engine.kv_cache.manager import KVCacheManager
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Output, Request, SamplingParams, Token
from lockstep.engine.scheduling import scheduler
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.step import Draft, Step
from lockstep.kernels.layout import BLOCK_TOKENS

END = 0
VOCABULARY = 40


def next_token(tokens):
    return crc32(bytes(tokens)) % VOCABULARY


def expected_reply(request):
    tokens = list(request.prompt)
    for _ in range(request.params.max_tokens):
        tokens.append(next_token(tokens))
        if tokens[-1] == END:
            break
    return tokens[len(request.prompt) :]


class Simulation:
    """Plans each step before the one before it is settled, as the engine does."""

    def __init__(
        self, blocks=64, pools=("full",), context=None, drafts=0, host_blocks=0, **settings
    ):
        self.config, context = (
            EngineConfig(model="toy", **settings),
            context or blocks * BLOCK_TOKENS,
        )
        layout = CacheLayout(pools, context, self.config.max_num_seqs, self.config.step_tokens)
        limits = ModelLimits(VOCABULARY, context, frozenset([END]))
        self.scheduler = Scheduler(self.config, limits, KVCacheManager(layout, blocks, host_blocks))
        self.outputs, self.steps, self._drafts = {}, [], drafts
        self._cache, self._tables, self._history, self._unsettled = {}, {}, {}, deque()
        self._paged = [pool for pool in self.scheduler.cache.pools if pool != "state"]
        self._states = {}

    def add(self, prompt, salt="", generated=(), **settings):
        return self.submit(Request(prompt, SamplingParams(**settings), 0, list(generated), salt))

    def submit(self, request):
        self.outputs[request.id] = self.scheduler.add(request) or Output(request.id)
        return request

    def step(self):
        if self._drafts:
            self._settle()
        step = self.scheduler.plan()
        assert step.tokens <= self.config.step_tokens
        chunks = [self._with_draft(chunk) for chunk in step]
        step = Step(chunks, step.moves + self.scheduler.cache.take_moves())
        self.steps.append(step.chunks)
        self._settle(in_flight=self.config.pipeline_parallel_size - 1)
        for move in step.moves:
            self._move(*move)
        for chunk in step:
            self._write(chunk)
        self._carry_states(step)
        self._unsettled.append([(chunk, self._read(chunk)) for chunk in step])
        self._audit()

    def _settle(self, in_flight=0):
        while len(self._unsettled) > in_flight:
            for chunk, output in self._unsettled.popleft():
                if self.scheduler.settle(chunk, output):
                    assert not self.outputs[output.request_id].is_last
                    self.outputs[output.request_id].extend(output)
                    self.outputs[output.request_id].cached_tokens = output.cached_tokens

    def _move(self, kind, pool, source, target):
        source = ("host", source) if kind == "restore" else source
        target = ("host", target) if kind == "offload" else target
        if pool == "state":
            self._states[target] = self._states[source]
        for at in range(BLOCK_TOKENS) if pool != "state" else ():
            self._cache[pool, target, at] = self._cache[pool, source, at]

    def _with_draft(self, chunk):
        """Its tokens are right three times in four."""
        sequence = self.scheduler.running[chunk.request.id]
        count = min(self._drafts, sequence.final_length - sequence.length)
        if not (count and chunk.samples) or chunk.request.params.reads_reply:
            return chunk
        tokens = list(sequence.tokens)
        for _ in range(count):
            tokens.append(next_token(tokens) ^ (crc32(bytes(tokens[::-1])) % 4 == 0))
        return self.scheduler.add_draft(chunk, Draft(count, tokens[-count:]))

    def drain(self):
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
            assert len(self.steps) < 20_000
        assert self.scheduler.load.kv_cache_tokens_held == 0

    def _place(self, pool, slot, position):
        return pool, self._tables[pool, slot][position // BLOCK_TOKENS], position % BLOCK_TOKENS

    def _write(self, chunk):
        slot, start, stop, updates, *_ = chunk.span
        if chunk.initial_tokens is not None:
            self._history[slot] = list(chunk.initial_tokens)
        if chunk.draft:
            self._history[slot][stop - chunk.draft.length :] = chunk.draft.tokens
        if self.config.pipeline_parallel_size > 1:
            drafted = chunk.draft.tokens if chunk.draft else []
            assert [*chunk.tokens, *drafted] == self._history[slot][start:stop]
        for pool, update in zip(self._paged, updates, strict=True):
            self._tables.setdefault((pool, slot), {}).update(enumerate(update.blocks, update.first))
            for position in range(start, stop):
                self._cache[self._place(pool, slot, position)] = self._history[slot][: position + 1]

    def _carry_states(self, step):
        """In any order, so no chunk may write what another reads or writes."""
        spans = [chunk.span for chunk in step if chunk.span.state]
        used = [{span.state.source, *span.state.targets.values()} for span in spans]
        for span in spans:
            assert (
                not span.start
                or self._states[span.state.source] == self._history[span.slot][: span.start]
            )
        for span in spans:
            for position, block in span.state.targets.items():
                assert sum(block in each for each in used) == 1
                self._states[block] = self._history[span.slot][:position]

    def _read(self, chunk):
        (slot, start, stop, *_), history = chunk.span, self._history[chunk.span.slot]
        for pool in self._paged:
            for at in range(0 if pool == "full" else max(0, start - pool + 1), stop):
                assert self._cache[self._place(pool, slot, at)] == history[: at + 1]
        assert all(start <= at < stop for at in chunk.scored)
        output = Output(
            chunk.request.id, prompt_tokens=[Token(history[at + 1]) for at in chunk.scored]
        )
        if chunk.samples and chunk.request.params.bad_words:
            known = stop - chunk.lacks_last_token
            assert list(chunk.generated) == history[len(chunk.request.prompt) : known]
        for draw in chunk.draws():
            output.tokens.append(Token(token := next_token(history[: draw.span.stop])))
            if history[draw.span.stop : min(draw.span.stop + 1, stop)] != [token]:
                history[draw.span.stop :] = [token]
                break
        return output

    def _audit(self):
        running = self.scheduler.running.values()
        parts = [
            part for each in running for part in (*each.blocks.tables, each.blocks.state) if part
        ]
        for pool in self.scheduler.cache.pools.values():
            held = Counter(block for part in parts if part.pool is pool for block in part.blocks)
            assert all(pool.holders(block) == held[block] for block in held)
            assert pool.available == pool.size - len(held)
        assert len({sequence.slot for sequence in running}) == len(running)


POOLS = [("full",), ("full", 20), (33,), ("full", "state"), ("full", 40, 3, "state")]


@pytest.mark.parametrize("seed", range(150))
def test_any_traffic_gets_the_replies_that_it_would_get_alone(seed):
    rng = random.Random(seed)
    simulation = Simulation(
        blocks=rng.choice([8, 12, 40]),
        pools=POOLS[seed % len(POOLS)],
        drafts=rng.choice([0, 0, 3]),
        host_blocks=[0, 3, 50][seed % 3],
        pipeline_parallel_size=[1, 1, 2, 5][seed % 4],
        max_num_seqs=rng.choice([1, 3, 16]),
        max_num_batched_tokens=rng.choice([1, 7, 32, 512]),
        enable_prefix_caching=rng.random() < 0.8,
    )
    stems = [rng.choices(range(VOCABULARY), k=64) for _ in range(3)]
    live = []
    for _ in range(30):
        prompt = rng.choice(stems)[: rng.randint(1, 64)]
        scores, bans = rng.choice([None, None, 0]), rng.choice([[], [], ["word"]])
        live.append(
            simulation.add(
                prompt,
                max_tokens=rng.choice([0, 1, 20, 64]),
                prompt_logprobs=scores,
                bad_words=bans,
                priority=rng.randrange(3),
                grammar=rng.choice([None, "any"]),
            )
        )
        for _ in range(rng.randrange(4)):
            simulation.step()
            simulation.scheduler.mask_budget.learn(simulation.steps[-1], rng.choice([0, 1]))
        if rng.random() < 0.2:
            simulation.scheduler.remove(live.pop(rng.randrange(len(live))).id)
    simulation.drain()

    for request in live:
        output, reply = simulation.outputs[request.id], expected_reply(request)
        assert [token.id for token in output.tokens] == reply
        assert output.finish_reason == ("stop" if reply[-1:] == [END] else "length")
        scored = request.prompt[1:] if request.params.prompt_logprobs is not None else []
        assert [token.id for token in output.prompt_tokens] == scored


def test_a_long_prompt_is_chunked_and_never_stalls_a_decode():
    simulation = Simulation(max_num_batched_tokens=32)
    talker = simulation.add([1], max_tokens=50, ignore_eos=True)
    simulation.add([2] * 100, max_tokens=1)
    simulation.drain()
    assert all(step[0].request is talker for step in simulation.steps[:50])
    assert [step[1].span.stop for step in simulation.steps[:4]] == [31, 62, 93, 100]


def test_choices_share_their_prompt_within_one_step_but_salts_do_not():
    simulation = Simulation()
    requests = [simulation.add([5] * 70, salt, max_tokens=2) for salt in ("", "", "other")]
    simulation.drain()
    assert len(simulation.steps[0]) == 3
    assert [simulation.outputs[request.id].cached_tokens for request in requests] == [0, 64, 0]


def test_a_reply_is_cached_for_the_next_turn():
    simulation = Simulation()
    first = simulation.add([5] * 10, max_tokens=40, ignore_eos=True)
    simulation.drain()
    reply = [token.id for token in simulation.outputs[first.id].tokens]
    second = simulation.add([*first.prompt, *reply, 7], max_tokens=1)
    simulation.drain()
    assert simulation.outputs[second.id].cached_tokens == 48


def test_the_youngest_is_preempted_and_the_oldest_never():
    simulation = Simulation(blocks=8)
    oldest, *_ = [simulation.add([n] * 20, max_tokens=90, ignore_eos=True) for n in (1, 2, 3)]
    simulation.drain()
    assert simulation.scheduler.load.preemptions > 0
    assert all(step[0].request is oldest for step in simulation.steps[:90])


def test_the_queue_goes_by_priority_then_resumed_before_new_then_by_arrival():
    rng, simulation = random.Random(0), Simulation(max_num_seqs=1)
    requests = [
        simulation.add([1], "", rng.choice([[], [2]]), max_tokens=2, priority=rng.randint(-2, 2))
        for _ in range(200)
    ]
    for _ in range(150):
        simulation.scheduler.remove(requests.pop(rng.randrange(len(requests))).id)
    simulation.drain()
    served = dict.fromkeys(chunk.request.id for step in simulation.steps for chunk in step)
    requests.sort(key=lambda request: (request.params.priority, not request.generated))
    assert list(served) == [request.id for request in requests]


def test_a_short_prompt_does_not_wait_for_a_long_one_which_still_gets_half():
    simulation = Simulation(blocks=200, max_num_batched_tokens=64)
    long_one = simulation.add([1] * 1000, max_tokens=1)
    simulation.step()
    short_ones = [simulation.add([2] * 8, max_tokens=1) for _ in range(40)]
    simulation.drain()
    assert [chunk.request for chunk in simulation.steps[1]] == [*short_ones[:4], long_one]
    assert simulation.steps[5][-1].span.stop == 64 + 5 * 32


def test_planning_does_no_more_work_for_a_longer_queue():
    def calls(waiting):
        simulation, profile = Simulation(max_num_seqs=8), cProfile.Profile()
        for number in range(waiting):
            simulation.add([number % VOCABULARY] * 9, max_tokens=1 + number % 7)
        with profile:
            for _ in range(12):
                simulation.step()
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(1000) <= 1.05 * calls(100)


def first_steps(simulation):
    """By request: the number of the step that first computed some of it."""
    numbered = reversed(list(enumerate(simulation.steps)))
    return {chunk.request.id: number for number, step in numbered for chunk in step}


@pytest.mark.parametrize("blocks", [400, 80], ids=["all fit", "one fits at a time"])
@pytest.mark.parametrize("cached", [0, 160])
def test_a_short_prompt_passes_a_queue_of_long_ones(blocks, cached):
    simulation = Simulation(blocks, max_num_batched_tokens=64)
    simulation.add([9] * (cached + 1), max_tokens=1)
    simulation.drain()
    long_ones = [simulation.add([n] * 1000, max_tokens=1) for n in range(1, 5)]
    simulation.step()
    short_one, now = simulation.add([9] * cached + [8] * 8, max_tokens=1), len(simulation.steps)
    simulation.drain()
    began = first_steps(simulation)
    assert began[short_one.id] == now
    assert sorted(long_ones, key=lambda request: began[request.id]) == long_ones


def test_a_short_prompt_passes_a_long_one_that_has_no_room_yet():
    simulation = Simulation(blocks=16, max_num_batched_tokens=64)
    simulation.add([1] * 60, max_tokens=40, ignore_eos=True)
    simulation.add([2] * 220, max_tokens=1)
    simulation.step()
    short_one = simulation.add([3] * 8, max_tokens=1)
    simulation.drain()
    assert first_steps(simulation)[short_one.id] == 1


def test_a_short_prompt_does_not_pass_a_more_urgent_one():
    simulation = Simulation(blocks=100, max_num_batched_tokens=64)
    urgent = [simulation.add([n] * 300, max_tokens=1, priority=-1) for n in (1, 2)]
    short_one = simulation.add([3] * 8, max_tokens=1)
    simulation.drain()
    began = first_steps(simulation)
    assert began[short_one.id] >= began[urgent[-1].id]


@pytest.mark.parametrize(("slots", "reply_tokens"), [(256, 20), (4, 20), (256, 3)])
@pytest.mark.parametrize("blocks", [20, 200])
def test_endless_short_prompts_do_not_starve_long_ones(blocks, slots, reply_tokens):
    simulation = Simulation(blocks, max_num_seqs=slots, max_num_batched_tokens=32)
    long_ones = [simulation.add([n] * 290, max_tokens=1) for n in (1, 2, 3)]
    while not all(simulation.outputs[each.id].is_last for each in long_ones):
        for _ in range(3):
            simulation.add([5] * 4, max_tokens=reply_tokens, ignore_eos=True)
        simulation.step()
        assert len(simulation.steps) < 300


@pytest.mark.parametrize("priorities", [(0, 1, 1), (1, 0, 1), (1, 1, 0)])
def test_preemption_takes_the_least_urgent_and_then_the_youngest(priorities):
    simulation, requests = Simulation(blocks=8), []
    for number, priority in enumerate(priorities):
        settings = {"max_tokens": 90, "ignore_eos": True, "priority": priority}
        requests.append(simulation.add([number] * 20, **settings))
        simulation.step()
    while not simulation.scheduler.load.preemptions:
        simulation.step()
    victim = [request for request in requests if request.params.priority == 1][-1]
    assert list(simulation.scheduler.waiting) == [victim.id]
    simulation.drain()


def test_the_choices_of_a_prompt_hash_and_check_it_once(monkeypatch):
    monkeypatch.setattr(block_pool, "blake2b", hashes := mock.Mock(wraps=block_pool.blake2b))
    simulation = Simulation(blocks=200)
    with mock.patch.object(ModelLimits, "check_ids") as check_ids:
        first = simulation.add([7] * 50 * BLOCK_TOKENS, max_tokens=2)
        for choice in range(1, 20):
            simulation.submit(Request(first.prompt, first.params, choice))
    simulation.drain()
    assert (
        hashes.call_count == 21 + 50
    )  # the salt for the prompt and for each choice, and each block
    assert sum(call.args[0] is first.prompt for call in check_ids.call_args_list) == 1


def test_a_step_admits_only_so_many_cached_tokens(monkeypatch):
    monkeypatch.setattr(scheduler, "_MOST_TOKENS_ADMITTED_IN_A_STEP", 1000)
    simulation = Simulation(blocks=200)
    for _ in range(10):
        simulation.add([7] * 401, max_tokens=1)
    simulation.drain()
    assert [len(step) for step in simulation.steps[:4]] == [3, 3, 3, 1]


@pytest.mark.parametrize(("mask_s", "settled", "most_rows"), [(0.005, 30, 6), (0.0001, 0, 101)])
def test_slow_grammars_take_turns_and_other_calls_are_in_every_step(mask_s, settled, most_rows):
    simulation = Simulation(blocks=1000)
    plain = simulation.add([1], max_tokens=60, ignore_eos=True)
    constrained = simulation.add([2], max_tokens=60, grammar="another call's")
    first = simulation.add([3], max_tokens=8, grammar="slow")
    choices = [simulation.submit(Request(first.prompt, first.params, n)) for n in range(1, 100)]
    rows = []
    while simulation.scheduler.running or simulation.scheduler.waiting:
        simulation.step()
        rows.append(sum(bool(chunk.request.params.grammar) for chunk in simulation.steps[-1]))
        simulation.scheduler.mask_budget.learn(simulation.steps[-1], rows[-1] * mask_s)

    assert rows[0] == 16
    assert max(rows[settled:]) == most_rows
    assert mask_s * max(rows) < 0.1
    for request in plain, constrained:
        steps = simulation.steps[: len(simulation.outputs[request.id].tokens)]
        assert all(request in [chunk.request for chunk in step] for step in steps)
    for request in first, *choices:
        tokens = simulation.outputs[request.id].tokens
        assert [token.id for token in tokens] == expected_reply(request)


@pytest.mark.parametrize("pools", [("full", 64), (64,)])
def test_blocks_behind_a_window_are_freed(pools):
    simulation, most = Simulation(200, pools, max_num_batched_tokens=32), 0
    simulation.add([1] * 1000, max_tokens=500, ignore_eos=True)
    window = simulation.scheduler.cache.pools[64]
    while simulation.scheduler.running or simulation.scheduler.waiting:
        simulation.step()
        most = max(most, window.size - window.available)
    assert most <= (64 + 32) // BLOCK_TOKENS + 1


def test_a_model_whose_layers_all_slide_serves_more_tokens_than_it_caches():
    simulation = Simulation(8, (64,), context=1024, max_num_batched_tokens=32)
    request = simulation.add([1] * 900, max_tokens=100, ignore_eos=True)
    simulation.drain()
    assert len(simulation.outputs[request.id].tokens) == 100


def cached_tokens(simulation, prompt, max_tokens=1):
    request = simulation.add(prompt, max_tokens=max_tokens, ignore_eos=True)
    simulation.drain()
    output = simulation.outputs[request.id]
    return output.cached_tokens, [*prompt, *(token.id for token in output.tokens)]


@pytest.mark.parametrize("pools", [("full", 32), ("full", "state")])
def test_a_chat_s_next_turn_is_cached_though_a_long_prompt_came_between(pools):
    simulation = Simulation(400, pools, max_num_seqs=4, max_num_batched_tokens=64)
    _, turn = cached_tokens(simulation, [5] * 100, max_tokens=200)
    cached_tokens(simulation, [6] * 3000)
    assert cached_tokens(simulation, [*turn, 7])[0] == 288
    assert cached_tokens(simulation, [5] * 97 + [7] * 50)[0] in (80, 96)  # with its reply left out


def test_a_shared_prefix_gets_a_snapshot_once_it_has_been_seen_twice():
    simulation = Simulation(400, ("full", "state"))
    prompts = [[5] * 200 + [user] * 100 for user in (1, 2, 3)]
    assert [cached_tokens(simulation, prompt)[0] for prompt in prompts] == [0, 0, 192]


def test_a_chat_s_old_snapshots_make_way_for_other_chats_and_a_shared_prefix():
    simulation = Simulation(2000, ("full", "state"))
    for user in (1, 2):
        _, quiet = cached_tokens(simulation, [5] * 200 + [user] * 100, max_tokens=40)
    busy = [5] * 200
    for _ in range(simulation.scheduler.cache.pools["state"].size):
        _, busy = cached_tokens(simulation, busy + [3] * 40, max_tokens=40)
    assert cached_tokens(simulation, [*quiet, 7])[0] == 336
    assert cached_tokens(simulation, [5] * 200 + [4] * 100)[0] == 192


def test_the_load_is_that_of_the_fullest_pool():
    simulation = Simulation(400, ("full", "state"))
    for user in range(20):
        simulation.add([user] * 4, max_tokens=9, ignore_eos=True)
    simulation.step()
    assert simulation.scheduler.load.kv_cache_tokens_held == 400 * BLOCK_TOKENS


def test_a_draft_is_cut_to_the_spare_states():
    simulation = Simulation(400, ("full", "state"), drafts=12, enable_prefix_caching=False)
    request = simulation.add([5] * 20, max_tokens=60)
    simulation.drain()
    assert (
        max(chunk.draft.length for step in simulation.steps for chunk in step if chunk.draft) == 7
    )
    assert [token.id for token in simulation.outputs[request.id].tokens] == expected_reply(request)


def test_choices_wait_a_step_for_their_prompt_s_snapshot():
    simulation = Simulation(400, ("full", "state"))
    requests = [simulation.add([5] * 75, max_tokens=2) for _ in range(3)]
    simulation.drain()
    assert [simulation.outputs[request.id].cached_tokens for request in requests] == [0, 64, 64]
