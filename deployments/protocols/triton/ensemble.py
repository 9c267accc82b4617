"""Runs the text model, `ensemble`, and names its outputs."""

from array import array
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.frontend.replies import require_text_within_limit, whole_replies
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.pacing import offload, paced
from lockstep.deployments.protocols.triton.inputs import Inputs
from lockstep.engine.request import Request
from lockstep.engine.text.reply import Delta

Outputs = dict[str, list[Any]]  # by name, an entry for each sequence


class Inference:
    """One run of the text model on a batch of rows, each of which has as many sequences."""

    def __init__(self, model: ServedModel, batch: list[Inputs], requests: list[Request]) -> None:
        self._batch = batch
        self._per_row = batch[0].sequences
        self._unfinished = len(requests)
        self._generation = model.generate(requests)

    @classmethod
    async def prepare(cls, model: ServedModel, batch: list[Inputs]) -> "Inference":
        repeated = sum(len(row.repeated_input) * row.sequences for row in batch)
        require_text_within_limit(repeated, "text_input")
        requests = []
        for row in batch:
            with naming_the_field(row.spellings):
                prompt = await model.encode(row.text_input, "text_input", must_fit=True)
                is_slow = row.guided_decoding_guide or row.embedding_bias_words
                params = await offload(partial(row.params, model), bool(is_slow))
                requests += [Request(prompt, params, choice) for choice in range(row.sequences)]
                model.check(requests[-1], "text_input")
            await model.check_grammar(params, "guided_decoding_guide")
        return cls(model, batch, await model.number_repeats(requests))

    @property
    def is_over(self) -> bool:
        """Whether `stream` has yielded its last."""
        return not self._unfinished

    async def whole(self) -> Outputs:
        return await self._outputs(dict(enumerate(await whole_replies(self._generation))))

    async def stream(self) -> AsyncGenerator[list[Outputs]]:
        """Yield what is due: a piece of a sequence, a whole one, or a row's beams."""
        held: dict[int, Delta] = {}
        async with aclosing(self._generation.stream()) as stream:
            async for deltas in stream:
                responses = []
                async for index, delta in paced(deltas.items()):
                    held.setdefault(index, Delta()).extend(delta)
                    self._unfinished -= bool(delta.finish_reason)
                    if due := self._due(index, held):
                        responses.append(
                            await self._outputs({each: held.pop(each) for each in due})
                        )
                if responses:
                    yield responses

    def _due(self, index: int, held: dict[int, Delta]) -> list[int]:
        row, place = divmod(index, self._per_row)
        if self._batch[row].beam_width == 1:
            return [index] if self._batch[row].stream or held[index].finish_reason else []
        beams = list(range(index - place, index - place + self._per_row))
        return beams if all(each in held and held[each].finish_reason for each in beams) else []

    async def _outputs(self, deltas: dict[int, Delta]) -> Outputs:
        outputs: Outputs = {}
        async for index, delta in paced(deltas.items()):
            row, place = divmod(index, self._per_row)
            inputs, reply = self._batch[row], self._generation.replies[index]
            values: dict[str, Any] = {
                "text_output": inputs.repeated_input + delta.text,
                "batch_index": row,
                "sequence_index": place,
                "seed": reply.request.params.seed,
            }
            if any(each.return_log_probs for each in self._batch):
                logprobs = array("d", (logprob or 0.0 for logprob in delta.tokens.logprobs()))
                values |= {"output_log_probs": logprobs, "cum_log_probs": reply.logprob}
            if any(each.return_num_input_tokens for each in self._batch):
                values["num_input_tokens"] = len(reply.request.prompt)
            if any(each.return_num_output_tokens for each in self._batch):
                values["num_output_tokens"] = len(delta.tokens)
            for name, value in values.items():
                outputs.setdefault(name, []).append(value)
        return outputs
