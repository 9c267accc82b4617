"""Chooses tokens and reports log-probabilities, for every caller, with each request's own settings.

Nothing here remembers a draw. The noise is a function of the seed, the prompt, the choice, the
position and the token, and penalties are counted afresh from the tokens so far. A request
therefore gets the same tokens whatever runs beside it, and wherever it resumes.
"""

import time
import weakref
from array import array
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from hashlib import blake2b
from itertools import groupby
from operator import itemgetter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from lockstep.engine.devices import host
from lockstep.engine.devices.device import Device
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.sampling.output import Ranking, SamplerOutput, rows_with_logprobs
from lockstep.engine.sampling.token_masks import Bitmask, CompiledRules, Rules, TokenMasks
from lockstep.engine.scheduling.step import Chunk
from lockstep.engine.text.grammars import Constraint
from lockstep.engine.text.tokenizer import Tokenizer
from lockstep.kernels.interface import NO_TOKEN, Kernels
from lockstep.kernels.operands import SamplingTable

_Place = tuple[int, int]  # a slot, and the position of the token to draw

_MOST_MASK_THREADS = 8
_COPIED_SETTINGS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)


class _Prepared(NamedTuple):
    rules: CompiledRules
    biased_tokens: NDArray[np.int32]
    biases: NDArray[np.float32]


class _Filled(NamedTuple):
    masks: dict[_Place, Bitmask | Exception]
    began: float  # once the device had given the last tokens


class Masks:
    """A step's token masks, which another thread fills."""

    def __init__(self, filling: Future[_Filled] | None = None) -> None:
        self.waited_s = 0.0  # for that thread, and not for the device
        self._filling = filling

    def of(self, chunk: Chunk) -> Bitmask | None:
        """A draw's mask, once it is filled. A draw that may take any token has none."""
        if self._filling is None:
            return None
        asked = time.perf_counter()
        masks, began = self._filling.result()
        self.waited_s += time.perf_counter() - max(asked, began)
        if isinstance(mask := masks.get(_place(chunk)), Exception):
            raise mask
        return mask

    def is_void(self, draw: Chunk) -> bool:
        """Whether it follows draft tokens after which no mask could be made."""
        return bool(draw.drafted and draw.request.params.reads_reply) and self.of(draw) is None


