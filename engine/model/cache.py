"""One rank's KV cache, as tensors."""

import torch
from torch import Tensor

from lockstep.engine.kv_cache.spec import AttentionCacheSpec, CacheGroups, CacheSpec, StateCacheSpec
from lockstep.kernels.interface import Kernels


class KVCache:
    """A tensor `[layers, blocks, ...]` for each cache group. `dtype` is that of keys and values."""

    def __init__(
        self, groups: CacheGroups, blocks: int, kernels: Kernels, dtype: torch.dtype
    ) -> None:
        def allocate(spec: CacheSpec, layers: int) -> Tensor:
            match spec:
                case AttentionCacheSpec(heads):
                    shape = kernels.cache_block_shape(heads, dtype)
                    return kernels.empty(layers, blocks, *shape, dtype=dtype)
                case StateCacheSpec(width):
                    return kernels.empty(layers, blocks, width, dtype=kernels.activation_type)

        self._groups = {spec: allocate(spec, layers) for spec, layers in groups.items()}

    @property
    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._groups.values())

    def layers(self, wanted: list[list[CacheSpec]]) -> list[list[Tensor]]:
        """Deals out the groups' layers: a tensor `[blocks, ...]` for each spec in `wanted`."""
        undealt = {spec: iter(tensor.unbind()) for spec, tensor in self._groups.items()}
        return [[next(undealt[spec]) for spec in specs] for specs in wanted]

    def copy_block(self, source: int, target: int) -> None:
        for tensor in self._groups.values():
            tensor[:, target] = tensor[:, source]
