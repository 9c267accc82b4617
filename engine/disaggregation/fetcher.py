"""A decoding replica's side: fetches long prompts' blocks into its prefix cache."""

import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from typing import NamedTuple

from lockstep.engine.core.loop import Engine
from lockstep.engine.core.rank import Rank
from lockstep.engine.disaggregation.protocol import Offer, Wanted, next_answer
from lockstep.engine.distributed.channel import Endpoint, connect
from lockstep.engine.kv_cache.block_pool import BlockPool, Name
from lockstep.engine.request import RemotePrefill, Request, SamplingParams, fresh_id
from lockstep.engine.scheduling.sequence import Sequence
from lockstep.engine.worker.commands import StageBlocks
from lockstep.engine.worker.kv_transfer import KVTransfers
from lockstep.kernels.layout import BLOCK_TOKENS
from lockstep.kernels.operands import NO_BLOCK

logger = logging.getLogger(__name__)

_SILENCE_S = 3
_MOST_AT_ONCE = 256
_WAIT_FOR_ROOM_S = 30  # after which it queues, lest later requests pass it for ever
_POLL_S = 0.1


class _Fetch(NamedTuple):
    ended: Future[None]
    request_ids: list[str]


class Fetcher:
    """A request waits for its fetch and then queues as any other, whatever came of the fetch."""

    def __init__(self, rank: Rank, engine: Engine) -> None:
        self._rank, self._engine, self._scheduler = rank, engine, engine.scheduler
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE, "lockstep-kv-fetch")
        self._receiving, self._counting = threading.Lock(), threading.Lock()
        self._fetches: dict[Name, _Fetch] = {}  # by a prompt's last block, as choices share one
        engine.admission.fetch_prefix = self._begin

    def _begin(self, request: Request) -> Future[None] | None:
        """On the engine's thread."""
        assert request.prefill
        self._fetches = {name: it for name, it in self._fetches.items() if not it.ended.done()}
        try:
            self._engine.limits.check(request)
        except Exception:
            return None  # the scheduler will say why
        sequence = Sequence(request, self._engine.limits)
        names = list(sequence.names_of_blocks())
        known = self._scheduler.cache.find_prefix(names, sequence.length).names
        missing = sequence.length - len(known) * BLOCK_TOKENS if len(names) > len(known) else 0
        if missing < request.prefill.threshold or sequence.unscored:
            return None
        if shared := self._fetches.get(names[-1]):
            shared.request_ids.append(request.id)
            return shared.ended
        params = SamplingParams(max_tokens=1, temperature=0, priority=request.params.priority)
        prompt = replace(request, prompt=list(sequence.tokens), generated=[], params=params)
        prompt = replace(prompt, weight_version=self._engine.weight_version)  # so no pause holds it
        wanted = Wanted(names, len(known), self._rank.shards)
        self._fetches[names[-1]] = fetch = _Fetch(Future(), [request.id])
        self._threads.submit(self._run, fetch, request.prefill, prompt, wanted)
        return fetch.ended

    def _run(self, fetch: _Fetch, source: RemotePrefill, prompt: Request, wanted: Wanted) -> None:
        def is_wanted() -> bool:
            return any(map(self._engine.is_fetching, fetch.request_ids))

        with ExitStack() as stack:
            try:
                endpoint = Endpoint(source.host, source.port, source.key)
                connection = stack.enter_context(connect(endpoint, _SILENCE_S))
                connection.send(replace(prompt, id=fresh_id(), choice=0, prefill=None))
                if next_answer(connection, is_wanted):
                    deadline = time.monotonic() + _WAIT_FOR_ROOM_S
                    stack.enter_context(self._receiving)
                    self._await_room(wanted, lambda: is_wanted() and time.monotonic() < deadline)
                    if is_wanted():
                        self._receive(connection, wanted)
            except Exception as error:
                self._count_failure()
                cause = str(error) or "the connection was closed"
                logger.warning("A prefill replica failed, so a prompt is computed here: %s", cause)
            fetch.ended.set_result(None)  # in its turn, so that the next sees this one queue

    def _count_failure(self) -> None:
        with self._counting:
            self._scheduler.failed_transfers += 1

    def _await_room(self, wanted: Wanted, may_wait: Callable[[], bool]) -> None:
        while may_wait() and not self._engine.call(partial(self._has_room, wanted)):
            time.sleep(_POLL_S)

    def _has_room(self, wanted: Wanted) -> bool:
        """Beside those that queue, which would otherwise evict the blocks before they are used."""
        cache, waiting = self._scheduler.cache, self._scheduler.waiting
        queued = sum(each.length for each in map(waiting.get, waiting) if each)
        tokens = (len(wanted.names) + 1 - wanted.known_blocks) * BLOCK_TOKENS
        taken = cache.held_tokens + queued
        return not taken or taken + tokens <= cache.capacity_tokens

    def _receive(self, connection: Connection, wanted: Wanted) -> None:
        connection.send(wanted)
        if not (offer := next_answer(connection)):
            self._count_failure()
            return
        received = None
        try:
            self._rank.transfers.on_all_ranks(KVTransfers.receive, offer.transfer)
            received = offer
        finally:
            self._engine.call(partial(self._keep, received, wanted))

    def _keep(self, offer: Offer | None, wanted: Wanted) -> None:
        """Has the ranks copy the blocks in, or drop them if they are of no use or have no room."""
        cache, blocks = self._scheduler.cache, []
        if offer and offer.weight_version == self._engine.weight_version:
            pools = list(zip(cache.pools.values(), offer.names, strict=True))
            if all(pool.can_take(len(names)) for pool, names in pools):
                blocks = [_admit(*each, wanted.names[: wanted.known_blocks]) for each in pools]
                self._scheduler.transferred_tokens += offer.tokens
        if offer and not blocks:
            self._count_failure()
        command = StageBlocks(False, blocks, cache.take_moves())
        self._engine.on_device(partial(self._rank.stage_blocks, command))


def _admit(pool: BlockPool, names: list[Name], earlier: list[Name]) -> list[int]:
    """An idle block for each name that the pool lacks. It spares the `earlier` ones if it can."""
    new = [name for name in names if name not in pool and isinstance(name, bytes)]
    spared = [name for name in (*earlier, *names) if name in pool]
    held = pool.take(len(new), spared if pool.can_take(len(new), spared) else ())
    block_of: dict[Name, int] = {}
    for name, block in zip(new, held[len(held) - len(new) :], strict=True):
        pool.publish(block, name)
        block_of[name] = block
    pool.release(held)
    return [block_of.get(name, NO_BLOCK) for name in names]
