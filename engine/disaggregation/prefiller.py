"""A prefill replica's side: computes prompts for decoding replicas, and sends them the blocks."""

import logging
import secrets
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection

from torch.distributed import TCPStore  # type: ignore[attr-defined]

from lockstep.engine.core.loop import Engine
from lockstep.engine.core.rank import Rank
from lockstep.engine.disaggregation.protocol import Offer, Wanted, with_heartbeats
from lockstep.engine.distributed.channel import (
    Endpoint,
    authenticate_caller,
    connection_of,
    listen_on,
)
from lockstep.engine.errors import LockstepError, StartupError
from lockstep.engine.kv_cache.block_pool import Name
from lockstep.engine.request import Output, Request, fresh_id
from lockstep.engine.worker.commands import StageBlocks
from lockstep.engine.worker.kv_transfer import TIMEOUT, KVTransfers, Transfer
from lockstep.kernels.layout import BLOCK_TOKENS

logger = logging.getLogger(__name__)

_PATIENCE_S = 120  # with a decoder that is busy with other transfers
_TRANSFERS_FOR_EACH_STORE = 10_000  # each leaves a few keys in it


class Prefiller:
    """Listens on its leader, with a thread for each prompt. Transfers take turns."""

    def __init__(
        self, rank: Rank, engine: Engine, host: str, is_stalled: Callable[[], bool] = lambda: False
    ) -> None:
        if engine.limits.task != "generate":
            raise StartupError("--prefill-replicas is for a model that writes text")
        self._rank, self._engine, self._is_stalled = rank, engine, is_stalled
        self._listener = listen_on(host)
        self.endpoint = Endpoint(host, self._listener.getsockname()[1], secrets.token_bytes(32))
        self._computing: dict[str, Future[Output]] = {}
        self._sender = ThreadPoolExecutor(1, "lockstep-kv-send")
        self._transfers = 0
        engine.listen(self._hear)
        threading.Thread(target=self._accept, name="lockstep-prefill", daemon=True).start()

    def close(self) -> None:
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self) -> None:
        while self._listener.fileno() >= 0:
            with suppress(OSError):
                connection = connection_of(self._listener.accept()[0], _PATIENCE_S)
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()

    def _serve(self, connection: Connection) -> None:
        """Whatever goes wrong, the decoder sees the connection close, and computes the prompt."""
        with connection, suppress(AuthenticationError, EOFError, OSError, LockstepError):
            authenticate_caller(connection, self.endpoint.key)
            self._compute(connection, connection.recv())
            connection.send(True)
            offer = Future[Offer | None]()
            sending = self._sender.submit(self._send, connection.recv(), offer)
            try:
                connection.send(with_heartbeats(connection, offer, self._is_stalled) or False)
            finally:
                sending.cancel()

    def _compute(self, connection: Connection, request: Request) -> None:
        self._computing[request.id] = computed = Future[Output]()
        self._engine.submit([request])
        try:
            if error := with_heartbeats(connection, computed, self._is_stalled).error:
                logger.warning("A prompt was left to its decoder: %s", error)
                raise LockstepError(str(error))
        finally:
            del self._computing[request.id]
            self._engine.cancel([request.id])

    def _hear(self, outputs: list[Output]) -> None:
        for output in outputs:
            if output.is_last and (computed := self._computing.get(output.request_id)):
                computed.set_result(output)

    def _send(self, wanted: Wanted, offer: Future[Offer | None]) -> None:
        try:
            if self._transfers % _TRANSFERS_FOR_EACH_STORE == 0:
                self._store = _new_store(self.endpoint.host)
            self._transfers += 1
            place = self.endpoint.host, self._store.port, fresh_id()
            if staged := self._engine.call(partial(self._stage, wanted)):
                names, tokens, version = staged
                transfer = Transfer(*place, self._rank.shards, wanted.shards, list(map(len, names)))
                offer.set_result(Offer(names, tokens, version, transfer))
                self._rank.transfers.on_all_ranks(KVTransfers.send, transfer)
        except Exception as error:
            logger.warning("A prompt's blocks could not be sent: %s", error)
        finally:
            if not offer.done():
                offer.set_result(None)

    def _stage(self, wanted: Wanted) -> tuple[list[list[Name]], int, str] | None:
        """Has the ranks copy out as much of the prompt as the cache still has."""
        cache = self._engine.scheduler.cache
        hit = cache.find_prefix(wanted.names, len(wanted.names) * BLOCK_TOKENS + 1)
        names = list(cache.names_to_go_on(hit, wanted.known_blocks).values())
        pools = list(zip(cache.pools.values(), names, strict=True))
        tokens = hit.tokens - wanted.known_blocks * BLOCK_TOKENS
        if tokens <= 0 or not all(pool.can_take(0, own) for pool, own in pools):
            return None
        blocks = [pool.take(0, own) for pool, own in pools]  # some may be on the host
        for (pool, _), own_blocks in zip(pools, blocks, strict=True):
            pool.release(own_blocks)
        command = StageBlocks(True, blocks, cache.take_moves())
        self._engine.on_device(partial(self._rank.stage_blocks, command))
        return names, tokens, self._engine.weight_version


def _new_store(host: str) -> TCPStore:
    listener = listen_on(host)
    port = listener.getsockname()[1]
    return TCPStore(
        host, port, None, True, TIMEOUT, master_listen_fd=listener.detach(), use_libuv=False
    )
