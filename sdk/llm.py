"""vLLM's offline API: generation, embedding and scoring in a script, with no server and no Ray."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Any, Self

from pydantic import ValidationError
from tqdm.auto import tqdm

from lockstep.configs import ChatTemplateConfig
from lockstep.engine import request
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import RequestError, StartupError, first_problem
from lockstep.engine.logs import log_to_stderr
from lockstep.engine.pooling import PoolingOptions, PoolingProcessor
from lockstep.engine.request import Request, Task, fresh_id
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.grammars import Grammars
from lockstep.engine.text.reply import Delta, Reply, with_control_stops
from lockstep.engine.vllm_settings import SAME_VALUES, translated
from lockstep.local_model import LocalModel
from lockstep.outputs import (
    CompletionOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringOutput,
    logprobs_of,
)
from lockstep.prompting import InputProcessor, is_single, is_token_ids
from lockstep.sampling_params import (
    PoolingParams,
    SamplingParams,
    check_pooling_params,
    engine_params,
)

Params = SamplingParams | Sequence[SamplingParams] | None
_Prepared = tuple[str | None, Request]  # with the prompt's text

_METHODS = {"generate": "generate or chat", "embed": "embed or score", "score": "score"}


@dataclass(frozen=True)
class LoRARequest:
    """An adapter to generate with. Its files are read once for each name, id and path."""

    lora_name: str
    lora_int_id: int
    lora_path: str | PathLike[str]


Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM:
    """A loaded model. `settings` are the flags of `lockstep serve` that concern an engine."""

    def __init__(
        self,
        model: str | PathLike[str],
        *,
        seed: int | None = None,
        chat_template: str | PathLike[str] | None = None,
        generation_config: str = "auto",
        download_dir: str | None = None,
        **settings: Any,
    ) -> None:
        """`seed` decides the seeds of the requests that have none."""
        log_to_stderr()
        if generation_config not in ("auto", "vllm", "none"):
            raise StartupError("generation_config must be auto, vllm or none")
        config = _engine_config(settings | {"model": fspath(model)})
        checkpoint = Checkpoint.of(config, weights=True, cache=download_dir)
        self._defaults = checkpoint.sampling_defaults() if generation_config == "auto" else {}
        self._seeds = random.Random(seed)
        self._tokenizer = checkpoint.tokenizer
        self._grammars = Grammars(checkpoint.tokenizer, checkpoint.end_tokens)
        chat = ChatTemplateConfig(fspath(chat_template) if chat_template else None)
        self._inputs = InputProcessor(checkpoint, chat, self._grammars)
        spec = checkpoint.spec
        self._pooling = spec.pooling and PoolingProcessor(spec, self._tokenizer, self._inputs.chat)
        self._adapters: dict[LoRARequest, str] = {}
        self._model = LocalModel(config, checkpoint, download_dir)

    def generate(
        self,
        prompts: Any,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """A prompt is a text, token ids, or a dictionary of `prompt` or of `prompt_token_ids`."""

        def prepare(prompt: Any, params: request.SamplingParams) -> _Prepared:
            prompt = _text_or_ids(prompt)
            text = prompt if isinstance(prompt, str) else None
            return text, self._inputs.process(prompt, params, do_preprocess=False)

        return self._run(_listed(prompts), sampling_params, lora_request, prepare, use_tqdm)

    def chat(
        self,
        messages: list[Any],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        lora_request: Adapters = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Replies to a conversation, or to each of a list. Reasoning and calls stay in the text."""

        def prepare(conversation: Any, params: request.SamplingParams) -> _Prepared:
            first = self._inputs.process(
                conversation,
                params,
                do_preprocess=True,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )
            return decode(self._tokenizer, first.prompt, frozenset()), first

        conversations = [messages] if is_single(messages) else list(messages)
        return self._run(conversations, sampling_params, lora_request, prepare, use_tqdm)

    def embed(
        self,
        prompts: Any,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Takes prompts as `generate` does."""
        self._require("embed")
        pooling, asked = self._pooling, pooling_params or PoolingParams()
        assert pooling
        check_pooling_params(asked)
        pooling.check_dimensions(asked.dimensions)
        inputs = list(map(_text_or_ids, _listed(prompts)))
        requests = pooling.to_embed(inputs, self._options(truncate_prompt_tokens), "prompts")
        embeddings = (
            pooling.embedding(vector, asked.dimensions, asked.normalize).tolist()
            for vector in self._vectors(requests, use_tqdm)
        )
        return list(map(PoolingRequestOutput.of, requests, map(EmbeddingOutput, embeddings)))

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Scores one query with each document, or each of several queries with its own."""
        self._require("score")
        assert self._pooling
        queries, documents = _listed(data_1), _listed(data_2)
        if not (documents and all(isinstance(each, str) for each in queries + documents)):
            raise RequestError("queries and documents must be texts, one or more of each")
        options = self._options(truncate_prompt_tokens)
        requests = self._pooling.to_score(queries, documents, options, "documents")
        scores = self._pooling.scores(self._vectors(requests, use_tqdm), len(documents))
        own = requests[-len(documents) :]
        return list(map(PoolingRequestOutput.of, own, map(ScoringOutput, scores)))

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the checkpoint's `generation_config.json`, which serve if none are given."""
        return SamplingParams(**self._defaults)

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        prompts: list[Any],
        given: Params,
        lora_request: Adapters,
        prepare: Callable[[Any, request.SamplingParams], _Prepared],
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        self._require("generate")
        given = self.get_default_sampling_params() if given is None else given
        settings = given if isinstance(given, Sequence) else [given] * len(prompts)
        if len(settings) != len(prompts):
            raise RequestError(
                f"there are {len(prompts)} prompts but {len(settings)} SamplingParams"
            )
        adapters = (
            lora_request if isinstance(lora_request, Sequence) else [lora_request] * len(prompts)
        )
        if len(adapters) != len(prompts):
            raise RequestError(f"there are {len(prompts)} prompts but {len(adapters)} LoRARequests")
        texts, choices = [], []
        for number, (prompt, theirs) in enumerate(zip(prompts, settings, strict=True)):
            params = engine_params(theirs, self._seeds.getrandbits(53))
            try:
                text, first = prepare(prompt, with_control_stops(params, self._tokenizer))
                self._model.limits.check(first := self._model.fitted(first))
                if first.params.grammar:
                    self._grammars.compile(first.params.grammar)
            except RequestError as error:
                raise RequestError(f"prompt {number}: {error}", error.field) from error
            texts.append(text)
            first = replace(first, adapter=self._digest_of(adapters[number]))
            choices.append([replace(first, choice=at, id=fresh_id()) for at in range(theirs.n)])
        ended = self._replies([each for requests in choices for each in requests], use_tqdm)
        return [
            self._output(text, [ended[each.id] for each in requests])
            for text, requests in zip(texts, choices, strict=True)
        ]

    def _digest_of(self, adapter: LoRARequest | None) -> str:
        if adapter and adapter not in self._adapters:
            self._adapters[adapter] = self._model.load_adapter(
                adapter.lora_name, fspath(adapter.lora_path)
            )
        return self._adapters[adapter] if adapter else ""

    def _require(self, task: Task) -> None:
        if not self._model.limits.can(task):
            raise RequestError(f"this model cannot {task}: use {_METHODS[self._model.limits.task]}")

    def _options(self, truncate_prompt_tokens: int | None) -> PoolingOptions:
        return PoolingOptions(self._model.limits, request.SamplingParams(), truncate_prompt_tokens)

    def _vectors(self, requests: list[Request], use_tqdm: bool) -> list[bytes]:
        ended = self._replies(requests, use_tqdm)
        return [ended[each.id][0].vector for each in requests]

    def _replies(self, requests: list[Request], use_tqdm: bool) -> dict[str, tuple[Reply, Delta]]:
        ended: dict[str, tuple[Reply, Delta]] = {}
        with tqdm(total=len(requests), unit="reply", disable=not use_tqdm) as bar:
            for _, reply, delta, error in self._model.stream(requests):
                if error:
                    raise error
                ended.setdefault(reply.request.id, (reply, Delta()))[1].extend(delta)
                bar.update(delta.finish_reason is not None)
        return ended

    def _output(self, text: str | None, replies: list[tuple[Reply, Delta]]) -> RequestOutput:
        first, tokenizer = replies[0][0], self._tokenizer
        scores = (
            None if it.logprob is None else logprobs_of(it, tokenizer)
            for it, _ in first.prompt_tokens
        )
        return RequestOutput(
            first.request.id,
            text,
            first.request.prompt,
            None if first.request.params.prompt_logprobs is None else list(scores),
            [CompletionOutput.of(reply, whole, tokenizer) for reply, whole in replies],
            first.cached_tokens,
        )


def _listed(prompts: Any) -> list[Any]:
    return [prompts] if isinstance(prompts, str | dict) or is_token_ids(prompts) else list(prompts)


def _text_or_ids(prompt: Any) -> str | list[int]:
    if isinstance(prompt, dict) and prompt.keys() <= {"prompt", "prompt_token_ids"}:
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if not (isinstance(prompt, str) or is_token_ids(prompt)):
        raise RequestError("it must be a text, or hold only prompt or prompt_token_ids")
    return prompt


def _engine_config(settings: dict[str, Any]) -> EngineConfig:
    given = translated({name: value for name, value in settings.items() if value is not None})
    plain = {
        name: SAME_VALUES.get(name, {}).get(str(value).lower(), value)
        for name, value in given.items()
    }
    plain.pop("max_images", None)  # which guards a server
    if server_only := plain.keys() & {"lora_modules", "enable_weight_updates"}:
        raise StartupError(f"{min(server_only)} is for a server: a script takes a lora_request")
    if str(plain.pop("replicas", 1)) != "1":
        raise StartupError("data_parallel_size: a script has one copy of the model")
    try:
        return EngineConfig(**plain)
    except ValidationError as error:
        raise StartupError(": ".join(first_problem(error))) from error
