"""The parts of tokenizer_config.json and special_tokens_map.json that Lockstep uses."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator

from lockstep.engine.checkpoint.files import read_optional_json
from lockstep.engine.errors import StartupError, first_problem

Spelling = Annotated[
    str, BeforeValidator(lambda token: token.get("content") if isinstance(token, dict) else token)
]


class AddedToken(BaseModel):
    content: str
    special: bool = False


class TokenizerConfig(BaseModel):
    bos_token: Spelling | None = None
    eos_token: Spelling | None = None
    unk_token: Spelling | None = None
    pad_token: Spelling | None = None
    sep_token: Spelling | None = None
    additional_special_tokens: list[Spelling] | None = None
    chat_template: str | None = None
    add_bos_token: bool | None = True
    added_tokens_decoder: dict[Annotated[int, Field(ge=0, lt=2**22)], AddedToken] = {}

    @classmethod
    def load(cls, folder: Path) -> "TokenizerConfig":
        settings: dict[str, Any] = {}
        for path in (folder / "special_tokens_map.json", folder / "tokenizer_config.json"):
            try:
                settings |= cls.model_validate(read_optional_json(path)).model_dump(
                    exclude_unset=True, exclude_none=True
                )
            except ValidationError as error:
                raise StartupError("{}: {}: {}".format(path, *first_problem(error))) from error
        older = folder / "added_tokens.json"
        added = {
            token: {"content": text}
            for text, token in read_optional_json(older).items()
            if isinstance(token, int)
        }
        try:
            return cls(
                **settings
                | {"added_tokens_decoder": added | settings.get("added_tokens_decoder", {})}
            )
        except ValidationError as error:
            raise StartupError("{}: {}: {}".format(older, *first_problem(error))) from error

    @field_validator("chat_template", mode="before")
    @classmethod
    def _take_the_default(cls, template: Any) -> Any:
        if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
            template = {str(entry.get("name")): entry.get("template") for entry in template}
        if isinstance(template, dict) and "default" not in template:
            raise ValueError("none of the templates is named 'default'")
        return template["default"] if isinstance(template, dict) else template

    @property
    def named_tokens(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self
            if name.endswith("_token") and value and isinstance(value, str)
        }
