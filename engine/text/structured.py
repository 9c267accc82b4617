"""The two ways in which callers ask for structured output, as grammars."""

from abc import abstractmethod
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from lockstep.engine.text.grammars import grammar_of, json_rule, regex_rule, text_rule

_ANY_OBJECT = {"type": "object"}


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class NamedSchema(_Strict):
    definition: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # every schema is enforced


class Structure(_Strict):
    @property
    @abstractmethod
    def rule(self) -> str | None:
        """What the reply must match, in a form that a larger grammar can include."""

    @property
    def grammar(self) -> str | None:
        return self.rule and grammar_of(self.rule)


class ResponseFormat(Structure):
    """OpenAI's, with LMDeploy's `regex_schema`."""

    type: Literal["text", "json_object", "json_schema", "regex_schema"]
    json_schema: NamedSchema | None = None
    regex_schema: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("json_schema", "regex_schema"):
            if (self.type == name) != (getattr(self, name) is not None):
                raise ValueError(f"{name} goes with the type {name}, and only with it")
        return self

    @property
    def rule(self) -> str | None:
        if self.json_schema:
            return json_rule(self.json_schema.definition)
        if self.regex_schema is not None:
            return regex_rule(self.regex_schema)
        return json_rule(_ANY_OBJECT) if self.type == "json_object" else None


class StructuredOutputs(Structure):
    """vLLM's."""

    json_schema: dict[str, Any] | None = Field(None, alias="json")
    json_object: Literal[True] | None = None
    regex: str | None = None
    choice: list[str] | None = Field(None, min_length=1, max_length=10_000, fail_fast=True)

    @field_validator(
        "json_schema", mode="before", json_schema_input_type=dict[str, Any] | str | None
    )
    @classmethod
    def _read_text(cls, schema: Any) -> Any:
        return from_json(schema) if isinstance(schema, str) else schema

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError("give exactly one of json, json_object, regex and choice")
        return self

    @property
    def rule(self) -> str:
        if self.regex is not None:
            return regex_rule(self.regex)
        if self.choice:
            return text_rule(*self.choice)
        return json_rule(_ANY_OBJECT if self.json_schema is None else self.json_schema)