class Sampler:
    """Holds each slot's settings and tokens on the device, and draws from logits."""

    def __init__(
        self,
        kernels: Kernels,
        device: Device,
        limits: ModelLimits,
        slots: int,
        tokenizer: Tokenizer,
    ) -> None:
        """Ids past the tokenizer's pad the model's vocabulary. They have no text to be drawn."""
        self.table = SamplingTable.allocate(slots, limits.max_model_len, kernels.device)
        self.tokenizer = tokenizer
        self._kernels = kernels
        self._device = device
        self._limits = limits
        self._token_count = min(tokenizer.token_count, limits.vocabulary_size)
        self._prepared: dict[int, _Prepared] = {}  # by the identity of settings that are alive
        self._biases: dict[int, tuple[Tensor, Tensor]] = {}  # by slot: tokens, and what they gain
        self._rules: dict[int, Rules] = {}  # by slot
        # On a CPU, the forward pass has a use for every core.
        threads = 1 if device.torch.type == "cpu" else min(_MOST_MASK_THREADS, host.cores())
        self._masks = TokenMasks(tokenizer, limits, threads)
        self._mask_thread = ThreadPoolExecutor(1, "lockstep-masks", device.activate)
        self.grammars = self._masks.grammars

    @property
    def size_bytes(self) -> int:
        """The history, and at times two copies of the logits."""
        return (
            self.table.history.nbytes
            + 2 * 4 * len(self.table.history) * self._limits.vocabulary_size
        )

    def prepare(self, params: SamplingParams) -> _Prepared:
        """Compile what `params` ask for, on any thread. It is kept for as long as they live."""
        if (prepared := self._prepared.get(id(params))) is None:
            prepared = self._prepared[id(params)] = _Prepared(
                self._masks.compile(params),
                np.fromiter(params.logit_bias.keys(), np.int32),
                np.fromiter(params.logit_bias.values(), np.float32),
            )
            weakref.finalize(params, self._prepared.pop, id(params), None)
        return prepared

    def configure(self, slot: int, request: Request, tokens: NDArray[np.int32]) -> None:
        """Give a slot its request's settings. `tokens` begin with the prompt."""
        params, upload = request.params, self._device.upload
        self._biases.pop(slot, None)
        self._rules.pop(slot, None)
        for name in _COPIED_SETTINGS:
            getattr(self.table, name)[slot].fill_(getattr(params, name))
        self.table.prompt_length[slot].fill_(len(request.prompt))
        self.table.noise_key[slot].fill_(_noise_key(request, tokens[: len(request.prompt)]))
        rules, biased_tokens, biases = self.prepare(params)
        if params.logit_bias:
            self._biases[slot] = upload(biased_tokens), upload(biases, torch.float32)
        self._rules[slot] = Rules(rules, len(request.prompt))

    def new_constraint(self, params: SamplingParams) -> Constraint:
        """A reply's state in its grammar, apart from the one that the masks come from."""
        constraint = Rules(self.prepare(params).rules, 0).constraint
        assert constraint is not None
        return constraint

    def begin_masks(self, chunks: list[Chunk], drafts: Mapping[str, Tensor]) -> Masks:
        """Have another thread fill these draws' masks. Call it before the forward pass is launched.

        A chunk that was planned ahead lacks its reply's last token, which that thread waits for.
        """
        masked = [(chunk, rules) for chunk in chunks if (rules := self._rules_for(chunk))]
        if not masked:
            return Masks()
        late = [chunk for chunk, _ in masked if chunk.lacks_last_token]
        last_tokens = self._last_tokens(late)
        drafted = [
            (it, rules) for it, rules in masked if it.drafted and it.request.params.reads_reply
        ]
        await_drafts = self._device.fence() if drafted else None

        def fill() -> _Filled:
            last, draws = last_tokens(), {}
            if await_drafts:
                await_drafts()
            began = time.perf_counter()
            for chunk, rules in masked:
                if chunk.drafted and chunk.request.params.reads_reply:
                    continue
                reply = array("i", chunk.generated)
                if (token := last.get(chunk.span.slot)) is not None:
                    if token == NO_TOKEN or token in rules.stop_tokens:
                        continue  # the reply has ended, and nobody will read this draw
                    reply.append(token)
                draws[_place(chunk)] = rules, chunk.span.stop, reply
            masks = dict(zip(draws, self._masks.fill(list(draws.values())), strict=True))
            return _Filled(masks | self._masks_after_drafts(drafted, drafts), began)

        return Masks(self._mask_thread.submit(fill))

    def _masks_after_drafts(
        self, draws: list[tuple[Chunk, Rules]], drafts: Mapping[str, Tensor]
    ) -> dict[_Place, Bitmask | Exception]:
        """Past a draft token that breaks a rule, or at which one fails, a draw has no mask."""
        masks: dict[_Place, Bitmask | Exception] = {}
        for rules, own in groupby(draws, key=itemgetter(1)):
            fork = rules.fork()
            for draw, _ in own:
                assumed = drafts[draw.request.id][: draw.drafted].tolist()
                if not 0 <= assumed[-1] < self._token_count:
                    break
                (mask,) = self._masks.fill([(fork, draw.span.stop, [*draw.generated, *assumed])])
                if isinstance(mask, Exception):
                    break
                masks[_place(draw)] = mask
        return masks

    def sample(self, logits: Tensor, chunks: list[Chunk], masks: Masks) -> SamplerOutput:
        """Draw each chunk's next token into its slot's history. `logits` is left as it is."""
        tokens, scores = self._draw(logits, chunks, masks)
        wanted, reported = [chunk.request.params.logprobs for chunk in chunks], None
        if self._limits.logprobs_mode.startswith("processed") and (
            rows := rows_with_logprobs(wanted)
        ):
            own = self._device.upload(rows)
            reported = self._processed(scores[own], tokens[own], [chunks[row] for row in rows])
        return self._output(logits, tokens, wanted, reported)

    def sample_draft(self, logits: Tensor, chunks: list[Chunk]) -> None:
        """Draw from a draft model's logits. With the real draw's noise, the two tend to agree."""
        padded = pad(logits, (0, self._limits.vocabulary_size - logits.shape[1]))  # or cut
        fixed = [chunk for chunk in chunks if not chunk.request.params.reads_reply]
        self._draw(padded, chunks, self.begin_masks(fixed, {}))

    def rank(self, logits: Tensor, chunk: Chunk, masks: Masks) -> Ranking:
        """The candidates for one beam, whose one row is taken alone so that ties fall alike.

        As in transformers, biases and penalties act on log-probabilities here.
        """
        params, download = chunk.request.params, self._device.download
        slots, positions = self._places([chunk])
        normaliser = logits.new_empty(1)
        self._kernels.log_sum_exp(logits, normaliser)
        logprobs = logits - normaliser
        scores = self._adjust(logprobs, [chunk], masks, slots, positions)[0]
        # Enough to fill the search from this beam alone, though some of them would end a reply.
        width, stop_tokens = params.beam_width, self._limits.stop_tokens(params)
        enough = 2 * width + len(stop_tokens)
        scores, ids = scores.topk(min(enough, len(scores)))
        best = SamplerOutput.begin(self._kernels, self._device, logits, ids[:1], [params.logprobs])
        return Ranking(
            download(ids), download(scores), download(logprobs[0, ids]), best, width, stop_tokens
        )

    def score(self, logits: Tensor, chunk: Chunk, positions: range) -> SamplerOutput:
        """The prompt tokens that follow `positions`, with their log-probabilities.

        For a claimed reply, the tokens that would have been drawn there.
        """
        if chunk.request.claimed:
            return self._redraw(logits, chunk, positions)
        tokens = self.table.history[chunk.span.slot, positions.start + 1 : positions.stop + 1]
        wanted = [chunk.request.params.prompt_logprobs] * len(tokens)
        # A copy: by the time it is read, the slot may be another request's.
        return self._output(logits, tokens.clone(), wanted)

    def _output(
        self,
        logits: Tensor,
        tokens: Tensor,
        wanted: list[int | None],
        reported: Tensor | None = None,
    ) -> SamplerOutput:
        normalises = self._limits.logprobs_mode.endswith("logprobs")
        return SamplerOutput.begin(
            self._kernels, self._device, logits, tokens, wanted, reported, normalises
        )

    def _redraw(self, logits: Tensor, chunk: Chunk, positions: range) -> SamplerOutput:
        """Draws after each position as if the reply ended there, and leaves the history alone."""
        draws = [replace(chunk, span=chunk.span._replace(stop=at + 1)) for at in positions]
        claimed, first = array("i", chunk.request.claimed), len(chunk.request.prompt)
        masks: dict[_Place, Bitmask | Exception] = {}
        for draw in draws:
            if rules := self._rules_for(draw):
                (mask,) = self._masks.fill(
                    [(rules, draw.span.stop, claimed[: draw.span.stop - first])]
                )
                # A rule fails only past a token that it forbade, and there no token can match.
                masks[_place(draw)] = self._masks.nothing if isinstance(mask, Exception) else mask
        filled = Future[_Filled]()
        filled.set_result(_Filled(masks, 0))
        tokens, _ = self._draw(logits, draws, Masks(filled), writes_history=False)
        return self._output(logits, tokens, [None] * len(draws))

    def _processed(self, scores: Tensor, tokens: Tensor, chunks: list[Chunk]) -> Tensor:
        """What these tokens were drawn from: `scores`, after temperature and the filters."""
        slots, _ = self._places(chunks)
        temperatures = self.table.temperature[slots, None]
        is_greedy = temperatures == 0
        if any(_has_filters(chunk.request.params) for chunk in chunks):
            floors = scores.new_empty(len(scores))
            self._kernels.cut_off(scores, slots, self.table, floors)
            floors = floors[:, None].minimum(scores.gather(1, tokens.clamp(min=0).long()[:, None]))
            scores = scores.masked_fill((scores < floors) & ~is_greedy, -torch.inf)
        if self._limits.logprobs_mode == "processed_logprobs":  # lest a tiny temperature overflow
            scores = scores - scores.amax(1, keepdim=True) * (~is_greedy & (temperatures != 1))
        return scores / temperatures.masked_fill(is_greedy, 1)

    def _places(self, chunks: list[Chunk]) -> Tensor:
        """`[2, chunks]`: their slots, and their last positions."""
        places = [[chunk.span.slot for chunk in chunks], [chunk.span.stop - 1 for chunk in chunks]]
        return self._device.upload(places)

    def _rules_for(self, chunk: Chunk) -> Rules | None:
        """None if its draw may take any token."""
        rules = self._rules.get(chunk.span.slot)
        return rules if rules and rules.apply_at(chunk.span.stop) else None

    def _last_tokens(self, chunks: list[Chunk]) -> Callable[[], dict[int, int]]:
        """A function that waits for the steps queued so far, and gives these tokens by slot."""
        if not chunks:
            return lambda: {}
        slots, positions = self._places(chunks)
        tokens = self._device.download(self.table.history[slots, positions])
        await_device = self._device.fence()

        def wait() -> dict[int, int]:
            await_device()
            return dict(zip((chunk.span.slot for chunk in chunks), tokens.tolist(), strict=True))

        return wait

    def _draw(
        self, logits: Tensor, chunks: list[Chunk], masks: Masks, writes_history: bool = True
    ) -> tuple[Tensor, Tensor]:
        """The tokens, and the scores that they were drawn from."""
        slots, positions = self._places(chunks)
        tokens = torch.empty_like(slots)
        scores = self._adjust(logits, chunks, masks, slots, positions)
        self._kernels.sample(scores, slots, positions, self.table, tokens)
        if writes_history:
            self.table.history[slots, positions + 1] = tokens
        return tokens, scores

    def _adjust(
        self, logits: Tensor, chunks: list[Chunk], masks: Masks, slots: Tensor, positions: Tensor
    ) -> Tensor:
        """The scores of the tokens that have text: biases, bans, then penalties, on a copy."""
        upload, biases, bitmasks = self._device.upload, {}, {}
        for row, chunk in enumerate(chunks):
            if bias := self._biases.get(chunk.span.slot):
                biases[row] = bias
            if self._rules_for(chunk) and (mask := masks.of(chunk)) is not None:
                bitmasks[row] = mask
        penalised = any(_has_penalties(chunk.request.params) for chunk in chunks)

        scores = logits.clone() if biases or bitmasks or penalised else logits
        drawable = scores[:, : self._token_count]
        for row, bias in biases.items():
            scores[row].index_add_(0, *bias)
        if bitmasks:
            stacked = np.stack(list(bitmasks.values()))
            self._kernels.apply_bitmask(drawable, upload(list(bitmasks)), upload(stacked))
        if penalised:
            self._kernels.penalise(scores, slots, positions, self.table)
        return drawable


def _place(chunk: Chunk) -> _Place:
    return chunk.span.slot, chunk.span.stop


def _has_penalties(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )


def _has_filters(params: SamplingParams) -> bool:
    return params.top_k > 0 or params.top_p < 1 or params.min_p > 0


def _noise_key(request: Request, prompt: NDArray[np.int32]) -> int:
    """The prompt is in it so that prompts which share a seed do not share their luck."""
    identity = f"{request.params.seed}/{request.choice}/".encode() + prompt.tobytes()
    return int.from_bytes(blake2b(identity, digest_size=8).digest(), "little", signed=True)
