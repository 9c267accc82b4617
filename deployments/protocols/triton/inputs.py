"""The inputs of the text model, `ensemble`, however they travel."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, TypeAdapter

from lockstep.deployments.frontend.errors import naming_the_field
from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.engine.errors import RequestError
from lockstep.engine.json_reading import parse_json
from lockstep.engine.request import MAX_BIASES, BeamWidth, LengthPenalty, SamplingParams
from lockstep.engine.text.grammars import ebnf_grammar, json_grammar, regex_grammar

_OLDER_NAMES = {"min_tokens": "min_length", "seed": "random_seed"}
_NO_END = (-1, 2**32 - 1)  # the oldest clients' integers have no sign
_SPELLINGS = {
    "stop": "stop_words",
    "stop_token_ids": "end_id",
    "ignore_eos": "end_id",
    "logit_bias": "embedding_bias_weights",
}
_GUIDE = "guided_decoding_guide"
_SCHEMA = TypeAdapter(dict[str, Any])
_GRAMMARS: dict[str, Callable[[str], str]] = {
    "json": lambda _: json_grammar({"type": "object"}),
    "json_schema": lambda guide: json_grammar(_schema_in(guide)),
    "regex": regex_grammar,
    "ebnf_grammar": ebnf_grammar,
}
_UNSUPPORTED = (
    "decoder_text_input",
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


def _schema_in(guide: str) -> dict[str, Any]:
    try:
        schema = parse_json(guide.encode())
    except ValueError as error:
        raise RequestError(f"{_GUIDE}: invalid JSON: {error}", _GUIDE) from error
    return _SCHEMA.validate_python(schema)


def _listed(value: Any) -> Any:
    """The value as a list. One element comes as a scalar, and an empty word means none."""
    return [item for item in (value if isinstance(value, list) else [value]) if item != ""]


Words = Annotated[list[str], Field(max_length=MAX_BIASES, fail_fast=True), BeforeValidator(_listed)]
Weights = Annotated[
    list[float], Field(max_length=MAX_BIASES, fail_fast=True), BeforeValidator(_listed)
]


class Inputs(BaseModel):
    """One row of inputs, under TensorRT-LLM's names."""

    text_input: str
    max_tokens: int
    stop_words: Words = []
    bad_words: Words = []
    end_id: int | None = None
    pad_id: int | None = None  # nothing is padded
    top_k: int = 0
    top_p: float = 0
    min_p: float | None = None
    temperature: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    min_tokens: int | None = None
    min_length: int | None = None
    seed: int | None = None
    random_seed: int | None = None
    embedding_bias_words: Words = []
    embedding_bias_weights: Weights = []
    num_return_sequences: int = Field(1, ge=1, le=128)
    beam_width: BeamWidth = 1
    length_penalty: LengthPenalty = 0
    guided_decoding_guide_type: Literal["", "json", "json_schema", "regex", "ebnf_grammar"] = ""
    guided_decoding_guide: str = ""
    stream: bool = False
    exclude_input_in_output: bool = False
    return_log_probs: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False

    @classmethod
    def parse(cls, values: dict[str, Any]) -> "Inputs":
        single = {
            name: value[0] if isinstance(value, list) and len(value) == 1 else value
            for name, value in values.items()
            if name in INPUT_NAMES
        }
        if asked := [name for name in _UNSUPPORTED if single.get(name)]:
            raise RequestError(f"{asked[0]} is not supported", asked[0])
        with naming_the_field():
            return cls.model_validate(single)

    @property
    def sequences(self) -> int:
        """How many to return: every beam, unless a number above one is asked for."""
        return self.num_return_sequences if self.num_return_sequences > 1 else self.beam_width

    @property
    def repeated_input(self) -> str:
        """What each sequence's text begins with."""
        return "" if self.stream or self.exclude_input_in_output else self.text_input

    @property
    def spellings(self) -> dict[str, str]:
        """What this caller calls the engine's settings."""
        return _SPELLINGS | self._older_names_used

    @property
    def _older_names_used(self) -> dict[str, str]:
        return {new: old for new, old in _OLDER_NAMES.items() if getattr(self, old) is not None}

    def params(self, model: ServedModel) -> SamplingParams:
        is_greedy = not (self.top_k or self.top_p or self.min_p) and self.temperature is None
        same = {"max_tokens", "min_tokens", "seed", "bad_words", "temperature", "top_k", "min_p"}
        same |= {"repetition_penalty", "presence_penalty", "frequency_penalty"}
        settings = self.model_dump(include=same, exclude_none=True, exclude_unset=True)
        if "top_p" in self.model_fields_set:
            settings["top_p"] = self.top_p or 1
        for new, old in self._older_names_used.items():
            value = getattr(self, old)
            if settings.setdefault(new, value) != value:
                raise RequestError(f"{new} and {old} differ: send one of them")
        settings |= {
            "beam_width": self.beam_width,
            "length_penalty": self.length_penalty,
            "stop": self.stop_words,
            "include_stop_str_in_output": True,
            "ignore_eos": self.end_id in _NO_END,
            "stop_token_ids": [] if self.end_id in (None, *_NO_END) else [self.end_id],
            "logit_bias": self._biases(model),
            "logprobs": 0 if self.return_log_probs else None,
            "grammar": self._grammar(),
        }
        if settings["grammar"] and settings.get("min_tokens") == 1:  # Triton's default
            settings["min_tokens"] = 0
        return model.params(settings | ({"temperature": 0} if is_greedy else {}))

    def _grammar(self) -> str | None:
        kind, guide = self.guided_decoding_guide_type, self.guided_decoding_guide
        if bool(guide) != (kind not in ("", "json")):
            raise RequestError(
                "guided_decoding_guide goes with a guided_decoding_guide_type of json_schema, "
                "regex or ebnf_grammar, and only with those",
                _GUIDE,
            )
        with naming_the_field({"": _GUIDE, "grammar": _GUIDE}):
            return _GRAMMARS[kind](guide) if kind else None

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


INPUT_NAMES = {*Inputs.model_fields, *_UNSUPPORTED}
