"""A mixture of experts. Every rank routes, and has some of the columns of every expert."""

from functools import partial

import torch
from torch import Tensor

from lockstep.engine.families.blocks import MoESpec
from lockstep.engine.loading.loader import WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.block import Block, ForwardPass
from lockstep.engine.model.layers.mlp import load_down, load_up
from lockstep.kernels.operands import Routing


class MoE(Block):
    def __init__(self, spec: MoESpec, loader: WeightLoader) -> None:
        kernels, shard, choices = loader.kernels, loader.shard, spec.experts_per_token
        self.spec = spec
        router = loader.reader.matrix(spec.router, (spec.experts, loader.hidden_size))
        self.router = kernels.pack([router])
        self.up = kernels.compact(loader.experts(spec.experts, partial(load_up, spec.expert)))
        self.down = kernels.compact(loader.experts(spec.experts, partial(load_down, spec.expert)))
        self.scores = Buffer("router_scores", spec.experts, torch.float32)
        self.chosen = Buffer("chosen_experts", choices, torch.int32)
        self.weights = Buffer("expert_weights", choices, torch.float32)
        columns, width = shard.columns(spec.expert.size), shard.columns(loader.hidden_size).width
        self.expanded = Buffer("expert_expanded", columns, rows_per_token=choices)
        self.results = Buffer("expert_results", width, rows_per_token=choices)

    def forward(self, step: ForwardPass, cache: list[Tensor]) -> None:
        kernels, x, activation = step.kernels, step.x, self.spec.expert.activation
        routing, expanded = Routing(x[self.chosen], x[self.weights]), x.sharded(self.expanded)
        kernels.linear(step.normed, self.router, x[self.scores])
        kernels.route(x[self.scores], routing)
        routing = kernels.group_by_expert(routing, self.spec.experts)
        kernels.expert_linear(step.normed, self.up, routing, expanded.mine, activation)
        step.group.all_gather(expanded)
        kernels.expert_linear(expanded.whole, self.down, routing, x[self.results], gate=None)
        kernels.add_experts(x[self.results], routing, step.hidden.mine)
