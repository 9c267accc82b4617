"""What an operator decides about one model's engine."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, model_validator

from lockstep.engine.request import LogprobsMode
from lockstep.kernels.layout import BLOCK_TOKENS

MAX_RANKS = 256
MAX_ADAPTERS = 4096
MOST_SPECULATIVE_ROWS = 64  # in a step with drafts: each needs logits, and more are not replayed

Quantization = Literal["auto", "int8", "int4", "fp8", "awq", "gptq", "mxfp4", "nvfp4"]
InstructionSet = Literal["avx512_bf16", "avx512_vnni", "avx512", "avx2", "neon", "portable"]
AdapterName = Annotated[str, Field(pattern=r"^[^\x00-\x1f\x7f]{1,256}$")]
Location = Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=4096)]  # a folder or a hub name


class EngineConfig(BaseModel):
    """An engine's settings. Each description is also the help of the flag with the same name."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    model: str = Field(min_length=1, description="a Hugging Face hub name, or a folder")
    revision: str | None = Field(None, description="the hub branch, tag or commit to serve")
    tokenizer: str | None = Field(
        None, description="a tokenizer's file, folder or hub name (default: the model's own)"
    )
    hf_overrides: dict[str, JsonValue] | None = Field(
        None, description="keys that replace those of the model's config.json"
    )
    runner: Literal["auto", "generate", "pooling"] = Field(
        "auto", description="whether it writes text, or embeds or scores it; auto reads its files"
    )
    language_model_only: bool = Field(False, description="load no vision tower, and take no images")
    mm_processor_kwargs: dict[str, JsonValue] | None = Field(
        None, description="keys that replace those of the model's preprocessor_config.json"
    )
    tensor_parallel_size: int = Field(
        1, ge=1, le=MAX_RANKS, description="ranks that share each layer of the model"
    )
    pipeline_parallel_size: int = Field(
        1, ge=1, le=MAX_RANKS, description="stages among which a copy's layers are divided"
    )
    enable_expert_parallel: bool = Field(
        False, description="give each of a stage's ranks whole experts, not a part of every one"
    )
    device: Literal["auto", "cpu", "cuda"] = Field(
        "auto", description="auto takes GPUs if there are any"
    )
    exact: bool = Field(
        True, description="keep results bit-identical; --no-exact uses cuBLAS and all-reduce"
    )
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = Field(
        "auto",
        description="the type of the weights and the KV cache, and if bfloat16, of matmuls too; "
        "auto keeps 16-bit weights as they are stored, and on a CPU caches float32",
    )
    quantization: Quantization = Field(
        "auto",
        description="int8, int4 and fp8 quantise the weights at load; auto takes them as they are, "
        "and the others only check that they are so",
    )
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = Field(
        "auto", description="int8 and fp8 keep keys and values in 8 bits; auto follows --dtype"
    )
    max_model_len: int | None = Field(
        None, ge=2, description="most tokens in a prompt and its reply (default: the model's own)"
    )
    gpu_memory_utilization: float | None = Field(
        None,
        gt=0,
        le=1,
        description="share of the device's memory for weights, work and cache "
        "(default: 0.9 of a GPU; on a CPU, the cache may take half of what is free)",
    )
    kv_cache_tokens: int | None = Field(
        None, ge=BLOCK_TOKENS, description="a fixed size for the KV cache (default: what fits)"
    )
    kv_cache_share: float | None = Field(
        None, gt=0, le=1, description="share of the memory that is left which the KV cache may take"
    )
    kv_offloading_size: float | None = Field(
        None,
        gt=0,
        le=2**16,
        description="GiB of host memory, for each copy, that keep the prefixes which the KV cache "
        "evicts",
    )
    max_num_seqs: int = Field(256, ge=1, le=4096, description="most sequences running at once")
    max_num_batched_tokens: int | None = Field(
        None,
        ge=1,
        le=65536,
        description="most tokens in one step "
        "(default: 4096 on a GPU; on a CPU, 512 over all stages, or 2048 for embedding)",
    )
    enable_prefix_caching: bool = Field(True, description="reuse the cache of shared prefixes")
    prompt_lookup: bool = Field(
        True,
        description="speculate with earlier text that a reply repeats, and what a grammar forces",
    )
    draft_model: str | None = Field(
        None,
        min_length=1,
        description="speculate with this EAGLE-3 head, or smaller model of the same vocabulary",
    )
    mtp: bool | None = Field(
        None,
        description="speculate with the model's multi-token-prediction layers "
        "(default: if its files have them)",
    )
    num_speculative_tokens: int = Field(
        8, ge=1, le=32, description="when speculating, most tokens drafted for a reply in one step"
    )
    enable_lora: bool = Field(False, description="serve LoRA adapters, and load them while running")
    lora_modules: dict[AdapterName, Location] = Field(
        {}, max_length=MAX_ADAPTERS, description="adapters to serve, each a folder or a hub name"
    )
    max_loras: int | None = Field(
        None,
        ge=1,
        le=256,
        description="most adapters in one step; more take turns (default: 8, or 2 with experts)",
    )
    max_lora_rank: int | None = Field(
        None,
        ge=1,
        le=1024,
        description="an adapter's highest rank (default: 64, or 16 with experts)",
    )
    enable_weight_updates: bool = Field(
        False, description="let a trainer pause the model and replace its weights"
    )
    logprobs_mode: LogprobsMode = Field(
        "raw_logprobs",
        description="what a reply's logprobs are; processed ones come after biases, penalties, "
        "temperature and filters",
    )
    shared_memory: bool = Field(
        True, description="let CPU ranks on one host exchange results without Gloo"
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="CPU threads for each rank (default: a share of the cores)"
    )
    kernels: Literal["auto", InstructionSet, "triton", "reference"] = Field(
        "auto", description="the kernel path; auto takes the fastest"
    )
    enforce_eager: bool = Field(
        False, description="never capture steps, as CUDA graphs or otherwise"
    )
    load_format: Literal["auto", "dummy"] = Field(
        "auto", description="dummy makes random weights, for measuring speed"
    )
    step_timeout: float = Field(
        300,
        gt=0,
        le=86_400,
        description="seconds after which a step or a collective counts as hung",
    )

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.lora_modules and not self.enable_lora:
            raise ValueError("lora_modules needs enable_lora")
        if self.kv_offloading_size and not self.enable_prefix_caching:
            raise ValueError("kv_offloading_size needs prefix caching")
        if self.world_size > MAX_RANKS:
            raise ValueError(
                f"tensor_parallel_size times pipeline_parallel_size is over {MAX_RANKS}"
            )
        return self

    @property
    def world_size(self) -> int:
        """The ranks of one copy."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def layout(self) -> dict[str, int | bool]:
        names = "tensor_parallel_size", "pipeline_parallel_size", "enable_expert_parallel"
        return {name: getattr(self, name) for name in names}

    @property
    def changes_at_run_time(self) -> bool:
        return self.enable_lora or self.enable_weight_updates

    @property
    def has_cpp_kernels(self) -> bool:
        return self.device != "cuda" and self.kernels not in ("triton", "reference")

    @property
    def speculates(self) -> bool:
        return self.prompt_lookup or self.has_drafter

    @property
    def has_drafter(self) -> bool:
        return self.mtp or self.draft_model is not None

    @property
    def step_tokens(self) -> int:
        on_cpu = max(128, 512 // self.pipeline_parallel_size)  # so that every stage has a step
        return self.max_num_batched_tokens or (4096 if self.device == "cuda" else on_cpu)
