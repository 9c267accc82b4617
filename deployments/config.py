"""What an operator decides about a server: the one schema of flags, files and the Helm chart."""

import re
from collections import Counter
from difflib import get_close_matches
from hashlib import sha256
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, JsonValue, model_validator

from lockstep.cluster.replica.needs import Groups, Spanning
from lockstep.engine.config import MAX_RANKS, EngineConfig
from lockstep.engine.errors import StartupError
from lockstep.engine.logs import LogFormat, LogLevel

MAX_REPLICAS = 1024
PREFILL_SETTINGS = ("prefill_replicas", "prefill_max_replicas", "prefill_tp", "prefill_threshold")
_PROMPTS_FOR_EACH_PREFILL_REPLICA = 4
_DELAYS = ("scale_up_delay", "scale_down_delay")  # which both pools follow
AUTOSCALING = ("min_replicas", "target_requests", *_DELAYS)
VERSION = 2  # of stored settings. Those that give none are of version 1

# Stored settings leave out what is at its default, so each version keeps the defaults that it had.
_MODEL_DEFAULTS: dict[int, dict[str, Any]] = {1: {"generation_config": "none"}, VERSION: {}}

Seconds = Annotated[float, Field(ge=0, le=86_400)]
ToolCallParser = Literal[
    "auto",
    "hermes",
    "llama3_json",
    "mistral",
    "qwen3_coder",
    "glm45",
    "glm47",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "deepseek_v4",
    "gemma4",
    "openai",
    "lfm2",
    "olmo3",
    "pythonic",
]
Port = Annotated[int, Field(ge=1, le=65535)]


class _Section(BaseModel):
    """Settings that refuse an unknown key, and suggest the nearest."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _suggest(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(_advice(str(key)[:80], cls))
        return values


def _advice(key: str, section: type[BaseModel]) -> str:
    if section is ModelConfig and key in ServerConfig.model_fields:
        return f"{key} belongs at the top of the file, not to a model"
    if section is ServerConfig and key in ModelConfig.model_fields:
        return f"{key} belongs to a model, under models, or to all of them, under settings"
    is_nested = section is SamplingDefaults
    known = (
        section.model_fields if is_nested else ServerConfig.model_fields | ModelConfig.model_fields
    )
    nearest = get_close_matches(key.removeprefix("num_"), known, n=1, cutoff=0.4)
    return f"there is no key {key!r} here" + (f": did you mean {nearest[0]}?" if nearest else "")


def _host_name(name: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,253}", name, re.ASCII):
        raise ValueError("give a name such as llm.example.com, with no scheme, port or wildcard")
    return name.lower().removesuffix(".")


def _origin(site: str) -> str:
    if not re.fullmatch(r"\*|[\w+.-]+://[\w.:\[\]-]{1,260}/?", site, re.ASCII):
        raise ValueError("give a site such as https://chat.example.com, with no path, or *")
    return site.lower().removesuffix("/")


def _collector(url: str) -> str:
    if not re.fullmatch(r"grpc://[\w.:\[\]-]+/?|https?://[\w.:\[\]-]+(/[!-~]*)?", url, re.ASCII):
        raise ValueError("give grpc://HOST:4317 or http://HOST:4318/v1/traces, with no password")
    return url


def _model_defaults(version: Any) -> dict[str, Any]:
    if type(version) is not int or version not in _MODEL_DEFAULTS:
        raise StartupError(
            f"version: this Lockstep reads versions 1 to {VERSION}, not {str(version)[:80]}"
        )
    return _MODEL_DEFAULTS[version]


class SamplingDefaults(_Section):
    """An operator's values for what a request leaves unset."""

    temperature: float | None = Field(None, ge=0, le=1000)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.001, le=1000)


