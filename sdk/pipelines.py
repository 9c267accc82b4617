"""Generation in a script, with no server and no Ray."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from os import PathLike, fspath
from statistics import fmean
from typing import Any, Self, overload

from tqdm.auto import tqdm

from lockstep.configs import ChatTemplateConfig, GenerationConfig, PytorchEngineConfig
from lockstep.engine.checkpoint.metadata import Checkpoint
from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.logs import log_to_stderr
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.text.grammars import Grammars
from lockstep.engine.text.reply import with_control_stops
from lockstep.local_model import LocalModel, Progress
from lockstep.prompting import InputProcessor, Prompt, is_single, is_token_ids
from lockstep.responses import Response, Session
from lockstep.translation import engine_config, in_their_spelling, sampling_params

logger = logging.getLogger(__name__)

_PROGRESS_AFTER_S = 2.0
_FOR_TEMPLATE = ("tools", "enable_thinking", "reasoning_effort", "chat_template_kwargs")

GenerationConfigs = GenerationConfig | Sequence[GenerationConfig] | None


def pipeline(
    model_path: str | PathLike[str],
    *older: Any,
    model_name: str | None = None,
    backend_config: PytorchEngineConfig | None = None,
    chat_template_config: ChatTemplateConfig | None = None,
    log_level: str | int = "WARNING",
    trust_remote_code: bool = False,
    tokenizer: str | PathLike[str] | None = None,
    **engine_settings: Any,
) -> "Pipeline":
    """Load a model. `engine_settings` are fields of `backend_config`, such as `tp`.

    The configs may also follow `model_path` without their names, in either of LMDeploy's orders.
    No code in a checkpoint is run, whatever `trust_remote_code` says.
    """
    for argument in older:
        if isinstance(argument, PytorchEngineConfig):
            backend_config = argument
        elif isinstance(argument, ChatTemplateConfig):
            chat_template_config = argument
        elif str(argument).upper() in logging.getLevelNamesMapping():
            log_level = argument
        elif isinstance(argument, str):
            model_name = argument
        elif argument is not None:
            backend_config = argument
    if not isinstance(backend_config, PytorchEngineConfig | None):
        raise StartupError(
            "backend_config must be a PytorchEngineConfig or a TurbomindEngineConfig"
        )
    if isinstance(log_level, int):
        log_level = logging.getLevelName(log_level)
    if log_level.upper() not in logging.getLevelNamesMapping():
        raise StartupError(f"log_level is {log_level!r}, not a level such as 'INFO'")
    log_to_stderr()
    logging.getLogger("lockstep").setLevel(log_level.upper())
    if model_name:
        logger.warning("model_name has no effect: the checkpoint decides the chat format")

    backend = copy(backend_config or PytorchEngineConfig())
    vars(backend).update(engine_settings)
    return Pipeline(
        fspath(model_path),
        backend,
        chat_template_config or ChatTemplateConfig(),
        tokenizer and fspath(tokenizer),
    )


class Pipeline:
    """A loaded model, made by `pipeline()`. It may be called from several threads at once."""

    def __init__(
        self, model: str, backend: PytorchEngineConfig, chat: ChatTemplateConfig, tokenizer: Any
    ) -> None:
        config = engine_config(backend, model, tokenizer).model_copy(update={"runner": "generate"})
        checkpoint = Checkpoint.of(config, weights=True, cache=backend.download_dir)
        self._tokenizer = checkpoint.tokenizer
        self._grammars = Grammars(checkpoint.tokenizer, checkpoint.end_tokens)
        self._inputs = InputProcessor(checkpoint, chat, self._grammars)
        self._model = LocalModel(config, checkpoint, backend.download_dir)

    @overload
    def __call__(
        self, prompts: Prompt, gen_config: GenerationConfigs = None, **options: Any
    ) -> Response: ...

    @overload
    def __call__(
        self, prompts: Sequence[Prompt], gen_config: GenerationConfigs = None, **options: Any
    ) -> list[Response]: ...

    def __call__(
        self,
        prompts: Any,
        gen_config: GenerationConfigs = None,
        do_preprocess: bool = True,
        use_tqdm: bool | None = None,
        **options: Any,
    ) -> Response | list[Response]:
        """One response for one prompt, or a list for a list. A long batch shows its progress."""
        batch = _as_batch(prompts)
        wholes: dict[int, Response] = {}
        hidden = use_tqdm is False or (use_tqdm is None and len(batch) < 2)
        with tqdm(
            total=len(batch),
            unit="prompt",
            disable=hidden,
            delay=0 if use_tqdm else _PROGRESS_AFTER_S,
        ) as bar:
            for part in self.stream_infer(batch, gen_config, do_preprocess, **options):
                if wholes.setdefault(part.index, part) is not part:
                    wholes[part.index].extend(part)
                bar.update(part.finish_reason is not None)
        return wholes[0] if is_single(prompts) else [wholes[index] for index in range(len(batch))]

    infer = batch_infer = __call__

    def stream_infer(
        self,
        prompts: Prompt | Sequence[Prompt],
        gen_config: GenerationConfigs = None,
        do_preprocess: bool = True,
        **options: Any,
    ) -> Iterator[Response]:
        """Yield what is new, for all prompts as it comes. `options` are fields of `gen_config`."""
        batch = _as_batch(prompts)
        if gen_config is None and not isinstance(do_preprocess, bool):  # LMDeploy's newer order
            gen_config, do_preprocess = do_preprocess, True
        if options.pop("adapter_name", None):
            raise RequestError("adapter_name is not supported", "adapter_name")
        for_template = {name: options.pop(name) for name in _FOR_TEMPLATE if name in options}
        if "request_output_len" in options:
            options["max_new_tokens"] = options.pop("request_output_len")
        if not isinstance(gen_config, list | tuple):
            params = [self._params(gen_config, options) for _ in batch]  # a seed each
        elif len(gen_config) == len(batch):
            params = [self._params(each, options) for each in gen_config]
        else:
            raise RequestError(
                f"there are {len(batch)} prompts but {len(gen_config)} configs", "gen_config"
            )

        requests = []
        for number, (prompt, settings) in enumerate(zip(batch, params, strict=True)):
            try:
                request = self._inputs.process(prompt, settings, do_preprocess, **for_template)
            except RequestError as error:
                raise RequestError(f"prompt {number}: {error}", "prompts") from error
            requests.append(self._model.fitted(request))
        return (_response(progress) for progress in self._model.stream(requests))

    def chat(
        self,
        prompt: str,
        session: Session | None = None,
        gen_config: GenerationConfig | None = None,
        **options: Any,
    ) -> Session:
        """One more turn of `session`, or the first of a new one."""
        session = session or Session()
        response = self(session.messages_with(prompt), gen_config, **options)
        session.response = response
        session.history += [] if response.error else [(prompt, response.text)]
        return session

    def get_ppl(self, input_ids: list[int] | list[list[int]]) -> list[float]:
        """Each text's mean cross-entropy, which as in LMDeploy is the log of its perplexity."""
        params = SamplingParams(max_tokens=0, prompt_logprobs=0)
        texts = _as_batch(input_ids)
        if not all(is_token_ids(text) and len(text) > 1 for text in texts):
            raise RequestError("input_ids must be two ids or more, or lists of those", "input_ids")
        losses = [0.0] * len(texts)
        for index, reply, delta, error in self._model.stream([Request(it, params) for it in texts]):
            if error:
                raise RequestError(f"text {index}: {error}", "input_ids") from error
            if delta.finish_reason:
                losses[index] = -fmean(
                    it for it in reply.prompt_tokens.logprobs() if it is not None
                )
        return losses

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _params(self, config: Any, options: dict[str, Any]) -> SamplingParams:
        config = GenerationConfig() if config is None else copy(config)
        if isinstance(config, GenerationConfig):
            vars(config).update(options)
        params = sampling_params(config)
        try:
            self._model.limits.check(self._model.fitted(Request([0], params)))
            if params.grammar:
                self._grammars.compile(params.grammar)
        except RequestError as error:
            raise in_their_spelling(error) from error
        return with_control_stops(params, self._tokenizer)


def _response(progress: Progress) -> Response:
    index, reply, delta, error = progress
    tokens, request = [token for token, _ in delta.tokens], reply.request
    response = Response(
        text=delta.text,
        generate_token_len=len(reply.generated),
        input_token_len=len(request.prompt),
        finish_reason=delta.finish_reason,
        token_ids=[token.id for token in tokens],
        index=index,
        seed=request.params.seed,
    )
    if request.params.logprobs is not None:
        response.logprobs = [
            dict(token.alternatives) | {token.id: token.logprob or 0.0} for token in tokens
        ]
    if error:
        logger.error("Prompt %d has no reply: %s", index, error)
        response.finish_reason, response.error = "error", str(error)
    return response


def _as_batch(prompts: Any) -> list[Any]:
    if not isinstance(prompts, Iterable):
        raise RequestError("prompts must be a string, messages, or a list of either", "prompts")
    return [prompts] if is_single(prompts) else list(prompts)
