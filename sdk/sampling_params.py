"""The settings of `LLM`'s requests, spelled as vLLM spells them. They are checked when used."""

from dataclasses import asdict, dataclass, fields
from typing import Any

from pydantic import ValidationError

from lockstep.engine import request
from lockstep.engine.errors import RequestError, first_problem
from lockstep.engine.text.structured import StructuredOutputs

MAX_CHOICES = 16_384


@dataclass(kw_only=True)
class SamplingParams:
    """How to generate replies to a prompt."""

    n: int = 1
    max_tokens: int | None = 16  # None runs to the end of the context
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # none are added, whatever it says
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: dict[str, Any] | None = None  # with json, json_object, regex or choice


@dataclass(kw_only=True)
class PoolingParams:
    """What `LLM.embed` does to each embedding."""

    dimensions: int | None = None
    normalize: bool | None = None


def check_pooling_params(theirs: Any) -> None:
    _require_only(PoolingParams, theirs, "pooling_params")
    for name, kind in ("dimensions", int), ("normalize", bool):
        if (value := getattr(theirs, name)) is not None and type(value) is not kind:
            raise RequestError(f"{name} must be {kind.__name__}, not {value!r:.80}", name)


def _require_only(kind: Any, theirs: Any, argument: str) -> None:
    if not isinstance(theirs, kind):
        raise RequestError(f"{argument} must be {kind.__name__}, not {type(theirs).__name__}")
    if stray := vars(theirs).keys() - {field.name for field in fields(theirs)}:
        raise RequestError(f"{kind.__name__} has no setting {min(stray)}", min(stray))


def engine_params(theirs: Any, fresh_seed: int) -> request.SamplingParams:
    _require_only(SamplingParams, theirs, "sampling_params")
    if type(theirs.n) is not int or not 1 <= theirs.n <= MAX_CHOICES:
        raise RequestError(f"n must be from 1 to {MAX_CHOICES}", "n")
    given = {name: value for name, value in asdict(theirs).items() if value is not None}
    settings = {name: given[name] for name in given.keys() & request.SamplingParams.model_fields}
    if isinstance(theirs.stop, str):
        settings["stop"] = [theirs.stop]
    try:
        if theirs.structured_outputs:
            structure = StructuredOutputs.model_validate(theirs.structured_outputs)
            settings["grammar"] = structure.grammar("structured_outputs")
        return request.SamplingParams(**{"seed": fresh_seed} | settings)
    except ValidationError as error:
        name, problem = first_problem(error)
        raise RequestError(f"{name or 'structured_outputs'}: {problem}", name) from error