class ModelConfig(_Section, EngineConfig):
    """One served model: its engine, its replicas, and how requests reach them."""

    served_model_name: str | None = Field(
        None, min_length=1, description="the name that clients ask for (default: as given)"
    )
    model_aliases: list[Annotated[str, Field(min_length=1)]] = Field(
        [], max_length=64, description="more names that clients may ask for, separated by commas"
    )
    chat_template: Path | None = Field(
        None,
        description="a Jinja file, or a built-in format's name, in place of the checkpoint's",
    )
    default_chat_template_kwargs: dict[str, JsonValue] | None = Field(
        None, description="variables for the chat template, unless a request sets them"
    )
    reasoning_parser: Literal["auto", "none", "qwen3", "mistral", "gemma4", "openai_gptoss"] = (
        Field(
            "auto",
            description="the tags of reasoning; auto reads the template, "
            "and none leaves reasoning in the content",
        )
    )
    tool_call_parser: ToolCallParser = Field(
        "auto", description="the format of tool calls; auto reads the template"
    )
    max_images: int = Field(100, ge=1, le=1000, description="most images in one call")
    allowed_media_domains: list[Annotated[str, AfterValidator(_host_name)]] = Field(
        [],
        max_length=256,
        description="the hosts from which images may be fetched, separated by commas",
    )
    generation_config: Literal["none", "auto"] = Field(
        "auto",
        description="auto takes sampling defaults from the checkpoint's generation_config.json; "
        "none ignores them",
    )
    override_generation_config: SamplingDefaults | None = Field(
        None, description='sampling defaults of your own, such as {"top_k": 5}'
    )

    replicas: int | None = Field(
        None, ge=1, le=MAX_REPLICAS, description="a fixed number of copies (default: 1)"
    )
    min_replicas: int | None = Field(
        None, ge=0, le=MAX_REPLICAS, description="fewest copies when autoscaling (default: 1)"
    )
    max_replicas: int | None = Field(
        None, ge=1, le=MAX_REPLICAS, description="most copies; giving it turns autoscaling on"
    )
    target_requests: int | None = Field(
        None,
        ge=1,
        description="requests running or waiting for each copy, above which one is added "
        "(default: --max-num-seqs)",
    )
    scale_up_delay: Seconds = Field(10, description="seconds of load before a copy is added")
    scale_down_delay: Seconds = Field(300, description="seconds of slack before a copy is removed")
    prefill_replicas: int | None = Field(
        None, ge=1, le=MAX_REPLICAS, description="more copies, which only compute long prompts"
    )
    prefill_max_replicas: int | None = Field(
        None, ge=1, le=MAX_REPLICAS, description="most of those; giving it lets them autoscale"
    )
    prefill_tp: int | None = Field(
        None, ge=1, le=MAX_RANKS, description="their tensor-parallel size (default: --tp)"
    )
    prefill_threshold: int = Field(
        512, ge=1, le=2**31, description="uncached tokens from which a prompt goes to one of them"
    )
    span_nodes: Spanning = Field(
        "auto", description="may a copy be split between nodes? auto: only if no node could hold it"
    )
    worker_pool: str | None = Field(
        None,
        pattern=r"^[A-Za-z0-9_.-]{1,63}$",
        description="the pool of nodes that holds its ranks",
    )

    routing: Literal["prefix", "least-busy", "random"] = Field(
        "prefix", description="how a request's copy is chosen"
    )
    max_queued_requests: int = Field(
        1024, ge=1, le=100_000, description="most requests waiting for a slot; more get 429"
    )
    queue_timeout: Seconds = Field(
        300, ge=1, description="seconds that a request may wait to start, or to resume"
    )
    watchdog_timeout: Seconds = Field(
        15, ge=2, description="seconds of silence after which a rank or a gateway counts as lost"
    )
    drain_timeout: Seconds = Field(
        300, description="seconds that a copy which is being removed has to finish its requests"
    )

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """Reads what `stored` gave, in this release or an earlier one."""
        settings = dict(stored)
        return cls.model_validate(_model_defaults(settings.pop("version", 1)) | settings)

    def stored(self, exclude: set[str]) -> dict[str, Any]:
        """The settings as JSON, for a model that is stored apart from its server."""
        settings = self.model_dump(mode="json", exclude_defaults=True, exclude=exclude)
        return {"version": VERSION, **settings}

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def names(self) -> list[str]:
        return [self.name, *self.model_aliases]

    @property
    def application_name(self) -> str:
        """Each model is a Serve application of its own, so that it can change alone."""
        digest = "" if self.name.isascii() else sha256(self.name.encode()).hexdigest()[:8]
        return "lockstep-" + re.sub(r"[^A-Za-z0-9_.-]", "-", self.name) + digest

    @property
    def fewest_replicas(self) -> int:
        return self.replicas or (1 if self.min_replicas is None else self.min_replicas)

    @property
    def most_replicas(self) -> int:
        return self.max_replicas or self.fewest_replicas

    @property
    def most_ranks(self) -> int:
        return sum(each.most * each.config.world_size for each in self.pools(0))

    @property
    def prefill_pool(self) -> "ModelConfig | None":
        """The settings of its prefill replicas, as if they were a model of their own."""
        if not (count := self.prefill_replicas):
            return None
        settings = {name: getattr(self, name) for name in type(self).model_fields}
        settings["tensor_parallel_size"] = self.prefill_tp or self.tensor_parallel_size
        for name in (*PREFILL_SETTINGS, *AUTOSCALING, "replicas", "max_replicas"):
            del settings[name]
        if most := self.prefill_max_replicas:
            settings |= {name: getattr(self, name) for name in _DELAYS}
            settings |= {"min_replicas": count, "max_replicas": most}
            settings["target_requests"] = _PROMPTS_FOR_EACH_PREFILL_REPLICA
        return self.model_construct(**settings, replicas=None if most else count)

    def groups(self, fewest: int) -> Groups:
        """Those that decode."""
        return Groups(self, fewest, self.most_replicas, self.span_nodes, self.worker_pool)

    def pools(self, fewest: int) -> list[Groups]:
        """Its `groups`, and then any that prefill."""
        pool = self.prefill_pool
        return [self.groups(fewest), *([pool.groups(pool.fewest_replicas)] if pool else [])]

    @model_validator(mode="after")
    def _check_prefill(self) -> Self:
        if not (pool := self.prefill_pool):
            for name in PREFILL_SETTINGS:
                if getattr(self, name) != ModelConfig.model_fields[name].default:
                    raise ValueError(f"{name} needs prefill_replicas")
        elif not self.enable_prefix_caching:
            raise ValueError("prefill_replicas needs prefix caching, through which blocks arrive")
        elif pool.fewest_replicas > pool.most_replicas:
            raise ValueError("prefill_replicas is above prefill_max_replicas")
        elif pool.world_size > MAX_RANKS:
            raise ValueError(f"prefill_tp times pipeline_parallel_size is over {MAX_RANKS}")
        return self

    @model_validator(mode="after")
    def _check_replicas(self) -> Self:
        if self.replicas and self.max_replicas:
            raise ValueError("give either replicas or max_replicas, not both")
        for name in AUTOSCALING:
            if name in _DELAYS and self.prefill_max_replicas:
                continue
            if (
                not self.max_replicas
                and getattr(self, name) != ModelConfig.model_fields[name].default
            ):
                raise ValueError(f"{name} is for autoscaling, which needs max_replicas")
        if self.fewest_replicas > self.most_replicas:
            raise ValueError("min_replicas is above max_replicas")
        return self


