"""A mixture of experts. Every rank routes, and has a part of every expert, or some whole ones."""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lockstep.engine.checkpoint.tensors import ALL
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
        self.held, part = shard.experts(spec.experts)
        self.columns = shard.columns(loader.hidden_size).mine if shard.has_whole_experts else ALL
        width = part.columns(loader.hidden_size).width
        self.results = Buffer("expert_results", width, rows_per_token=choices)
        if not self.held:
            self.zeros = Buffer("no_expert_results", width, rows_per_token=choices)
            return
        self.up, self.down = (
            kernels.compact(
                replace(loader, shard=part).experts(self.held, partial(it, spec.expert))
            )
            for it in (load_up, load_down)
        )
        columns = part.columns(spec.expert.size)
        self.expanded = Buffer("expert_expanded", columns, rows_per_token=choices)

    def forward(self, step: ForwardPass, cache: list[Tensor]) -> Branch:
        x, routing = step.x, self._route(step)
        if self.held:
            self._run_experts(step, routing)
        else:
            step.kernels.norm(x[self.zeros], None, x[self.results])
        if step.shard.has_whole_experts:
            step.group.all_reduce(x[self.results])  # exact: for each choice, one rank has no zeros
        result = ExpertSum(x[self.results][:, self.columns], routing)
        if not (self.out_of_latent and self.latent_sum):
            return result
        result.write(step, x.sharded(self.latent_sum).mine, adds=False)
        return Projection(x.sharded(self.latent_sum), self.out_of_latent)

    def _run_experts(self, step: ForwardPass, routing: Routing) -> None:
        kernels, x, expert, inputs = step.kernels, step.x, self.spec.expert, step.normed
        if step.shard.has_whole_experts:
            routing = kernels.keep_experts(routing, self.held)
        routing = kernels.group_by_expert(routing, len(self.held))
        if self.into_latent and self.latent_inputs:
            kernels.linear(inputs, self.into_latent, inputs := x[self.latent_inputs])
        expanded, is_gated = x.sharded(self.expanded), expert.gate is not None
        kernels.expert_linear(inputs, self.up, routing, expanded.mine, expert.activation, is_gated)
        if not step.shard.has_whole_experts:
            step.group.all_gather(expanded)
        kernels.expert_linear(expanded.whole, self.down, routing, x[self.results])

    def _route(self, step: ForwardPass) -> Routing:
        kernels, x, inputs = step.kernels, step.x, step.normed
        if self.router_inputs:
            kernels.norm(step.hidden.whole, self.router_norm, inputs := x[self.router_inputs])
        kernels.linear(inputs, self.router_weights, x[self.scores])
        routing = Routing(x[self.chosen], x[self.weights])
        kernels.route(x[self.scores], routing, self.router)
        return routing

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
