"""One rank's KV cache, as tensors: the blocks of each pool, and the tables that point to them."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from lockstep.engine.distributed.shard import Shard
from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.families.blocks.block import BlockSpec
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.kv_cache.block_pool import BlockMove
from lockstep.engine.kv_cache.layout import PoolSizes
from lockstep.engine.kv_cache.spec import (
    FULL,
    STATE,
    AttentionCacheSpec,
    BlockStateCacheSpec,
    CacheSpec,
    LatentCacheSpec,
    Pool,
    RecurrentStateSpec,
)
from lockstep.kernels.interface import Kernels


class KVCache:
    """A tensor `[layers, blocks, ...]` for each cache group. `dtype` is that of keys and values.

    Each pool ends with a spare block, for rows that pad a step. A window with no pool in `sizes`
    keeps all its tokens.
    """

    def __init__(
        self,
        spec: ModelSpec,
        shard: Shard,
        kernels: Kernels,
        sizes: PoolSizes,
        dtype: torch.dtype,
        table_shape: tuple[int, int],
    ) -> None:
        def allocate(group: CacheSpec, layers: int) -> Tensor:
            shape, kind = _block_layout(group, kernels, dtype)
            return kernels.empty(layers, sizes[self.pool_of(group)] + 1, *shape, dtype=kind)

        self.sizes = sizes
        self.tables = {
            pool: torch.full(table_shape, spare, dtype=torch.int32, device=kernels.device)
            for pool, spare in sizes.items()
            if pool != STATE
        }
        self.window_tables = {it: table for it, table in self.tables.items() if isinstance(it, int)}
        self._groups = {it: allocate(it, layers) for it, layers in spec.cache_groups(shard).items()}
        self.of_blocks = self._deal(spec, shard)
        self._on_host: dict[CacheSpec, Tensor] = {}  # `[slots, layers, ...]`

    @property
    def block_bytes(self) -> Counter[Pool]:
        """By pool: the size of one block in every layer."""
        sizes = Counter[Pool]()
        for group, tensor in self._groups.items():
            sizes[self.pool_of(group)] += tensor[:, 0].nbytes
        return sizes

    def allocate_host_tier(self, sizes: PoolSizes, empty: Callable[..., Tensor]) -> None:
        self._on_host = {
            group: empty(sizes[self.pool_of(group)], *tensor[:, 0].shape, dtype=tensor.dtype)
            for group, tensor in self._groups.items()
        }

    def move(self, moves: list[BlockMove]) -> None:
        """In order: one may overwrite what the one before it has read."""
        for group, tensor in self._groups.items() if moves else ():
            own_pool, on_device = self.pool_of(group), tensor.transpose(0, 1)
            for kind, pool, source, target in moves:
                if pool == own_pool:
                    sources = self._on_host[group] if kind == "restore" else on_device
                    targets = self._on_host[group] if kind == "offload" else on_device
                    targets[target].copy_(sources[source], non_blocking=True)

    def pool_of(self, group: CacheSpec) -> Pool:
        return group.pool if group.pool in self.sizes else FULL

    def _deal(self, spec: ModelSpec, shard: Shard) -> list[list[Tensor]]:
        """For each of the model's blocks, a tensor `[blocks, ...]` for each cache that it reads."""
        undealt = {group: iter(tensor.unbind()) for group, tensor in self._groups.items()}
        layers: dict[int, list[list[Tensor]]] = {}

        def tensors_of(block: BlockSpec) -> list[Tensor]:
            if isinstance(block, AttentionSpec) and not block.caches(shard):
                return layers[block.cache_of_layer or shard.stage.start][0]
            return [next(undealt[group]) for group in block.caches(shard)]

        for number, layer in spec.layers_of(shard).items():
            layers[number] = list(map(tensors_of, layer.blocks))
        return [tensors for layer in layers.values() for tensors in layer]


def _block_layout(
    group: CacheSpec, kernels: Kernels, dtype: torch.dtype
) -> tuple[tuple[int, ...], torch.dtype]:
    match group:
        case AttentionCacheSpec(heads):
            return kernels.cache_block_shape(heads, dtype), dtype
        case LatentCacheSpec(width):
            return kernels.latent_block_shape(width, dtype), dtype
        case BlockStateCacheSpec(width):
            return (width,), kernels.activation_type
        case RecurrentStateSpec(width):
            return (width,), torch.float32
    raise TypeError(group)
