"""Takes a request from its arrival to the scheduler's queue.

On the way it may wait for a pause to end, for a prefill replica, for its grammar to compile and for
its images to be encoded. A method that returns an `Output` has ended the request.
"""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from lockstep.engine.core.intake import Intake
from lockstep.engine.errors import GenerationError, LockstepError, RequestError, UnavailableError
from lockstep.engine.request import Output, Request
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.searches import BeamSearches
from lockstep.engine.worker.executor import Executor
from lockstep.engine.worker.image_encoder import ImageEncoder

logger = logging.getLogger(__name__)

Continuation = Callable[[], Output | None]


class Admission:
    """It belongs to the engine's thread, to which `resume` hands work from any other."""

    def __init__(
        self,
        intake: Intake,
        scheduler: Scheduler,
        searches: BeamSearches,
        executor: Executor,
        images: ImageEncoder | None,
        resume: Callable[[Continuation], None],
    ) -> None:
        self.compilers = ThreadPoolExecutor(2, "lockstep-grammar")
        self.compiling: dict[str, Request] = {}
        self.fetch_prefix: Callable[[Request], Future[None] | None] = lambda request: None
        """Begins to bring a prompt's blocks from a prefill replica, if that is worth it."""
        self._intake = intake
        self._scheduler = scheduler
        self._searches = searches
        self._executor = executor
        self._images = images
        self._resume = resume

    def receive(self, request: Request) -> Output | None:
        try:
            if not self._intake.admits(request):
                return None
        except UnavailableError as error:
            return Output(request.id, error=error)
        return None if request.prefill and self._fetches(request) else self._prepare(request)

    def queue(self, request: Request, compilation: Future[Any] | None = None) -> Output | None:
        try:
            if compilation:
                compilation.result()
            if request.adapter and request.adapter not in self._executor.runner.adapters.known:
                raise RequestError("this adapter is not loaded", "model")
            if request.images and not request.image_features and self._images is not None:
                self._scheduler.limits.check(request)
                if not (encoded := self._images.with_features(request)):
                    return None
                request = encoded
            taker = self._searches if request.params.beam_width > 1 else self._scheduler
            return taker.add(request)
        except Exception as error:
            return failed(request.id, error, "the request is malformed")

    def remove(self, request_id: str) -> None:
        """Forgets it, however far it has come."""
        self.compiling.pop(request_id, None)
        self._intake.remove(request_id)
        if self._images:
            self._images.remove(request_id)
        self._searches.remove(request_id)
        self._scheduler.remove(request_id)

    def _fetches(self, request: Request) -> bool:
        def go_on() -> Output | None:
            fetched = self._intake.fetching.pop(request.id, None)
            return self._prepare(fetched) if fetched else None

        self._intake.fetching[request.id] = request
        if fetch := self.fetch_prefix(request):
            fetch.add_done_callback(lambda _: self._resume(go_on))
        else:
            del self._intake.fetching[request.id]
        return fetch is not None

    def _prepare(self, request: Request) -> Output | None:
        """A grammar or a list of bad words is compiled off this thread, before it queues."""

        def go_on() -> Output | None:
            compiled = self.compiling.pop(request.id, None)
            return self.queue(compiled, compilation) if compiled else None

        if not request.params.reads_reply:
            return self.queue(request)
        self.compiling[request.id] = request
        compilation = self.compilers.submit(self._executor.sampler.prepare, request.params)
        compilation.add_done_callback(lambda _: self._resume(go_on))
        return None


def failed(request_id: str, error: Exception, summary: str) -> Output:
    if not isinstance(error, LockstepError):
        logger.error("Request %s could not be queued", request_id, exc_info=error)
        error = GenerationError(f"{summary}: {error}")
    return Output(request_id, error=error)
