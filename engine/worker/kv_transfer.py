"""One rank's part in moving cache blocks from a prefill replica to a decoding one.

Blocks are staged in host memory between two steps, and cross the network beside the steps. So a
transfer holds no block, and one that fails leaves nothing to undo.
"""

from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import lru_cache
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]

from lockstep.engine.distributed.channel import Channel
from lockstep.engine.distributed.service import RankService
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.distributed.world import gloo_group
from lockstep.engine.errors import StartupError, first_line
from lockstep.engine.families.blocks.block import BlockSpec
from lockstep.engine.worker.commands import StageBlocks
from lockstep.engine.worker.model_runner import ModelRunner
from lockstep.engine.worker.resharding import Piece, parts_of, pieces_between
from lockstep.kernels.operands import NO_BLOCK

TIMEOUT = timedelta(seconds=10)  # for the ranks to meet, and then for each piece
_MOST_OPEN_STORES = 64

_Staged = dict[tuple[int, int], list[Tensor]]  # by layer and place: each cache, `[blocks, ...]`


class Transfer(NamedTuple):
    """What the ranks of both replicas know of one. The senders' leader keeps its store."""

    host: str
    port: int
    id: str
    senders: list[Shard]
    receivers: list[Shard]
    counts: list[int]  # of blocks, in each pool


class _Layer(NamedTuple):
    key: tuple[int, int]
    block: BlockSpec
    caches: list[tuple[int, Tensor]]  # each with its pool's number


class KVTransfers(RankService):
    """Each `send` follows one outgoing `stage`, and each `receive` precedes one incoming."""

    def __init__(self, channel: Channel, runner: ModelRunner) -> None:
        self._runner, self._decoder = runner, runner.decoder
        self._outgoing = SimpleQueue[tuple[_Staged, Callable[[], None]]]()
        self._incoming = SimpleQueue[_Staged]()
        # Connections are kept, since making one asks DNS about the other end.
        self._store_at = lru_cache(_MOST_OPEN_STORES)(_connect_to_store)
        super().__init__(channel, runner.device)

    @torch.inference_mode()
    def stage(self, command: StageBlocks) -> None:
        """On the thread of the steps."""
        self._runner.cache.move(command.moves)
        if command.is_outgoing:
            self._copy_out(command.blocks)
        else:
            self._copy_in(command.blocks)

    @torch.inference_mode()
    def send(self, transfer: Transfer) -> None:
        staged, await_device = self._outgoing.get()
        await_device()
        parts, rank = self._parts(staged), self.channel.rank

        def post(group: Any, tag: int, piece: Piece) -> tuple[Any, Tensor]:
            message = parts[piece.block][piece.part][:, piece.sent].contiguous()
            return group.send([message], len(transfer.senders) + piece.receiver, tag), message

        self._exchange(transfer, rank, lambda piece: piece.sender == rank, post)

    @torch.inference_mode()
    def receive(self, transfer: Transfer) -> None:
        self._incoming.put(staged := _Staged())
        for key, _, caches in self._layers():
            shapes = ((transfer.counts[pool], *it.shape[1:]) for pool, it in caches)
            staged[key] = [torch.empty(next(shapes), dtype=it.dtype) for _, it in caches]
        parts, rank = self._parts(staged), self.channel.rank

        def post(group: Any, tag: int, piece: Piece) -> tuple[Any, Tensor]:
            message = parts[piece.block][piece.part][:, piece.received].contiguous()
            return group.recv([message], piece.sender, tag), message

        in_group = len(transfer.senders) + rank
        for piece, message in self._exchange(
            transfer, in_group, lambda it: it.receiver == rank, post
        ):
            parts[piece.block][piece.part][:, piece.received] = message

    def _exchange(
        self,
        transfer: Transfer,
        rank: int,
        is_own: Callable[[Piece], bool],
        post: Callable[[Any, int, Piece], tuple[Any, Tensor]],
    ) -> list[tuple[Piece, Tensor]]:
        """Posts this rank's pieces, in a group made for this transfer, and waits for them all."""
        pieces = pieces_between(self._decoder.spec, transfer.senders, transfer.receivers)
        size = len(transfer.senders) + len(transfer.receivers)
        try:
            store = PrefixStore(transfer.id, self._store_at(transfer.host, transfer.port))
            group = gloo_group(store, rank, size, transfer.host, TIMEOUT)
            posted = [(it, *post(group, tag, it)) for tag, it in enumerate(pieces) if is_own(it)]
            for _, work, _ in posted:
                work.wait()
            group.barrier().wait()  # leaving would close a connection that is still being read
        except RuntimeError as error:
            self._store_at.cache_clear()
            raise StartupError(first_line(error)) from error
        return [(piece, message) for piece, _, message in posted]

    def _copy_out(self, blocks: list[list[int]]) -> None:
        device = self.device
        rows = [device.upload(each, torch.int64) for each in blocks]
        staged = {
            key: [device.download(cache.index_select(0, rows[pool])) for pool, cache in caches]
            for key, _, caches in self._layers()
        }
        self._outgoing.put((staged, device.fence()))

    def _copy_in(self, blocks: list[list[int]]) -> None:
        """Unwanted ones go to the spare block, which ends each pool."""
        staged, spares = self._incoming.get(), self._runner.cache.sizes.values()
        if not blocks:
            return
        rows = [
            self.device.upload([spare if it == NO_BLOCK else it for it in each], torch.int64)
            for each, spare in zip(blocks, spares, strict=True)
        ]
        for key, _, caches in self._layers():
            for (pool, cache), received in zip(caches, staged[key], strict=True):
                cache.index_copy_(0, rows[pool], received.to(cache.device))

    def _parts(self, staged: _Staged) -> _Staged:
        shard, axis = self._decoder.shard, self._decoder.kernels.cache_head_axis
        return {key: parts_of(block, shard, staged[key], axis) for key, block, _ in self._layers()}

    def _layers(self) -> Iterator[_Layer]:
        """Each block that has caches of its own."""
        cache, shard = self._runner.cache, self._decoder.shard
        pools, tensors = list(cache.sizes), iter(cache.of_blocks)
        for number, layer in self._decoder.spec.layers_of(shard).items():
            for place, block in enumerate(layer.blocks):
                own = (pools.index(cache.pool_of(group)) for group in block.caches(shard))
                if caches := list(zip(own, next(tensors), strict=False)):
                    yield _Layer((number, place), block, caches)


def _connect_to_store(host: str, port: int) -> TCPStore:
    return TCPStore(host, port, None, False, TIMEOUT, use_libuv=False)
