"""The bodies of completions and chat."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from lockstep.deployments.frontend.context import LOGGABLE_ID
from lockstep.deployments.protocols.body import Body, Json, ReplyBody
from lockstep.deployments.protocols.openai.conversation import Conversation
from lockstep.engine.chat.request import ToolName
from lockstep.engine.errors import RequestError
from lockstep.engine.request import (
    MAX_BEAM_WIDTH,
    Alternatives,
    BeamWidth,
    LengthPenalty,
    StopString,
    TokenCount,
    TokenId,
)
from lockstep.engine.text.structured import ResponseFormat, Structure, StructuredOutputs

MAX_CHOICES = 128
MAX_PROMPTS = 1024

Choices = Annotated[int, Field(ge=1, le=MAX_CHOICES)]

_GUIDES = ("guided_json", "guided_regex", "guided_choice")  # older vLLM's structured_outputs
_LENGTHS = {
    "min_new_tokens": "min_tokens",
    "max_new_tokens": "max_tokens",
    "max_completion_tokens": "max_tokens",
}
_NO_SAMPLING = {"temperature": 0, "top_k": 0, "top_p": 1, "min_p": 0}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(ReplyBody):
    """The fields that completions and chat share."""

    n: Choices = 1
    best_of: Choices | None = None
    use_beam_search: bool = False
    length_penalty: LengthPenalty = 1
    # transformers' spellings, which evaluation tools pass on
    min_new_tokens: TokenCount | None = None
    max_new_tokens: TokenCount | None = None
    num_beams: BeamWidth = 1
    do_sample: bool | None = None

    truncate_prompt_tokens: int | None = Field(None, ge=-1, lt=2**31)
    stream_options: StreamOptions = StreamOptions()
    prompt_logprobs: Alternatives | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    spaces_between_special_tokens: bool = False
    request_id: str | None = Field(None, pattern=f"^{LOGGABLE_ID}$")
    session_id: int = Field(-1, ge=-1, lt=2**63)
    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs | None = None
    guided_json: StructuredOutputs | None = None
    guided_regex: StructuredOutputs | None = None
    guided_choice: StructuredOutputs | None = None

    @field_validator(*_GUIDES, mode="before", json_schema_input_type=Json | str | list[str] | None)
    @classmethod
    def _as_structured_outputs(cls, guide: Any, field: ValidationInfo) -> Json:
        return {str(field.field_name).removeprefix("guided_"): guide}

    @field_validator("stop", mode="before", json_schema_input_type=str | list[StopString])
    @classmethod
    def _one_or_many(cls, stop: Any) -> Any:
        return ([stop] if stop else []) if isinstance(stop, str) else stop

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        structures = self._structure_fields
        for field, is_wrong, reason in [
            (self.width_field, self.width < self.n, "cannot be less than n"),
            ("num_beams", 1 < self.num_beams != self.width, "cannot differ from best_of"),
            ("do_sample", self.do_sample and self.searches, "cannot go with a beam search"),
            ("best_of", self.picks_best and self.stream, "above n cannot be streamed"),
            ("truncate_prompt_tokens", self.truncate_prompt_tokens == 0, "cannot be 0"),
            ("prompt_logprobs", self.prompt_logprobs is not None and self.stream, "do not stream"),
            (
                self.width_field,
                self.searches and self.width > MAX_BEAM_WIDTH,
                f"is the width of the beam search, which is at most {MAX_BEAM_WIDTH}",
            ),
            (
                "length_penalty",
                self.length_penalty != 1 and not self.searches,
                "needs use_beam_search",
            ),
            (
                "spaces_between_special_tokens",
                self.spaces_between_special_tokens and not self.skip_special_tokens,
                "is not supported: special tokens are shown as they were generated",
            ),
            (
                self.grammar_field,
                len(structures) > 1,
                f"cannot go with {' or '.join(structures[1:])}",
            ),
        ]:
            if is_wrong:
                raise RequestError(f"{field} {reason}", field)
        return self

    @property
    def width(self) -> int:
        """How many replies to a prompt are worked on, as beams or as samples."""
        return self.best_of or (self.num_beams if self.num_beams > 1 else self.n)

    @property
    def searches(self) -> bool:
        return self.use_beam_search or self.num_beams > 1

    @property
    def width_field(self) -> str:
        return "best_of" if self.best_of else "num_beams" if self.num_beams > 1 else "n"

    @property
    def picks_best(self) -> bool:
        return self.width > self.n and not self.searches

    @property
    def requests_per_prompt(self) -> int:
        return self.width if self.picks_best else self.n

    @property
    def structure(self) -> Structure | None:
        return getattr(self, self.grammar_field) if self._structure_fields else None

    @property
    def grammar_field(self) -> str:
        return next(iter(self._structure_fields), "response_format")

    @property
    def _structure_fields(self) -> list[str]:
        given = [name for name in ("structured_outputs", *_GUIDES) if getattr(self, name)]
        return given + ["response_format"] * (self.response_format.type != "text")

    @property
    def spellings(self) -> dict[str, str]:
        """What this caller calls the engine's settings."""
        return {
            "beam_width": "num_beams" if self.num_beams > 1 else "use_beam_search",
            "grammar": self.grammar_field,
            **{ours: theirs for theirs, ours in self._other_lengths().items()},
        }

    def _other_lengths(self) -> dict[str, str]:
        """The other spellings of lengths that were given. They outrank ours, and later ones win."""
        return {name: ours for name, ours in _LENGTHS.items() if name in self.model_fields_set}

    def settings(self, logprobs: int | None) -> Json:
        """The sampling settings that the caller gave. The server's defaults fill in the rest."""
        settings = self.sampling_settings() | {
            "logprobs": logprobs or 0 if self.picks_best else logprobs,
            "prompt_logprobs": self.prompt_logprobs,
        }
        settings |= {ours: getattr(self, name) for name, ours in self._other_lengths().items()}
        if self.do_sample is False:
            settings |= _NO_SAMPLING
        if not self.searches:
            return settings
        if self.width == 1:
            return settings | _NO_SAMPLING
        search = {"beam_width": self.width, "length_penalty": self.length_penalty}
        return _NO_SAMPLING | settings | search


class CompletionBody(GenerationBody):
    prompt: list[Any] = Field(min_length=1, max_length=MAX_PROMPTS)  # each a text or a list of ids
    echo: bool = False
    logprobs: Alternatives | None = None
    add_special_tokens: bool | None = None

    @field_validator(
        "prompt",
        mode="before",
        json_schema_input_type=str | list[TokenId] | list[str | list[TokenId]],
    )
    @classmethod
    def _as_list_of_prompts(cls, prompt: Any) -> Any:
        def is_prompt(value: Any) -> bool:
            is_ids = isinstance(value, list) and all(type(item) is int for item in value)
            return is_ids or isinstance(value, str)

        if is_prompt(prompt):
            return [prompt]
        if isinstance(prompt, list) and all(map(is_prompt, prompt)):
            return prompt
        raise ValueError("expected a string, a list of token ids, or a list of either")


class NamedFunction(Body):
    name: ToolName


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: NamedFunction


class ChatBody(GenerationBody, Conversation):
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    thinking_token_budget: TokenCount | None = None
    include_reasoning: bool = True

    @field_validator("tool_choice", mode="wrap")
    @classmethod
    def _say_what_would_do(cls, choice: Any, validate: Any) -> Any:
        try:
            return validate(choice)
        except (ValueError, RequestError):
            named = '{"type": "function", "function": {"name": "..."}}'
            raise ValueError(f"expected none, auto, required or {named}") from None
