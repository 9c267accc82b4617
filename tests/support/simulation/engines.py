"""The real engine loop and scheduler, with no threads, around a fake model."""

import asyncio
from concurrent.futures import Future
from types import SimpleNamespace
from zlib import crc32

from lockstep.engine.core.loop import Engine
from lockstep.engine.errors import RequestError
from lockstep.engine.kv_cache.layout import CacheLayout
from lockstep.engine.kv_cache.manager import KVCacheManager
from lockstep.engine.request import Candidate, Token
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.step import BeamOutput, Continuation
from lockstep.kernels.layout import BLOCK_TOKENS

END = 2
POISON = 3  # a prompt that starts with it kills the group that reads it
WORDS = range(259, 350)
BAD_GRAMMAR = "unreadable"


class FakeModel:
    """Stands in for the executor. A token depends on every block of the cache that it reads."""

    def __init__(self, weights, tokenizer, on_poison=None):
        self.sampler = SimpleNamespace(tokenizer=tokenizer, prepare=self._prepare)
        device = SimpleNamespace(activate=None, torch=SimpleNamespace(type="cpu"))
        self.runner = SimpleNamespace(device=device)
        self._weights, self._on_poison = crc32(weights.encode()), on_poison
        self._cache, self._tables, self._history = {}, {}, {}

    def send_ahead(self, step):
        pass

    def launch(self, step):
        for kind, _, source, target in step.moves:
            source = ("host", source) if kind == "restore" else source
            self._cache[("host", target) if kind == "offload" else target] = self._cache[source][:]
        for chunk in step:
            self._write(chunk)
        outputs = list(map(self._read, step))
        return SimpleNamespace(finish=lambda: outputs, overhead_s=0)

    def _prepare(self, params):
        if params.grammar == BAD_GRAMMAR:
            raise RequestError("the grammar is bad", "grammar")

    def _write(self, chunk):
        slot, start, stop, ((first_new_block, new_blocks),), *_ = chunk.span
        if chunk.initial_tokens is not None:
            self._history[slot] = list(chunk.initial_tokens)
        history, table = self._history[slot], self._tables.setdefault(slot, [])
        table[first_new_block:] = new_blocks
        if history[0] == POISON and self._on_poison:
            self._on_poison()
        for position in range(start, stop):
            block, offset = divmod(position, BLOCK_TOKENS)
            self._cache.setdefault(table[block], [0] * BLOCK_TOKENS)[offset] = history[position]

    def _state(self, slot, stop):
        blocks = self._tables[slot][: -(-stop // BLOCK_TOKENS)]
        tokens = [token for block in blocks for token in self._cache[block]][:stop]
        return hash((self._weights, *tokens))

    def _read(self, chunk):
        request, slot, stop = chunk.request, chunk.span.slot, chunk.span.stop
        output, history, params = chunk.blank_output(), self._history[slot], request.params
        output.prompt_tokens = [
            _token(history[at + 1], self._state(slot, at + 1), params.prompt_logprobs)
            for at in chunk.scored
        ]
        if not chunk.samples:
            return output
        state = self._state(slot, stop)
        if params.reads_reply:
            state += sum(chunk.generated) + history[stop - 1] * chunk.lacks_last_token
        if isinstance(output, BeamOutput):
            tokens = [_draw(state + rank, params) for rank in range(2 * params.beam_width)]
            best_first = sorted({each.id: each for each in tokens}.values(), key=_cost)
            output.continuations = [Continuation(-_cost(each), each) for each in best_first]
            output.tokens.append(best_first[0])
        else:
            output.tokens.append(_draw(hash((state, params.seed, request.choice)), params))
        history[stop:] = [output.tokens[0].id]
        return output


def _draw(state, params):
    word = END if state % 37 == 0 else WORDS[state % len(WORDS)]
    return _token(word, state, params.logprobs)


def _token(word, state, alternatives):
    return Token(word, -(state % 997) / 100, (Candidate(word, -1.0),) * (alternatives or 0))


def _cost(token):
    return -token.logprob


class Pool:
    """Stands in for a pool of threads: its jobs run when it is told."""

    def __init__(self):
        self.jobs = []

    def submit(self, function, *arguments):
        self.jobs.append((future := Future(), function, arguments))
        return future

    def run(self):
        jobs, self.jobs = self.jobs, []
        for future, function, arguments in jobs:
            try:
                future.set_result(function(*arguments))
            except RequestError as error:
                future.set_exception(error)


class SteppedEngine(Engine):
    def __init__(self, config, limits, blocks, model):
        self.scheduler = Scheduler(config, limits, KVCacheManager(CacheLayout(), blocks))
        super().__init__(self.scheduler, model, proposers=[])
        self.started = set()  # the requests that have left the queue, and not ended
        self.is_blocked = False  # as by a follower that is frozen
        self._device, self.admission.compilers = Pool(), Pool()
        self._has_work = asyncio.Event()
        remove = self.admission.remove

        def note_removal(request_id):
            self.started.discard(request_id)
            remove(request_id)

        self.admission.remove = note_removal

    @property
    def is_idle(self):
        has_requests = self.scheduler.running or self.scheduler.waiting or self.admission.compiling
        return self._inbox.empty() and not (has_requests or self._in_flight)

    def start(self, deliver, on_scheduled=None):
        def note_ends(outputs):
            self.started -= {output.request_id for output in outputs if output.is_last}
            deliver(outputs)

        def note_starts(request_ids):
            self.started.update(request_ids)
            return on_scheduled and on_scheduled(request_ids)

        self._listeners, self._on_scheduled = [note_ends], note_starts

    def submit(self, requests):
        super().submit(requests)
        self._has_work.set()

    def cancel(self, request_ids):
        super().cancel(request_ids)
        self._has_work.set()

    async def run(self, step_s):
        while True:
            if self.is_idle:
                self._has_work.clear()
                await self._has_work.wait()
            self._step()
            await asyncio.sleep(step_s())
            while self.is_blocked:
                await asyncio.sleep(0.1)
            await asyncio.sleep(1e-6)  # a thaw wakes it with the announcement still to be made
            self._device.run()
            self.admission.compilers.run()

    def run_to_the_end(self):
        while not self.is_idle:
            self._step()
            self._device.run()
            self.admission.compilers.run()

    def _accept(self, wait):
        super()._accept(wait=False)
