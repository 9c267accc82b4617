"""A mixture of experts. Every rank routes, and has some of the columns of every expert."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from lockstep.engine.families.blocks.feed_forward import MoESpec
from lockstep.engine.loading.loader import Part, WeightLoader
from lockstep.engine.model.activations import Buffer
from lockstep.engine.model.layers.block import Block, Branch, ForwardPass, Projection
from lockstep.engine.model.layers.mlp import load_down, load_up
from lockstep.kernels.operands import Router, Routing


@dataclass(frozen=True)
class ExpertSum(Branch):
    results: Tensor  # [tokens * choices, this rank's columns]
    routing: Routing

    def write(self, step: ForwardPass, out: Tensor, adds: bool) -> None:
        step.kernels.sum_experts(self.results, self.routing, out, adds)


class MoE(Block):
    def __init__(self, spec: MoESpec, loader: WeightLoader) -> None:
        kernels, shard, choices = loader.kernels, loader.shard, spec.experts_per_token
        self.spec = spec
        self._load_router(spec, loader)
        self.into_latent = self.out_of_latent = self.latent_inputs = self.latent_sum = None
        if latent := spec.latent:
            columns = shard.columns(latent.size)
            self.into_latent = kernels.compact(loader.fused([Part(latent.down, latent.size)]))
            self.out_of_latent = kernels.compact(loader.into_residual(latent.up, columns))
            self.latent_inputs = Buffer("expert_inputs", latent.size)
            self.latent_sum = Buffer("expert_sum", columns)
            loader = loader.of_width(latent.size)
        self.up = kernels.compact(loader.experts(spec.experts, partial(load_up, spec.expert)))
        self.down = kernels.compact(loader.experts(spec.experts, partial(load_down, spec.expert)))
        columns, width = shard.columns(spec.expert.size), shard.columns(loader.hidden_size).width
        self.expanded = Buffer("expert_expanded", columns, rows_per_token=choices)
        self.results = Buffer("expert_results", width, rows_per_token=choices)

    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch:
        kernels, x, expert, inputs = step.kernels, step.x, self.spec.expert, step.normed
        routing, expanded = self._route(step), x.sharded(self.expanded)
        if self.into_latent and self.latent_inputs:
            kernels.linear(inputs, self.into_latent, inputs := x[self.latent_inputs])
        is_gated = expert.gate is not None
        kernels.expert_linear(inputs, self.up, routing, expanded.mine, expert.activation, is_gated)
        step.group.all_gather(expanded)
        kernels.expert_linear(expanded.whole, self.down, routing, x[self.results])
        result = ExpertSum(x[self.results], routing)
        if not (self.out_of_latent and self.latent_sum):
            return result
        result.write(step, x.sharded(self.latent_sum).mine, adds=False)
        return Projection(x.sharded(self.latent_sum), self.out_of_latent)

    def _route(self, step: ForwardPass) -> Routing:
        kernels, x, inputs = step.kernels, step.x, step.normed
        if self.router_inputs:
            kernels.norm(step.hidden.whole, self.router_norm, inputs := x[self.router_inputs])
        kernels.linear(inputs, self.router_weights, x[self.scores])
        routing = Routing(x[self.chosen], x[self.weights])
        kernels.route(x[self.scores], routing, self.router)
        return kernels.group_by_expert(routing, self.spec.experts)

    def _load_router(self, spec: MoESpec, loader: WeightLoader) -> None:
        router, count = spec.router, spec.experts
        scales = torch.full((count,), router.scale, device=loader.kernels.device)
        if router.expert_scales:
            scales *= loader.vector(router.expert_scales, count)
        self.router = Router(
            is_sigmoid=router.choice_bias is not None,
            renormalises=router.renormalises,
            bias=loader.vector(router.choice_bias, count) if router.choice_bias else None,
            scales=scales,
            groups=router.groups,
            chosen_groups=router.chosen_groups,
        )
        self.router_weights = loader.fused([Part(router.stored, count)], router.has_bias, False)
        self.router_norm = loader.norm(router.norm) if router.norm else None
        self.router_inputs = Buffer("router_inputs", loader.hidden_size) if router.norm else None
        self.scores = Buffer("router_scores", count, torch.float32)
        self.chosen = Buffer("chosen_experts", spec.experts_per_token, torch.int32)
        self.weights = Buffer("expert_weights", spec.experts_per_token, torch.float32)
