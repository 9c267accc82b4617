"""The requests of one API call, from submission to their last piece of text."""

import asyncio
from collections.abc import AsyncGenerator, Iterable

from lockstep.deployments.frontend.context import RequestContext
from lockstep.deployments.frontend.request_log import MAX_TIMELINES, report_call
from lockstep.deployments.routing.metrics import RequestTimer
from lockstep.deployments.routing.model_version import ModelVersion
from lockstep.deployments.routing.request_state import RequestState
from lockstep.deployments.routing.router import Router
from lockstep.deployments.routing.timeline import Timeline
from lockstep.deployments.routing.usage import Usage
from lockstep.engine.request import Output, Request
from lockstep.engine.text.reply import Delta, Reply

_MAX_TOKENS_IN_PREFILL = 2**18  # routing, sending and queueing all take time by the token


def weight_label(versions: Iterable[str], adapter: str) -> str:
    """What a reply calls the weights that made it: `first,later+adapter`."""
    return "+".join(filter(None, [",".join(versions), adapter]))


class Generation:
    """Submits a call's requests a few at a time, and turns their outputs into text.

    It runs from the moment it is made, until it is finished or closed.
    """

    def __init__(
        self,
        router: Router,
        version: ModelVersion,
        requests: list[Request],
        request_context: RequestContext,
        name: str,
    ) -> None:
        """`name` is that of the model or the adapter."""
        self.replies = [Reply(version.input_processor.tokenizer, request) for request in requests]
        self.fingerprint = ""  # of the groups that have answered
        self._weight_versions: dict[str, None] = {}
        request_context.has_generated = True
        self._name = name
        self._router = router
        self._version = version
        self._request_context = request_context
        # Half the slots at most, so that others are served meanwhile.
        self._max_running = max(router.config.max_num_seqs // 2, requests[0].params.beam_width)
        self._submitted = 0
        self._running: dict[int, tuple[RequestState, asyncio.Task[None]]] = {}  # by reply
        self._unread: dict[int, Delta] = {}
        self._error: Exception | None = None
        self._has_unread = asyncio.Event()
        self._timelines: list[Timeline] = []
        self._is_closed = False
        prompts = {id(each.prompt): len(each.prompt) for each in requests}  # choices share theirs
        claimed = sum(len(each.claimed) for each in requests)
        self._charge(Usage(requests=1, prompt_tokens=sum(prompts.values()) + claimed))
        self._submit_more()

    async def stream(self) -> AsyncGenerator[dict[int, Delta]]:
        """Yield, by reply, all that is new. A slow reader gets fewer and larger deltas."""
        try:
            while self._running or self._unread or self._error:
                await self._has_unread.wait()
                self._has_unread.clear()
                deltas, self._unread = self._unread, {}
                if not self._error:
                    self._submit_more()
                if deltas:
                    yield deltas
                if self._error and not self._unread:
                    raise self._error
        finally:
            self.close()

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        is_cut_short = self._running or self._submitted < len(self.replies)
        outcome = "failed" if self._error else "cancelled" if is_cut_short else "finished"
        self._cancel_all()
        report_call(
            self._request_context, self._name, outcome, self._error, self.replies, self._timelines
        )

    def _charge(self, usage: Usage) -> None:
        rights = self._request_context.rights
        self._router.metrics.usage.add(rights.name, usage)
        self._request_context.rate_limits.spend(rights, usage)

    def _submit_more(self) -> None:
        prompts = (each.request.prompt for each, _ in self._running.values() if not each.has_begun)
        in_prefill = {id(prompt): len(prompt) for prompt in prompts}  # choices share theirs
        tokens = sum(in_prefill.values())
        while self._submitted < len(self.replies) and len(self._running) < self._max_running:
            index, request = self._submitted, self.replies[self._submitted].request
            if id(request.prompt) not in in_prefill:
                has_a_prompt_for_each_group = len(in_prefill) >= len(self._router.replicas.ready)
                if tokens >= _MAX_TOKENS_IN_PREFILL and has_a_prompt_for_each_group:
                    return
                in_prefill[id(request.prompt)] = len(request.prompt)
                tokens += len(request.prompt)
            state = RequestState(request, self._version, self._request_context.id)
            self._running[index] = state, asyncio.create_task(self._read(index, state))
            self._submitted += 1
            if index < MAX_TIMELINES:
                self._timelines.append(state.timeline)
            self._router.submit(state)

    async def _read(self, index: int, state: RequestState) -> None:
        """Follow one reply, whether or not the caller reads, so that a stop string ends it."""
        timer = RequestTimer(self._router.metrics, len(state.request.prompt))
        try:
            while index in self._running:
                output = await state.outputs.get()
                delta = self.replies[index].add(output)
                self._note_source(state, output)
                timer.record(output)
                self._charge(Usage(generation_tokens=len(delta.tokens)))
                if delta.finish_reason:
                    timer.stop(delta.finish_reason)
                    state.timeline.finish()
                    self._router.cancel(state)  # the engine knows nothing of stop strings
                    del self._running[index]
                if delta.tokens or delta.finish_reason:
                    self._unread.setdefault(index, Delta()).extend(delta)
                    self._has_unread.set()
        except Exception as error:
            self._error = error
            self._cancel_all()
            self._has_unread.set()

    def _note_source(self, state: RequestState, output: Output) -> None:
        self.fingerprint = state.fingerprint or ""
        if not self._weight_versions.keys() >= set(output.weight_versions):
            self._weight_versions |= dict.fromkeys(output.weight_versions)
            self._request_context.weight_version = weight_label(
                self._weight_versions, state.request.adapter
            )

    def _cancel_all(self) -> None:
        while self._running:
            _, (state, reader) = self._running.popitem()
            self._router.cancel(state)
            reader.cancel()
