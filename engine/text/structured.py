"""The two ways in which callers ask for structured output, as grammars."""

import logging
from abc import abstractmethod
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from lockstep.engine.text.json_schema.rewriting import schema_rule
from lockstep.engine.text.rules import (
    Rule,
    choice_rule,
    grammar_from,
    grammar_of,
    json_rule,
    regex_rule,
)

logger = logging.getLogger(__name__)

ANY_OBJECT = Rule(json_rule({"type": "object"}))


class _Strict(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class NamedSchema(_Strict):
    definition: dict[str, Any] = Field(alias="schema")
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # refuse a keyword that cannot be enforced


class Structure(_Strict):
    """A request for structured output, in either spelling."""

    @abstractmethod
    def rule(self) -> Rule | None:
        """What the reply must match, or None for free text. A large schema takes a while."""

    def grammar(self, field: str) -> str | None:
        """The whole grammar. It logs what is not enforced, for callers who get no header."""
        with grammar_from(field):
            rule = self.rule()
        if rule and rule.unenforced:
            logger.warning("%s: not enforced: %s", field, ", ".join(rule.unenforced))
        return grammar_of(rule.text) if rule else None


class ResponseFormat(Structure):
    """OpenAI's `response_format`, with LMDeploy's `regex_schema`."""

    type: Literal["text", "json_object", "json_schema", "regex_schema"]
    json_schema: NamedSchema | None = None
    regex_schema: str | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in ("json_schema", "regex_schema"):
            if (self.type == name) != (getattr(self, name) is not None):
                raise ValueError(f"{name} goes with the type {name}, and only with it")
        return self

    def rule(self) -> Rule | None:
        if self.json_schema:
            return schema_rule(self.json_schema.definition, bool(self.json_schema.strict))
        if self.regex_schema is not None:
            return Rule(regex_rule(self.regex_schema))
        return ANY_OBJECT if self.type == "json_object" else None


class StructuredOutputs(Structure):
    """vLLM's `structured_outputs`."""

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

    def rule(self) -> Rule:
        if self.regex is not None:
            return Rule(regex_rule(self.regex))
        if self.choice:
            return Rule(choice_rule(self.choice))
        if self.json_schema is not None:
            return schema_rule(self.json_schema, is_strict=False)
        return ANY_OBJECT
