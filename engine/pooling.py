"""From texts to the requests of a model that embeds or scores, and from its vectors to answers."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.errors import RequestError, StartupError
from lockstep.engine.families.spec import ModelSpec
from lockstep.engine.limits import ModelLimits
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.tokenizer import Tokenizer

_Query = TypeVar("_Query")

_CHARACTERS_TO_TRY = 32  # for each token of the context. Few texts need more read


@dataclass(frozen=True)
class PoolingOptions:
    """What a call asks of each of its inputs."""

    limits: ModelLimits
    params: SamplingParams
    truncate_prompt_tokens: int | None = None  # -1 is the context
    max_document_tokens: int | None = None
    add_special_tokens: bool = True
    cache_salt: str = ""

    def __post_init__(self) -> None:
        kept, context = self.truncate_prompt_tokens, self.limits.max_model_len
        if kept is not None and not (kept == -1 or 0 < kept <= context):
            raise RequestError(
                f"truncate_prompt_tokens must be -1, or from 1 to {context}",
                "truncate_prompt_tokens",
            )

    def room(self, taken: int) -> int:
        """What is left for text. With no truncation, that is enough to be found too long."""
        kept, context = self.truncate_prompt_tokens, self.limits.max_model_len
        length = 2 * context + taken if kept is None else context if kept == -1 else kept
        if length <= taken:
            raise RequestError(
                f"truncate_prompt_tokens leaves no room beside {taken} special tokens",
                "truncate_prompt_tokens",
            )
        return length - taken


class PoolingProcessor:
    """Prepares texts as sentence-transformers does. A cut text keeps its start."""

    def __init__(self, model: ModelSpec, tokenizer: Tokenizer, chat: ChatFormat | None) -> None:
        assert model.pooling
        self._spec, self._tokenizer = model.pooling, tokenizer
        self._chat = chat if self._spec.uses_chat_template else None
        self._width = self._spec.width(model.hidden_size)
        self._special_tokens = cache(tokenizer.vocabulary.special_tokens)
        if self._spec.uses_chat_template and not chat:
            raise StartupError("this model's inputs go through a chat template, and it has none")

    def to_embed(
        self, inputs: Sequence[str | list[int]], options: PoolingOptions, field: str
    ) -> list[Request]:
        return [
            self._single(each, options, f"{field}[{number}]" if len(inputs) > 1 else field)
            for number, each in enumerate(inputs)
        ]

    def to_score(
        self, queries: Sequence[str], documents: Sequence[str], options: PoolingOptions, field: str
    ) -> list[Request]:
        """One query goes with every document, and several with one each."""
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"there are {len(queries)} queries for {len(documents)} documents: "
                "give one, or one for each",
                field,
            )
        if self._spec.task == "embed":
            whole = replace(options, max_document_tokens=None)
            return self.to_embed(queries, whole, "query") + self.to_embed(documents, options, field)
        fields = [f"{field}[{number}]" for number in range(len(documents))]
        encode = cache(lambda query: self._tokens(self._spec.prompt + query, options, whole=True))
        return [
            self._templated([("query", query), ("document", document)], options, at)
            if self._chat
            else self._pair(encode(query), document, options, at)
            for query, document, at in zip(
                _repeated(queries, len(fields)), documents, fields, strict=True
            )
        ]

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not 0 < dimensions <= self._width:
            raise RequestError(f"dimensions must be from 1 to {self._width}", "dimensions")

    def embedding(
        self, vector: bytes, dimensions: int | None = None, normalises: bool | None = None
    ) -> NDArray[np.float32]:
        """A call's `dimensions` are cut before it is normalised, and a checkpoint's after."""
        values = np.frombuffer(vector, np.float32)[:dimensions]
        if self._spec.normalises if normalises is None else normalises:
            values = _unit(values).astype(np.float32)
        return values if dimensions else values[: self._spec.dimensions]

    def scores(
        self, vectors: Sequence[bytes], documents: int, uses_activation: bool = True
    ) -> list[float]:
        """From the vectors of `to_score`. An embedding model's scores are cosines."""
        if self._spec.task == "embed":
            units = [_unit(self.embedding(each)) for each in vectors]
            pairs = zip(_repeated(units[:-documents], documents), units[-documents:], strict=True)
            return [float((query * document).sum()) for query, document in pairs]
        logits = (np.frombuffer(each, np.float32).tolist() for each in vectors)
        is_sigmoid = self._spec.applies_sigmoid and uses_activation
        activate: Callable[[float], float] = _sigmoid if is_sigmoid else float
        return [activate(first - sum(others)) for first, *others in logits]

    def _single(self, given: str | list[int], options: PoolingOptions, field: str) -> Request:
        if not isinstance(given, str):
            end = list(self._special_tokens(False).after)
            if len(given) > options.room(0):
                end *= given[-len(end) :] == end  # kept, if the caller has added it
                given = given[: options.room(len(end))] + end
            return _checked(given, options, field)
        if self._chat:
            return self._templated([("user", given)], options, field)
        tokens = self._tokens(self._spec.prompt + given, options)[: options.max_document_tokens]
        if not options.add_special_tokens:
            return _checked(tokens[: options.room(0)], options, field)
        special = self._special_tokens(False)
        kept = tokens[: options.room(special.length)]
        return _checked([*special.before, *kept, *special.after], options, field)

    def _pair(self, query: list[int], text: str, options: PoolingOptions, field: str) -> Request:
        special = self._special_tokens(True)
        room = options.room(special.length)
        document = self._tokens(text, options, len(query) > room)[: options.max_document_tokens]
        # The longer is cut first. Of an odd room, it keeps the greater half.
        is_longer = len(query) > len(document)
        query = query[: max(room - len(document), (room + is_longer) // 2)]
        first = [*special.before, *query, *special.between]
        tokens = [*first, *document[: room - len(query)], *special.after]
        at_fault = "query" if is_longer else field
        return _checked(tokens, options, at_fault, len(first) * special.marks_second)

    def _templated(
        self, turns: list[tuple[str, str]], options: PoolingOptions, field: str
    ) -> Request:
        """Only the last turn is ever cut."""
        assert self._chat
        system = [("system", self._spec.prompt)] * bool(self._spec.prompt)
        messages = [{"role": role, "content": content} for role, content in system + turns]
        last = self._tokens(turns[-1][1], options)
        excess = len(last) - min(options.max_document_tokens or len(last), options.room(0))
        while True:
            if excess > 0:
                last = last[:-excess]
                messages[-1]["content"] = decode(self._tokenizer, last, frozenset())
            tokens = self._chat.encode(messages, self._spec.adds_generation_prompt)
            if not 0 < (excess := len(tokens) - options.room(0)) <= len(last):
                return _checked(tokens, options, field)

    def _tokens(self, text: str, options: PoolingOptions, whole: bool = False) -> list[int]:
        """A text's own tokens. Of a very long one, unless `whole`, more than could be kept."""
        context, encode = options.limits.max_model_len, self._tokenizer.vocabulary.encode
        text = text.lower() if self._spec.lowercases else text
        if not whole and len(text) > (enough := _CHARACTERS_TO_TRY * (context + 64)):
            tokens = encode(text[:enough], False)
            if len(tokens) > context + 64:  # the cut changes only the last few
                return tokens
        return encode(text, False)


def _checked(tokens: list[int], options: PoolingOptions, field: str, second: int = 0) -> Request:
    request = Request(tokens, options.params, cache_salt=options.cache_salt, second_segment=second)
    options.limits.check(request, field)
    return request


def _repeated(queries: Sequence[_Query], count: int) -> Sequence[_Query]:
    return [*queries] * count if len(queries) == 1 else queries


def _unit(values: NDArray[np.floating]) -> NDArray[np.float64]:
    wide = values.astype(np.float64)
    return wide / max(math.sqrt((wide * wide).sum()), 1e-12)


def _sigmoid(logit: float) -> float:
    return 1 / (1 + math.exp(min(-logit, 700)))
