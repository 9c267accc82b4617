"""The base of request bodies. A field that could change the reply is honoured or refused."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lockstep.deployments.http.notices import note_ignored
from lockstep.engine.errors import RequestError
from lockstep.engine.request import SamplingSettings

Json = dict[str, Any]

MAX_VALUES = 2**18  # in an object or in the tools, which are written out again under the GIL
_LEAST_LIKENESS = 0.82  # of an unknown field to a real one, for it to be a mistake

_NO_SAMPLER = "Lockstep has no such sampler"
_OWN_PROMPT = "put the prompt that the model expects, such as `query: `, before the text"
_OTHER_ROUTE = "this route does not take it"

# For a feature that is not here: the values that ask for none of it, and what to say to any other.
_UNSUPPORTED: dict[str, tuple[list[Any], str]] = {
    "annotations": ([[]], "annotations are not supported"),
    "audio": ([], "only text is supported"),
    "background": ([False], "a response is made while its call is open"),
    "chat_template": ([], "give the server --chat-template"),
    "conversation": ([], "use previous_response_id"),
    "do_preprocess": ([True], "send a prompt that needs no template to /v1/completions"),
    "documents": ([[]], "put them in chat_template_kwargs"),
    "echo": ([False], "only /v1/completions repeats its prompt"),
    "function_call": ([], "use tool_choice and tool_calls"),
    "functions": ([[]], "use tools"),
    "guided_grammar": ([], "only the Triton protocol takes EBNF, as an ebnf_grammar guide"),
    "guided_whitespace_pattern": ([], "JSON has one layout"),
    "logits_processors": ([[]], "no caller's code is run"),
    **dict.fromkeys(["lora_path", "lora_request"], ([""], "name the adapter as the model")),
    "mcp_servers": ([[]], "the server runs no tools"),
    "mm_processor_kwargs": ([{}], "give the server --mm-processor-kwargs"),
    "modalities": ([["text"]], "only text is supported"),
    "multi_modal_data": ([{}], "send images in the messages of a chat"),
    "n": ([1], _OTHER_ROUTE),
    "n_predict": ([], "use max_tokens"),
    "num_return_sequences": ([1], "use n"),
    "output_dimension": ([], "use dimensions"),
    "output_dtype": (["float"], "embeddings are float32"),
    "prompt_embeds": ([], "send text or token ids"),
    "reasoning": ([{}], "use reasoning_effort"),
    "return_tokens_as_token_ids": ([False], _OTHER_ROUTE),
    "stop_sequences": ([[]], "use stop"),
    "structural_tag": ([], "use tools or response_format"),
    "suffix": ([""], "filling in the middle is not supported"),
    "thinking": ([], "use reasoning_effort and thinking_token_budget"),
    "truncation_side": (["left"], "a prompt that is cut keeps its end"),
    "use_activation": ([True], "use normalize"),
    "vllm_xargs": ([{}], "no caller's code is run"),
    "web_search_options": ([], "the server runs no tools"),
    **dict.fromkeys(["logprobs", "top_logprobs", "use_beam_search"], ([False], _OTHER_ROUTE)),
    **dict.fromkeys(["input_type", "instruction", "prompt_name"], ([""], _OWN_PROMPT)),
    **dict.fromkeys(["messages", "tools"], ([[]], _OTHER_ROUTE)),
    **dict.fromkeys(
        [
            *("prompt", "system", "instructions", "response_format", "structured_outputs"),
            *("max_completion_tokens", "max_output_tokens", "max_new_tokens", "reasoning_effort"),
            *("chat_template_kwargs", "thinking_token_budget", "truncate_prompt_tokens"),
            *SamplingSettings.model_fields,
        ],
        ([], _OTHER_ROUTE),
    ),
    **dict.fromkeys(["typical_p", "tfs_z", "repeat_penalty"], ([1], _NO_SAMPLER)),
    **dict.fromkeys(["mirostat", "no_repeat_ngram_size", "top_a"], ([0], _NO_SAMPLER)),
}
# The caller's own notes, and wishes that leave the reply as it is. The `openai` client leaves
# `parsed` in a message that it has read.
_LABELS = (
    *("user", "metadata", "client_metadata", "safety_identifier", "parsed", "store"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    *("service_tier", "prediction", "verbosity", "include_obfuscation"),
)


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, fields: Any) -> Any:
        """Drop what asks for nothing, and what is unknown."""
        if not isinstance(fields, dict):
            return fields
        kept = {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in cls.model_fields:
                if isinstance(value, dict) or name == "tools":
                    _require_few_values(value, name)
                kept[name] = value
            elif name in _UNSUPPORTED:
                neutral_values, advice = _UNSUPPORTED[name]
                if value not in neutral_values:
                    raise RequestError(f"{name}: {advice}", name)
            elif name not in _LABELS:
                _pass_over(name, cls.model_fields)
        return kept


class ReplyBody(Body, SamplingSettings):
    """The fields that every route which generates has, whether or not its protocol does."""

    model: str | None = None
    stream: bool = False
    cache_salt: str = Field("", max_length=1024)

    def sampling_settings(self) -> Json:
        """Those that the caller gave. The server's defaults fill in the rest."""
        given = self.model_fields_set & SamplingSettings.model_fields.keys()
        return {name: getattr(self, name) for name in given}


def _pass_over(name: str, known: Collection[str]) -> None:
    """Let an unknown field through, unless it looks like a mistake for a `known` one."""
    name = name[:80]
    if nearest := get_close_matches(name.lower(), known, n=1, cutoff=_LEAST_LIKENESS):
        raise RequestError(f"{name}: there is no such field: did you mean {nearest[0]}?", name)
    note_ignored(name)


def _require_few_values(whole: Any, field: str) -> None:
    values = [whole]
    for value in values:  # which grows, to take in what each holds
        if isinstance(value, dict | list):
            if len(values) + len(value) > MAX_VALUES:
                raise RequestError(f"{field} holds over {MAX_VALUES} values", field)
            values += value.values() if isinstance(value, dict) else value
