"""OLMo's and MiniMax's attention, whose norms span all heads."""

from torch import Tensor

from lockstep.engine.families.blocks.attention import AttentionSpec
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.attention import Attention, qkv_parts
from lockstep.engine.model.layers.block import ForwardPass
from lockstep.kernels.operands import Matrix


class AllHeadNormAttention(Attention):
    """Queries and keys are gathered and normalised whole, so that no sum depends on the ranks."""

    def _load_qkv(self, spec: AttentionSpec, loader: WeightLoader) -> None:
        def load(part: Part) -> Matrix:
            return loader.kernels.compact(loader.fused([part], spec.has_qkv_bias))

        query, key, value = qkv_parts(spec, loader.shard)
        queries, keys = (loader.shard.columns(part.outputs) for part in (query, key))
        self.query_weights = load(query._replace(mine=queries.mine))
        self.key_weights, self.value_weights = load(key._replace(mine=keys.mine)), load(value)
        self.query_norm = loader.norm(spec.head_norms[0], queries.total)
        self.key_norm = loader.norm(spec.head_norms[1], keys.total)
        self.queries, self.keys = Buffer("all_queries", queries), Buffer("all_keys", keys)
        self.normed_heads = Buffer("normed_heads", queries.total)
        self._read = query.mine, key.mine

    def _project_qkv(self, step: ForwardPass, cache: list[Tensor]) -> None:
        kernels, x, heads = step.kernels, step.x, self.heads
        widths = [count * heads.size for count in (heads.queries, *[heads.key_values] * 2)]
        queries, keys, values = x[self.qkv].split_with_sizes(widths, dim=1)
        for weights, norm, buffer, mine, out in (
            (self.query_weights, self.query_norm, self.queries, self._read[0], queries),
            (self.key_weights, self.key_norm, self.keys, self._read[1], keys),
        ):
            projected = x.sharded(buffer)
            normed = x[self.normed_heads][:, : projected.split.total]
            kernels.linear(step.normed, weights, projected.mine)
            step.group.all_gather(projected)
            kernels.norm(projected.whole, norm, normed)
            kernels.norm(normed[:, mine], None, out)
        kernels.linear(step.normed, self.value_weights, values)
