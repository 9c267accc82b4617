"""A decoding replica's side: fetches long prompts' blocks into its prefix cache."""

import logging
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

from lockstep.engine.core.loop import Engine
from lockstep.engine.core.rank import Rank
from lockstep.engine.disaggregation.protocol import Offer, Wanted, connection_of, next_answer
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


class Fetcher:
    """A request waits for its fetch and then queues as any other, whatever came of the fetch."""

    def __init__(self, rank: Rank, engine: Engine) -> None:
        self._rank, self._engine, self._scheduler = rank, engine, engine.scheduler
        self._threads = ThreadPoolExecutor(_MOST_AT_ONCE, "lockstep-kv-fetch")
        self._receiving = threading.Lock()
        # By a prompt's last block, since choices share a fetch: that, and the requests' ids.
        self._fetches: dict[Name, tuple[Future[None], list[str]]] = {}
        engine.fetch_prefix = self._begin

    def _begin(self, request: Request) -> Future[None] | None:
        """On the engine's thread."""
        assert request.prefill
        self._fetches = {name: it for name, it in self._fetches.items() if not it[0].done()}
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
            shared[1].append(request.id)
            return shared[0]
        params = SamplingParams(max_tokens=1, temperature=0, priority=request.params.priority)
        prompt = replace(request, prompt=list(sequence.tokens), generated=[], params=params)
        wanted, waiting = Wanted(names, len(known), self._rank.shards), [request.id]
        fetch = self._threads.submit(self._fetch, request.prefill, prompt, wanted, waiting)
        self._fetches[names[-1]] = fetch, waiting
        return fetch

    def _fetch(
        self, source: RemotePrefill, prompt: Request, wanted: Wanted, waiting: list[str]
    ) -> None:
        try:
            connected = socket.create_connection((source.host, source.port), _SILENCE_S)
            with connection_of(connected, _SILENCE_S) as connection:
                answer_challenge(connection, source.key)
                deliver_challenge(connection, source.key)
                connection.send(replace(prompt, id=fresh_id(), choice=0, prefill=None))
                if next_answer(connection, lambda: any(map(self._engine.is_fetching, waiting))):
                    with self._receiving:
                        self._receive(connection, wanted)
        except Exception as error:
            self._scheduler.failed_transfers += 1
            cause = str(error) or "the connection was closed"
            logger.warning("A prefill replica failed, so the prompt is computed here: %s", cause)

    def _receive(self, connection: Connection, wanted: Wanted) -> None:
        connection.send(wanted)
        if not (offer := next_answer(connection)):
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
