"""The parts of tokenizer_config.json and special_tokens_map.json that Lockstep uses."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from lockstep.engine.errors import StartupError, first_problem
from lockstep.engine.files import read_optional_json

Spelling = Annotated[
    str, BeforeValidator(lambda token: token.get("content") if isinstance(token, dict) else token)
]


class AddedToken(BaseModel):
    content: str
    special: bool = False
    lstrip: bool = False  # it takes in the white space before it
    rstrip: bool = False


class TokenizerConfig(BaseModel):
    tokenizer_class: str | None = None
    bos_token: Spelling | None = None
    eos_token: Spelling | None = None
    unk_token: Spelling | None = None
    pad_token: Spelling | None = None
    sep_token: Spelling | None = None
    cls_token: Spelling | None = None
    mask_token: Spelling | None = None
    additional_special_tokens: list[Spelling] | None = None
    extra_special_tokens: dict[str, Spelling] | None = None
    added_tokens_decoder: dict[Annotated[int, Field(ge=0, lt=2**22)], AddedToken] = {}
    chat_template: dict[str, str] = {}  # by name
    add_bos_token: bool | None = True
    add_eos_token: bool | None = False
    add_prefix_space: bool | None = None
    legacy: bool | None = None  # false: the text after an added token gets no first space

    @classmethod
    def load(cls, folder: Path) -> "TokenizerConfig":
        """Merge a folder's files. As in transformers, the map outranks only an older config."""
        config = cls._settings_in(folder / "tokenizer_config.json")
        named = cls._settings_in(folder / "special_tokens_map.json")
        settings = named | config if "added_tokens_decoder" in config else config | named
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

    @classmethod
    def _settings_in(cls, path: Path) -> dict[str, Any]:
        try:
            config = cls.model_validate(read_optional_json(path))
        except ValidationError as error:
            raise StartupError("{}: {}: {}".format(path, *first_problem(error))) from error
        return config.model_dump(exclude_unset=True, exclude_none=True)

    @model_validator(mode="before")
    @classmethod
    def _extra_tokens_without_names(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """transformers 5 writes its list of additional tokens under the key for named ones."""
        if isinstance(extra := fields.get("extra_special_tokens"), list):
            listed = extra or fields.get("additional_special_tokens")
            return fields | {"additional_special_tokens": listed, "extra_special_tokens": None}
        return fields

    @field_validator("chat_template", mode="before")
    @classmethod
    def _by_name(cls, template: Any) -> Any:
        if isinstance(template, list) and all(isinstance(entry, dict) for entry in template):
            return {entry.get("name"): entry.get("template") for entry in template}
        return {"default": template} if isinstance(template, str) else template or {}

    @property
    def named_tokens(self) -> dict[str, str]:
        return {
            name: value
            for name, value in (*self, *(self.extra_special_tokens or {}).items())
            if name.endswith("_token") and value and isinstance(value, str)
        }

    @property
    def special_tokens(self) -> list[str]:
        """All of them, in the order in which transformers gives ids to those that have none."""
        return [*self.named_tokens.values(), *(self.additional_special_tokens or ())]
