"""The base of every request body. A field that it does not know is refused, never ignored."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from lockstep.engine.errors import RequestError

Json = dict[str, Any]

MAX_VALUES = 2**18  # in an object or in the tools, which are written out again under the GIL

# For a feature that is not here: the values that ask for none of it, and what to say to any other.
_UNSUPPORTED: dict[str, tuple[list[Any], str]] = {
    "annotations": ([[]], "annotations are not supported"),
    "do_preprocess": ([True], "send a prompt that needs no template to /v1/completions"),
    "echo": ([False], "only /v1/completions repeats its prompt"),
    "function_call": ([], "use tool_choice and tool_calls"),
    "functions": ([[]], "use tools"),
    "guided_grammar": ([], "only the Triton protocol takes EBNF, as an ebnf_grammar guide"),
    "include_obfuscation": ([False], "chunks are not padded"),
    "modalities": ([["text"]], "only text is supported"),
    "reasoning_effort": ([], "if the model's template reads it, put it in chat_template_kwargs"),
    "service_tier": (["auto", "default"], "there is only one tier"),
    "store": ([False], "nothing is stored"),
    "suffix": ([""], "filling in the middle is not supported"),
    "verbosity": (["medium"], "ask for a length in the prompt, or set max_tokens"),
}
# The caller's own notes. The `openai` client leaves `parsed` in a message that it has read.
_LABELS = (
    "user",
    "metadata",
    "safety_identifier",
    "prompt_cache_key",
    "prompt_cache_retention",
    "parsed",
)


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _sift(cls, fields: Any) -> Any:
        """Drop what asks for nothing. Stop at the first unknown field: there may be millions."""
        if not isinstance(fields, dict):
            return fields
        kept = {}
        for name, value in fields.items():
            if value is None or name in _LABELS:
                continue
            if name in cls.model_fields:
                if isinstance(value, dict) or name == "tools":
                    _require_few_values(value, name)
                kept[name] = value
                continue
            neutral_values, advice = _UNSUPPORTED.get(name, ([], "Lockstep has no such field"))
            if value not in neutral_values:
                raise RequestError(f"{name[:80]}: {advice}", name[:80])
        return kept


def _require_few_values(whole: Any, field: str) -> None:
    values = [whole]
    for value in values:  # which grows, to take in what each holds
        if isinstance(value, dict | list):
            if len(values) + len(value) > MAX_VALUES:
                raise RequestError(f"{field} holds over {MAX_VALUES} values", field)
            values += value.values() if isinstance(value, dict) else value
