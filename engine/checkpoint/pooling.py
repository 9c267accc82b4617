"""Finds whether a model embeds or scores, and how, from its sentence-transformers files."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from lockstep.engine.errors import StartupError, invalid_file
from lockstep.engine.families.family import Family
from lockstep.engine.families.heads import LinearSpec, PoolingMode, PoolingSpec
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.families.stored import Stored
from lockstep.engine.files import read_json_value

_Schema = TypeVar("_Schema")

_OLD_MODE_KEYS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# A model that was saved with no head has no prefix either.
_BARE_NAMES = (r"^(?=(embed_tokens|layers|norm)\.)", "model.")

_class_name = BeforeValidator(lambda path: str(path).rpartition(".")[2].lower())
_ScoreActivation = Annotated[Literal["identity", "sigmoid"], _class_name]


class _Module(BaseModel):
    path: str = Field(pattern=r"^(\w[\w.-]*)?$")
    type: Annotated[
        Literal["transformer", "pooling", "dense", "normalize", "logitscore"], _class_name
    ]


class _Pooling(BaseModel, extra="allow"):
    pooling_mode: PoolingMode | Annotated[list[PoolingMode], Field(min_length=1)] | None = None
    include_prompt: bool = True

    @property
    def modes(self) -> tuple[PoolingMode, ...]:
        if named := self.pooling_mode:
            return (named,) if isinstance(named, str) else tuple(named)
        modes = (mode for key, mode in _OLD_MODE_KEYS.items() if getattr(self, key, False))
        return tuple(modes) or ("mean",)


class _Dense(BaseModel):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: Annotated[
        Literal["identity", "tanh", "gelu", "silu", "sigmoid"], _class_name
    ] = "tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    use_residual: Literal[False] = False

    def spec(self, path: str) -> LinearSpec:
        function, sizes = self.activation_function, (self.in_features, self.out_features)
        stored = Stored(f"{path}.linear")
        return LinearSpec(stored, *sizes, "none" if function == "identity" else function, self.bias)


class _LogitScore(BaseModel):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


class _TemplateOptions(BaseModel, extra="forbid"):
    add_generation_prompt: bool = False


class _Processing(BaseModel, extra="forbid"):
    chat_template: _TemplateOptions = _TemplateOptions()


class _Inputs(BaseModel):
    """`sentence_bert_config.json`, or `tokenizer_config.json`."""

    max_seq_length: PositiveInt | None = None
    model_max_length: float | None = None  # 1e30 stands for none
    do_lower_case: bool | None = None
    modality_config: dict[str, Any] = {}
    processing_kwargs: _Processing = _Processing()


class _Settings(BaseModel):
    """`config_sentence_transformers.json`."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: _ScoreActivation | None = None


class _Config(BaseModel):
    """`config.json`."""

    architectures: list[str] | None = None
    id2label: dict[str, Any] | None = None
    num_labels: PositiveInt | None = None
    is_causal: bool | None = None
    sentence_transformers: _Settings = _Settings()
    sbert_ce_default_activation_function: _ScoreActivation | None = None

    @property
    def is_classifier(self) -> bool:
        return any(it.endswith("ForSequenceClassification") for it in self.architectures or ())


def dense_folders(folder: Path) -> list[Path]:
    """Those of the modules that have weights of their own."""
    return [folder / module.path for module in _modules(folder) if module.type == "dense"]


def with_pooling(
    spec: ModelSpec, family: Family, folder: Path, settings: dict[str, Any], runner: str
) -> ModelSpec:
    """`spec` with pooling in place of its output head, if its files or the `runner` ask for it."""
    if runner == "generate":
        if spec.is_bidirectional:
            raise StartupError("this model is an encoder: it can embed or score, but not generate")
        return spec
    config, modules = _parsed(_Config, settings, folder / "config.json"), _modules(folder)
    if not (modules or config.is_classifier or spec.is_bidirectional or runner == "pooling"):
        return spec
    if config.is_causal is False and not spec.is_bidirectional:
        raise StartupError(f"{folder / 'config.json'}: is_causal must be true for this model type")
    own = _read(_Inputs, folder / "sentence_bert_config.json")
    stated = own.max_seq_length or _read(_Inputs, folder / "tokenizer_config.json").model_max_length
    pooling = _pooling(spec, family, folder, config, modules)
    return replace(
        spec,
        pooling=replace(
            pooling,
            lowercases=bool(own.do_lower_case),
            uses_chat_template=pooling.uses_chat_template or "message" in own.modality_config,
            adds_generation_prompt=own.processing_kwargs.chat_template.add_generation_prompt,
        ),
        output_head=None,
        context_length=int(min(stated or spec.context_length, spec.context_length)),
        longest_length=spec.longest_context,
        layout=spec.layout.then(_BARE_NAMES),
        unused=(*spec.unused, "lm_head.weight"),
    )


