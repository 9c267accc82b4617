"""The second stage: each Triton kernel against the PyTorch reference, and against its own bits."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from lockstep.cli.doctor.gpu.sizes import Checks, Sizes, require
from lockstep.engine.devices.choice import choose_kernels, open_device
from lockstep.engine.loading.precision import AT_LOAD
from lockstep.kernels import harness
from lockstep.kernels.harness import Weights
from lockstep.kernels.interface import FP8_CACHE, Kernels
from lockstep.kernels.layout import MXFP4, NVFP4, Heads, RecurrentHeads
from lockstep.kernels.operands import Norm
from lockstep.kernels.reference import ReferenceKernels
from lockstep.kernels.rounding import round_to_nearest

ENCODINGS = ("16-bit", "int8", "int4", "fp8")
_SCHEMES = AT_LOAD | {"mxfp4": MXFP4, "nvfp4": NVFP4}
_REFERENCE = ReferenceKernels()


def run(sizes: Sizes) -> Checks:
    suite = _Suite(sizes, kernels_of(sizes))
    for encoding in *ENCODINGS, "mxfp4", "nvfp4":
        yield f"matmul, {encoding}", partial(suite.matmul, encoding)
    yield "matmul, rank-major", suite.rank_major
    yield "embedding and norm", suite.embedding_and_norm
    grouped = Heads(queries=4, key_values=1, size=128, group_size=4)
    yield "attention", partial(suite.attention, grouped)
    yield "attention, int8 cache", partial(suite.attention, grouped, torch.int8)
    yield "attention, a window", partial(suite.attention, replace(grouped, size=64, window=600))
    yield "attention, fp8 cache", partial(suite.attention, grouped, FP8_CACHE)
    yield "attention, wide heads", partial(suite.attention, replace(grouped, size=512, softcap=50))
    yield "latent attention", suite.latent_attention
    yield "the gated delta rule", partial(suite.linear_attention, is_mamba=False)
    yield "Mamba-2", partial(suite.linear_attention, is_mamba=True)
    yield "experts", suite.experts
    yield "sampling", suite.sampling
    yield "penalties and log-probabilities", suite.penalties

    halves = replace(sizes, engine=sizes.engine.model_copy(update={"dtype": "float16"}))
    if halves != sizes:
        suite = _Suite(halves, kernels_of(halves))
        yield "matmul, float16", partial(suite.matmul, "16-bit")
        yield "attention, float16", partial(suite.attention, grouped)


def kernels_of(sizes: Sizes) -> Kernels:
    """The back end to check. It also seeds the inputs, so that every machine has the same."""
    torch.manual_seed(0)
    return choose_kernels(sizes.engine, open_device(sizes.engine, 0, 1), torch.bfloat16)


def random_weights(encoding: str, outputs: int, inputs: int, like: Tensor) -> Weights:
    """Random weights on the device of `like`, and if not quantised, of its type."""
    weights = (torch.randn(outputs, inputs, device=like.device) * inputs**-0.5).to(like.dtype)
    scheme = _SCHEMES.get(encoding)
    return round_to_nearest(weights, scheme, like.device) if scheme else weights


def require_close(ours: Tensor, theirs: Tensor, dtype: torch.dtype) -> float:
    """Compare with the reference.

    To within four roundings of `dtype`, on values of about 1. Returns the largest error.
    """
    rounding = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(ours.float(), theirs.float(), rtol=rounding, atol=rounding)
    return float((ours.float() - theirs.float()).abs().max())


@dataclass(frozen=True)
class _Suite:
    sizes: Sizes
    kernels: Kernels

    def matmul(self, encoding: str) -> float:
        x = self._random(70, 600)
        weights = [random_weights(encoding, 72, 600, x) for _ in range(2)]
        whole = harness.matmuls(self.kernels, x, *weights)
        few = harness.matmuls(self.kernels, x[:3], *weights)
        require(torch.equal(few, whole[:3]), "a row's bits depend on the other rows")
        return self._require_close(whole, harness.matmuls(_REFERENCE, x, *weights))

    def rank_major(self) -> None:
        kernels = self.kernels
        weights = kernels.pack([self._random(64, 640)])
        for rows in (2, 70):
            x = self._random(rows, 640).to(kernels.device)
            sums = torch.zeros(2, rows, 64, device=kernels.device)
            kernels.add_linear(x, weights, sums[0])
            kernels.add_linear(harness.rank_major(x, ranks=3, share=256), weights, sums[1])
            require(torch.equal(*sums), "the bits depend on how ranks divide the inputs")

    def embedding_and_norm(self) -> float:
        table, gain = self._random(5, 1100), torch.rand(1100)

        def normed(path: Kernels, stream: Tensor) -> Tensor:
            tokens = torch.tensor([4, 0, 2], dtype=torch.int32, device=path.device)
            stream, out = stream.to(path.device), table.new_empty(3, 1100, device=path.device)
            path.embed(tokens, path.pack([table]), 0, stream)
            path.norm(stream, Norm(gain.to(path.device), 1e-5), out)
            return out.cpu()

        ours = normed(self.kernels, self._random(3, 1100))
        divided = normed(self.kernels, harness.rank_major(self._random(3, 1100), 4, 288))
        require(torch.equal(divided, ours), "the bits depend on how ranks divide the stream")
        return self._require_close(ours, normed(_REFERENCE, self._random(3, 1100)))

    def attention(self, heads: Heads, cache_type: torch.dtype | None = None) -> float:
        cache_type = cache_type or self.kernels.activation_type
        attend = partial(harness.attend_in_chunks, heads=heads, cache_type=cache_type)
        return self._in_any_chunks(attend, heads.qkv_width)

    def latent_attention(self) -> float:
        heads, dtype = Heads(4, 1, 512, group_size=4, scale=0.05), self.kernels.activation_type
        attend = partial(
            harness.attend_latent_in_chunks, heads=heads, rope_size=64, cache_type=dtype
        )
        return self._in_any_chunks(attend, 5 * (512 + 64))

    def linear_attention(self, is_mamba: bool) -> float:
        heads = RecurrentHeads(keys=1, values=1, key_size=128, value_size=16, group_size=1)
        recur = partial(harness.recur_in_chunks, heads=heads, is_mamba=is_mamba)
        return self._in_any_chunks(recur, heads.qkv_width + 2)

    def experts(self) -> float:
        count = self.sizes.experts
        x, weights = self._random(40, 600), list(self._random(count, 24, 600) / 25)
        scores = torch.randn(len(x), count)
        (chosen, _), (expected, _) = routings = [
            harness.route(path, scores, 4) for path in (self.kernels, _REFERENCE)
        ]
        torch.testing.assert_close(*routings)
        together = harness.expert_matmuls(self.kernels, x, weights, chosen)
        alone = harness.expert_matmuls(self.kernels, x[:1], weights, chosen[:1])
        require(torch.equal(alone, together[:4]), "a row's bits depend on the other rows")
        theirs = harness.expert_matmuls(_REFERENCE, x, weights, expected)
        return self._require_close(together, theirs)

    def sampling(self) -> None:
        paths, vocabulary = (self.kernels, _REFERENCE), self.sizes.vocabulary
        logits, table = harness.mixed_settings(40, vocabulary)
        masks = torch.randint(-(2**31), 2**31, (2, -(-vocabulary // 32)), dtype=torch.int32)
        ours, theirs = (harness.masked(path, logits, [5, 1], masks) for path in paths)
        require(torch.equal(ours, theirs), "a bitmask bans other tokens than the reference")
        drawn, expected = (harness.draw(path, theirs, table).tolist() for path in paths)
        require(drawn == expected, f"it drew {drawn}, and the reference {expected}")

    def penalties(self) -> None:
        vocabulary, tokens = self.sizes.vocabulary, self.sizes.tokens
        settings = {"repetition_penalty": 1.1, "presence_penalty": 0.3, "frequency_penalty": 0.1}
        history = torch.randint(vocabulary, (2, tokens))
        table = harness.table_of(2, tokens, history=history, prompt_length=tokens // 2, **settings)
        logits, places = torch.randn(2, vocabulary), torch.tensor([[1, 0], [3, tokens - 1]]).int()

        def penalised(path: Kernels) -> tuple[Tensor, Tensor]:
            scores, (slots, positions) = logits.to(path.device, copy=True), places.to(path.device)
            path.penalise(scores, slots, positions, harness.moved(table, path.device))
            path.log_sum_exp(scores, sums := scores.new_empty(2))
            return scores.cpu(), sums.cpu()

        torch.testing.assert_close(penalised(self.kernels), penalised(_REFERENCE))

    def _in_any_chunks(self, operation: Callable[..., Tensor], width: int) -> float:
        tokens = self.sizes.tokens
        run = partial(operation, sequences=[self._random(length, width) for length in (3, tokens)])
        whole = run(self.kernels, chunk=tokens)
        for chunk in (1, 23):
            is_same = torch.equal(run(self.kernels, chunk=chunk), whole)
            require(is_same, f"chunks of {chunk} give other bits than one prefill")
        return self._require_close(whole, run(_REFERENCE, chunk=tokens))

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.kernels.activation_type)

    def _require_close(self, ours: Tensor, theirs: Tensor) -> float:
        return require_close(ours, theirs, self.kernels.activation_type)
