"""Runs beam searches on the scheduler, which sees each round of each beam as a one-token request.

Between rounds a search holds nothing. Its blocks idle in the cache, where the next round finds
them: full ones to share, and each parent's last one to copy. So searches cannot deadlock over
slots or blocks, and one that loses its blocks only computes them again.
"""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import islice

from lockstep.engine.errors import GenerationError, RequestError
from lockstep.engine.request import Output, Request, SamplingParams, fresh_id
from lockstep.engine.scheduling.beam_search import BeamSearch
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.sequence import Beam, are_siblings
from lockstep.engine.scheduling.step import BeamOutput, Chunk, Continuation
from lockstep.engine.text.stops import StopTail
from lockstep.engine.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)

_Key = tuple[tuple[int, ...], bytes, str, str]  # the prompt, its images, the salt and the settings


@dataclass
class _Search:
    key: _Key
    request: Request  # the pattern of its beams' requests
    state: BeamSearch
    common: Output  # what every answer says about the prompt
    requests: dict[str, Request] = field(default_factory=dict)
    queued: dict[str, None] = field(default_factory=dict)  # those not yet reported as scheduled
    beams: list[Beam] = field(default_factory=list)  # one for each open hypothesis
    parents: list[Beam] = field(default_factory=list)
    continuations: dict[str, list[Continuation]] = field(default_factory=dict)  # by beam


class BeamSearches:
    """The running searches, each shared by equal requests. Iterates over the requests' ids."""

    def __init__(self, scheduler: Scheduler, tokenizer: Tokenizer) -> None:
        self._scheduler = scheduler
        self._tokenizer = tokenizer
        self._by_key: dict[_Key, _Search] = {}
        self._by_request: dict[str, _Search] = {}
        self._by_beam: dict[str, _Search] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_request)

    def add(self, request: Request) -> Output | None:
        """Join or begin a search, or answer at once if the request needs no computing."""
        search = self._search_of_sibling(request)
        self._scheduler.limits.check(request, sibling_passed=search is not None)
        if request.params.max_tokens == 0:
            params = request.params.model_copy(update={"beam_width": 1})
            return self._scheduler.add(replace(request, params=params))
        if search is None:
            settings = request.params.model_dump_json(exclude={"seed"})
            images = b"".join(image.digest for image in request.images)
            key = (tuple(request.prompt), images, request.prefix_salt, settings)
            search = self._by_key.get(key) or self._begin(key, request)
        search.requests[request.id] = request
        search.queued[request.id] = None
        self._by_request[request.id] = search
        return None

    def remove(self, request_id: str) -> None:
        if search := self._by_request.pop(request_id, None):
            del search.requests[request_id]
            search.queued.pop(request_id, None)
            if not search.requests:
                self._begin_round(search, [])
                self._discard_last_blocks(search.parents)
                del self._by_key[search.key]

    def newly_scheduled(self, beam_id: str) -> list[str]:
        """The requests that a beam is about to run for, and that no beam has run for before."""
        search = self._by_beam[beam_id]
        queued, search.queued = list(search.queued), {}
        return queued

    def settle(self, chunk: Chunk, output: BeamOutput) -> list[Output]:
        """Take in a beam's output, and return the answers if that ends its search."""
        if (search := self._by_beam.get(output.request_id)) is None:
            return []
        self._scheduler.settle(chunk, output)
        error = output.error
        try:
            if not error and self._goes_on(search, chunk, output):
                return []
        except Exception as cause:
            logger.exception("A beam search failed")
            error = GenerationError(f"beam search failed for this request: {cause}")
        answers = [
            Output(member.id, error=error) if error else _answer(search, member)
            for member in search.requests.values()
        ]
        for answer in answers:
            self.remove(answer.request_id)
        return answers

    def _search_of_sibling(self, request: Request) -> _Search | None:
        """The search of another choice of this prompt. Choices arrive one after another."""
        for member, search in islice(reversed(self._by_request.items()), 1):
            if are_siblings(request, search.requests[member]):
                return search
        return None

    def _begin(self, key: _Key, request: Request) -> _Search:
        scheduler = self._scheduler
        salt = request.cache_salt if scheduler.config.enable_prefix_caching else fresh_id()
        request = replace(request, generated=[], cache_salt=salt, id=fresh_id())
        state = BeamSearch(request, scheduler.limits, self._empty_text(request.params))
        search = _Search(key, request, state, Output(request.id))
        self._begin_round(search, [Beam(request, scheduler.limits, parent=None)])
        self._by_key[key] = search
        return search

    def _goes_on(self, search: _Search, chunk: Chunk, output: BeamOutput) -> bool:
        if chunk.request is search.request:
            search.common.prompt_tokens += output.prompt_tokens
            search.common.cached_tokens = output.cached_tokens
            search.common.queued_s = output.queued_s
        if chunk.samples:
            search.continuations[output.request_id] = output.continuations
        if len(search.continuations) == len(search.beams):
            search.state.advance([search.continuations[each.request.id] for each in search.beams])
            children = []
            for hypothesis in search.state.open:
                generated = [token.id for token in hypothesis.tokens]
                request = replace(search.request, generated=generated, id=fresh_id())
                children.append(
                    Beam(request, self._scheduler.limits, search.beams[hypothesis.parent])
                )
            self._begin_round(search, children)
        return bool(search.beams)

    def _begin_round(self, search: _Search, beams: list[Beam]) -> None:
        for beam in search.beams:
            self._scheduler.remove(beam.request.id)
            del self._by_beam[beam.request.id]
        self._discard_last_blocks(search.parents)
        search.parents, search.beams, search.continuations = search.beams, beams, {}
        for beam in beams:
            self._scheduler.enqueue(beam)
            self._by_beam[beam.request.id] = search

    def _discard_last_blocks(self, beams: list[Beam]) -> None:
        for beam in beams:
            self._scheduler.cache.discard(beam.request.id)

    def _empty_text(self, params: SamplingParams) -> StopTail:
        tokenizer = self._tokenizer
        skipped = tokenizer.control_ids if params.skip_special_tokens else frozenset()
        return StopTail(
            [stop.encode() for stop in params.stop],
            lambda token: b"" if token in skipped else tokenizer.bytes_of(token),
        )


def _answer(search: _Search, member: Request) -> Output:
    found = search.state.finished
    if member.choice >= len(found):
        asked = member.choice + 1
        problem = f"{asked} replies were asked for, but these settings allow only {len(found)}"
        return Output(member.id, error=RequestError(problem, "beam_width"))
    return replace(
        search.common,
        request_id=member.id,
        tokens=list(found[member.choice].tokens[len(member.generated) :]),
        prompt_tokens=[] if member.generated else list(search.common.prompt_tokens),
        finish_reason=found[member.choice].finish_reason,
    )