def _pooling(
    spec: ModelSpec, family: Family, folder: Path, config: _Config, modules: list[_Module]
) -> PoolingSpec:
    settings = _read(_Settings, folder / "config_sentence_transformers.json")
    prompt = (settings.prompts or {}).get(settings.default_prompt_name or "") or ""
    activation = (
        settings.activation_fn
        or config.sentence_transformers.activation_fn
        or config.sbert_ce_default_activation_function
    )
    scoring = PoolingSpec(
        task="score", modes=("lasttoken",), prompt=prompt, applies_sigmoid=activation != "identity"
    )
    match [module.type for module in modules]:
        case [] | ["transformer"] if config.is_classifier:
            if (labels := config.num_labels or len(config.id2label or "01")) != 1:
                raise StartupError(f"the model has {labels} labels, and a reranker must have one")
            mode, head = family.classifier()
            return replace(scoring, modes=(mode,), head=head)
        case []:  # as sentence-transformers takes a bare encoder, and vLLM a bare decoder
            if spec.is_bidirectional:
                return PoolingSpec(task="embed", modes=("mean",))
            return PoolingSpec(task="embed", modes=("lasttoken",), normalises=True)
        case ["transformer", "logitscore"] if spec.output_head and not spec.logit_softcap:
            answers = _read(_LogitScore, folder / modules[1].path / "config.json")
            rows = np.array(list(answers.model_dump(exclude_none=True).values()))
            if rows.max() >= spec.vocabulary_size:
                raise StartupError(f"{folder / modules[1].path}: there is no token {rows.max()}")
            table = spec.embedding if spec.ties_embedding else spec.output_head
            stored = Stored(table.name, rows, spec.vocabulary_size)
            linear = LinearSpec(stored, spec.hidden_size, len(rows), has_bias=False)
            return replace(scoring, head=(linear,), uses_chat_template=True)
        case ["transformer", "pooling", *rest] if {*rest[:-1]} <= {"dense"} and (
            {*rest[-1:]} <= {"dense", "normalize"}
        ):
            pooling = _read(_Pooling, path := folder / modules[1].path / "config.json")
            if prompt and not pooling.include_prompt:
                raise StartupError(f"{path}: include_prompt must be true, with a default prompt")
            head = tuple(
                _read(_Dense, each / "config.json").spec(each.name)
                for each in dense_folders(folder)
            )
            if settings.model_type == "CrossEncoder" and head and head[-1].outputs == 1:
                return replace(scoring, modes=pooling.modes, head=head)
            return PoolingSpec(
                task="embed",
                modes=pooling.modes,
                head=head,
                normalises="normalize" in rest,
                dimensions=settings.truncate_dim,
                prompt=prompt,
            )
    kinds = ", ".join(module.type for module in modules)
    raise StartupError(f"{folder / 'modules.json'}: these modules cannot be run: {kinds}")


def _modules(folder: Path) -> list[_Module]:
    path = folder / "modules.json"
    return _parsed(list[_Module], read_json_value(path), path) if path.exists() else []


def _read(schema: type[_Schema], path: Path) -> _Schema:
    """A module's config must be there. The model's own are optional."""
    is_optional = schema in (_Inputs, _Settings) and not path.exists()
    return _parsed(schema, {} if is_optional else read_json_value(path), path)


def _parsed(schema: type[_Schema], value: Any, path: Path) -> _Schema:
    try:
        return TypeAdapter(schema).validate_python(value)
    except ValidationError as error:
        raise invalid_file(path, error) from error