class GatewayConfig(_Section):
    """Where and how a server takes calls."""

    host: str = Field("127.0.0.1", min_length=1, description="the address to listen on")
    port: Port = Field(8000, description="the port to listen on")
    grpc_port: Port | None = Field(None, description="a port for Triton's gRPC protocol")
    gateways: int = Field(1, ge=1, le=256, description="processes that speak the protocols")
    default_model: str | None = Field(
        None, description="the model for calls that name none (default: the first)"
    )
    api_keys_file: Path | None = Field(
        None,
        description="a YAML file of named keys, with their models and rates, "
        "which is read again whenever it changes",
    )
    allowed_hosts: list[Annotated[str, AfterValidator(_host_name)]] = Field(
        [],
        max_length=256,
        description="with no key, the domain names that callers may use, separated by commas "
        "(default: none on loopback, and otherwise any)",
    )
    allowed_origins: list[Annotated[str, AfterValidator(_origin)]] = Field(
        [],
        max_length=256,
        description="the sites whose pages may call the server, separated by commas, or *",
    )
    response_lifetime: float = Field(
        3600,
        ge=0,
        le=30 * 86_400,
        description="seconds for which /v1/responses keeps a response; 0 keeps none",
    )
    log_level: LogLevel = Field("info", description="the least that is logged")
    log_format: LogFormat = Field("text", description="json writes an object on each line")
    otlp_traces_endpoint: Annotated[str, AfterValidator(_collector)] | None = Field(
        None,
        description="an OpenTelemetry collector that gets a trace of each request, "
        "such as grpc://HOST:4317 or http://HOST:4318/v1/traces",
    )

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can connect."""
        try:
            return ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"

    @property
    def is_wildcard(self) -> bool:
        """Whether it is every address of whichever machine listens."""
        return self.host in ("0.0.0.0", "::")

    @property
    def url(self) -> str:
        return f"http://{self.address(self.port)}"

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


class ServerConfig(GatewayConfig):
    """A whole server: its gateways, its keys and its models."""

    version: int  # always VERSION, once migrated. With no default, it is in every dump
    api_key_sha256: list[Annotated[str, Field(pattern="^[0-9a-fA-F]{64}$")]] = Field(
        [], max_length=1024
    )
    models: list[ModelConfig] = Field(min_length=1, max_length=256, fail_fast=True)

    def stored(self) -> dict[str, Any]:
        """The settings as JSON. An empty list of keys is kept: it says that none is wanted."""
        keys = self.model_dump(include={"api_key_sha256"}, exclude_unset=True)
        return self.model_dump(mode="json", exclude_defaults=True) | keys

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        defaults = _model_defaults(values.get("version", 1))
        migrated = values | {"version": VERSION}
        if isinstance(models := values.get("models"), list):
            migrated["models"] = [
                defaults | each if isinstance(each, dict) else each for each in models
            ]
        return migrated

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [name for model in self.models for name in (*model.names, *model.lora_modules)]
        applications = Counter(each.application_name for each in self.models)
        ((commonest, count),) = applications.most_common(1)
        if count > 1:
            alike = [each.name for each in self.models if each.application_name == commonest]
            raise ValueError(f"{' and '.join(alike)} need served_model_names that differ more")
        if repeated := [name for name, uses in Counter(names).items() if uses > 1]:
            raise ValueError(f"the name {repeated[0]} is given twice")
        if self.default_model not in (None, *names):
            raise ValueError(f"default_model must be one of {', '.join(names)}")
        if sha256(b"").hexdigest() in map(str.lower, self.api_key_sha256):
            raise ValueError("api_key_sha256 holds the digest of an empty key")
        if self.grpc_port == self.port:
            raise ValueError("grpc_port and port must differ")
        return self
