"""The text model, `ensemble`: its inputs and outputs, however they travel."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field

from lockstep.deployments.http import naming_the_field
from lockstep.deployments.served_model import ServedModel
from lockstep.engine.errors import RequestError
from lockstep.engine.request import MAX_BIASES, Request, SamplingParams, number_repeats
from lockstep.engine.text.reply import Delta

Outputs = dict[str, list[Any]]  # by name, an entry for each sequence

_SPELLINGS = {
    "stop": "stop_words",
    "stop_token_ids": "end_id",
    "logit_bias": "embedding_bias_weights",
}
_UNSUPPORTED = (
    "decoder_text_input",
    "guided_decoding_guide",
    "guided_decoding_guide_type",
    "lora_config",
    "lora_task_id",
    "lora_weights",
    "prompt_embedding_table",
    "prompt_table_extra_id",
    "prompt_vocab_size",
    "return_context_logits",
    "return_generation_logits",
    "return_kv_cache_reuse_stats",
    "return_perf_metrics",
)


def _listed(value: Any) -> Any:
    """One element comes as a scalar, and an empty word means none."""
    return [item for item in (value if isinstance(value, list) else [value]) if item != ""]


Words = Annotated[list[str], Field(max_length=MAX_BIASES, fail_fast=True), BeforeValidator(_listed)]
Weights = Annotated[
    list[float], Field(max_length=MAX_BIASES, fail_fast=True), BeforeValidator(_listed)
]


class Inputs(BaseModel):
    text_input: str
    max_tokens: int
    stop_words: Words = []
    bad_words: Words = []
    end_id: int | None = None
    pad_id: int | None = None  # nothing is padded
    top_k: int = 0
    top_p: float = 0
    temperature: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_tokens: int | None = Field(None, validation_alias=AliasChoices("min_tokens", "min_length"))
    seed: int | None = Field(None, validation_alias=AliasChoices("seed", "random_seed"))
    embedding_bias_words: Words = []
    embedding_bias_weights: Weights = []
    num_return_sequences: int = Field(1, ge=1, le=128)
    beam_width: Literal[1] = 1
    length_penalty: float = 0  # it ranks beams, and one beam needs no ranking
    stream: bool = False
    exclude_input_in_output: bool = False
    return_log_probs: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False

    @classmethod
    def parse(cls, values: dict[str, Any]) -> "Inputs":
        if asked := [name for name in _UNSUPPORTED if values.get(name)]:
            raise RequestError(f"{asked[0]} is not supported", asked[0])
        single = {
            name: value[0] if isinstance(value, list) and len(value) == 1 else value
            for name, value in values.items()
            if name in INPUT_NAMES
        }
        with naming_the_field():
            return cls.model_validate(single)

    def params(self, model: ServedModel) -> SamplingParams:
        is_greedy = not self.top_k and not self.top_p and self.temperature is None
        same = {"max_tokens", "min_tokens", "seed", "bad_words", "temperature"}
        same |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        settings = self.model_dump(include=same, exclude_none=True) | {
            "top_k": self.top_k,
            "top_p": self.top_p or 1,
            "stop": self.stop_words,
            "include_stop_str_in_output": True,
            "ignore_eos": self.end_id == -1,
            "stop_token_ids": [] if self.end_id in (None, -1) else [self.end_id],
            "logit_bias": self._biases(model),
            "logprobs": 0 if self.return_log_probs else None,
        }
        return model.params(settings | ({"temperature": 0} if is_greedy else {}))

    def _biases(self, model: ServedModel) -> dict[int, float]:
        words, weights = self.embedding_bias_words, self.embedding_bias_weights
        if len(words) != len(weights) or sum(map(len, words)) > 16 * MAX_BIASES:
            raise RequestError(
                "embedding_bias_words needs short words, each with one weight",
                "embedding_bias_words",
            )
        return {
            token: weight
            for word, weight in zip(words, weights, strict=True)
            for token in model.tokenizer.encode(word, add_special_tokens=False)
        }


INPUT_NAMES = {*Inputs.model_fields, "min_length", "random_seed", *_UNSUPPORTED}


class Inference:
    """The sequences of a batch of inputs, in order."""

    def __init__(self, model: ServedModel, inputs: list[Inputs], requests: list[Request]) -> None:
        self._inputs = inputs
        self._generation = model.generate(number_repeats(requests))

    @classmethod
    async def prepare(cls, model: ServedModel, batch: list[Inputs]) -> "Inference":
        inputs, requests = [], []
        for row in batch:
            with naming_the_field(_SPELLINGS):
                prompt = await model.prompter.from_text(
                    row.text_input, None, model.limits.max_model_len, "text_input"
                )
                model.check(request := Request(prompt, row.params(model)), "text_input")
            inputs += [row] * row.num_return_sequences
            requests += [request] * row.num_return_sequences
        return cls(model, inputs, requests)

    async def whole(self) -> Outputs:
        return self._outputs(dict(enumerate(await self._generation.complete())), with_input=True)

    async def stream(self) -> AsyncGenerator[list[Outputs]]:
        async with aclosing(self._generation.stream()) as stream:
            async for deltas in stream:
                yield [
                    self._outputs({index: delta}, with_input=False)
                    for index, delta in deltas.items()
                ]

    def _outputs(self, deltas: dict[int, Delta], with_input: bool) -> Outputs:
        outputs: Outputs = {}
        for index, delta in deltas.items():
            inputs, reply = self._inputs[index], self._generation.replies[index]
            prompt = inputs.text_input if with_input and not inputs.exclude_input_in_output else ""
            values: dict[str, Any] = {
                "text_output": prompt + delta.text,
                "sequence_index": reply.request.choice,
                "seed": reply.request.params.seed,
            }
            if any(each.return_log_probs for each in self._inputs):
                logprobs = [token.logprob or 0.0 for token, _ in delta.tokens]
                values |= {"output_log_probs": logprobs, "cum_log_probs": reply.logprob}
            if any(each.return_num_input_tokens for each in self._inputs):
                values["num_input_tokens"] = len(reply.request.prompt)
            if any(each.return_num_output_tokens for each in self._inputs):
                values["num_output_tokens"] = len(delta.tokens)
            for name, value in values.items():
                outputs.setdefault(name, []).append(value)
        return outputs
