"""The leader's loop: accept requests, plan a step, launch it, and finish the step before it."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from concurrent.futures import wait as wait_for
from dataclasses import dataclass, replace
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

from lockstep.engine.core.admission import Admission, Continuation, failed
from lockstep.engine.core.intake import Intake
from lockstep.engine.errors import UnavailableError
from lockstep.engine.request import Output, Request
from lockstep.engine.runtime_state import PauseMode
from lockstep.engine.scheduling.scheduler import Scheduler
from lockstep.engine.scheduling.searches import BeamSearches
from lockstep.engine.scheduling.step import BeamOutput, Step
from lockstep.engine.speculation.planning import Speculation
from lockstep.engine.speculation.proposers import Proposer
from lockstep.engine.worker.executor import Executor, StepInFlight
from lockstep.engine.worker.image_encoder import ImageEncoder

logger = logging.getLogger(__name__)

Result = TypeVar("Result")
Deliver = Callable[[list[Output]], None]
OnScheduled = Callable[[list[str]], Future[None]]
"""Tells of requests that have left the queue. Their step waits for the result."""

# Planning ahead saves a fraction of a millisecond, but whoever arrives during a step then misses
# the next as well. A CPU takes so long over a step of more rows that it is better to wait.
_MOST_ROWS_IN_A_QUICK_CPU_STEP = 16
_NOTABLE_LAG_S = 0.01
_POLL_S = 1
_MOST_WAITING_FEATURE_BYTES = 2**30


@dataclass(frozen=True)
class _Submit:
    requests: list[Request]


@dataclass(frozen=True)
class _Cancel:
    request_ids: list[str]


@dataclass(frozen=True)
class _Resume:
    go_on: Continuation


@dataclass(frozen=True)
class _Call:
    work: Callable[[], Any]
    result: Future[Any]


class _Launched(NamedTuple):
    step: Step
    flight: Future[StepInFlight]


class Engine:
    """The leader's loop, on a thread of its own, which delivers outputs. Call it from any."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        proposers: list[Proposer],
        images: ImageEncoder | None = None,
        weight_version: str = "",
    ) -> None:
        self.limits = scheduler.limits
        self.speculation = Speculation(scheduler, proposers)
        self.executor = executor
        self.load = scheduler.load
        self.resident_adapters: tuple[str, ...] = ()
        self.failure: Exception | None = None
        self.lag_s = 0.0  # the sum of the notable delays that were not the model's own
        self.scheduler = scheduler
        self._images = images
        self._searches = BeamSearches(scheduler, executor.sampler.tokenizer)
        self._step_timeout_s = scheduler.config.step_timeout
        self._inbox: SimpleQueue[_Submit | _Cancel | _Resume | _Call | None] = SimpleQueue()
        self._device = ThreadPoolExecutor(1, "lockstep-step", executor.runner.device.activate)
        self._thread = threading.Thread(target=self._serve, name="lockstep-engine", daemon=True)
        self._intake = Intake(weight_version)
        self.admission = Admission(
            self._intake, scheduler, self._searches, executor, images, self._resume
        )
        self._calls: list[_Call] = []
        self._stages = scheduler.config.pipeline_parallel_size
        self._in_flight: deque[_Launched] = deque()
        self._listeners: list[Deliver] = []
        self._closing = False

    def start(self, deliver: Deliver, on_scheduled: OnScheduled | None = None) -> None:
        self._on_scheduled = on_scheduled
        self.listen(deliver)
        self._thread.start()

    def listen(self, deliver: Deliver) -> None:
        """Every listener gets all outputs, on the engine's thread."""
        self._listeners.append(deliver)

    def watch_cache(self, on_change: Callable[[bytes, bool], None]) -> None:
        """Tell, on the engine's thread, of each prefix digest that enters or leaves the cache."""
        self.scheduler.cache.watch(on_change)

    def submit(self, requests: list[Request]) -> None:
        self._inbox.put(_Submit(requests))

    def cancel(self, request_ids: list[str]) -> None:
        self._inbox.put(_Cancel(request_ids))

    def close(self) -> None:
        self._inbox.put(None)
        self._thread.join()
        self.admission.compilers.shutdown(cancel_futures=True)
        self._device.shutdown(wait=not isinstance(self.failure, TimeoutError))

    def call(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the engine's thread, between steps. If it raises, the engine stops."""
        self._inbox.put(call := _Call(work, Future()))
        while not wait_for([call.result], _POLL_S).done:
            if self._closing and not self._thread.is_alive():
                raise UnavailableError("the engine has stopped")
        result: Result = call.result.result()
        return result

    # These are for `call`.

    @property
    def weight_version(self) -> str:
        return self._intake.weight_version

    def on_device(self, work: Callable[[], None]) -> None:
        """Run `work` on the thread of the steps."""
        self._device.submit(work).result()

    def is_fetching(self, request_id: str) -> bool:
        """For any thread."""
        return request_id in self._intake.fetching

    def requests(self) -> list[Request]:
        """Those that it has let in, and not finished."""
        scheduler = self.scheduler
        sequences = *scheduler.running.values(), *map(scheduler.waiting.get, scheduler.waiting)
        queued = [each.request for each in sequences if each]
        return [
            *queued,
            *self.admission.compiling.values(),
            *self._intake.fetching.values(),
            *(self._images.requests if self._images else ()),
        ]

    def adapters_in_use(self) -> set[str]:
        return {each.adapter for each in (*self.requests(), *self._intake.outside.values())}

    def set_pause(self, mode: PauseMode | None) -> None:
        if mode == "abort":
            self._abort()
        if mode != self._intake.pause:
            self._report(
                list(filter(None, map(self.admission.receive, self._intake.set_pause(mode))))
            )

    def reset_prefix_cache(self) -> None:
        self.scheduler.cache.reset()
        self._deliver([])  # which has the changes passed on

    def replace_weights(
        self, load: Callable[[], None] | None, version: str, continues: tuple[str, ...]
    ) -> None:
        """Any reply in hand is computed again, with the new weights, as far as it has come."""
        if load:
            self.on_device(load)
            self.scheduler.restart()
            if self._images is not None:
                self._images.forget_features()
            self._deliver([])
        self._intake.weight_version, self._intake.continues = version, continues

    def _abort(self) -> None:
        """Ends the replies that are of use as far as they have come. Others are left to finish."""
        scored = {name for name, it in self.scheduler.running.items() if not it.unscored}
        aborted = [
            Output(each.id, finish_reason="abort")
            for each in self.requests()
            if self.limits.task == "generate" and each.params.beam_width == 1 and not each.claimed
            if each.params.prompt_logprobs is None or each.id in scored
        ]
        for output in aborted:
            self.admission.remove(output.request_id)
        self._report(aborted)

    def _serve(self) -> None:
        try:
            while not self._closing:
                self._step()
        except Exception as error:
            logger.exception("The engine stopped")
            self.failure = error
        # A broken engine still answers, so that nobody waits on it for ever.
        while True:
            self._turn_away([*self._searches])  # first, since their beams are in the scheduler
            self._turn_away([*self.scheduler.running, *self.scheduler.waiting])
            self._turn_away([*(self._images or ()), *self._intake.outside])
            while self._calls:
                self._calls.pop().result.set_exception(UnavailableError("the engine has stopped"))
            if self._closing:
                return
            self._accept(wait=True)

    def _turn_away(self, request_ids: list[str]) -> None:
        for request_id in request_ids:
            self.admission.remove(request_id)
            cause = f"the engine stopped: {self.failure or 'it was closed'}"
            self._deliver([Output(request_id, error=UnavailableError(cause))])

    def _step(self) -> None:
        in_flight, began = self._in_flight, time.thread_time()
        if in_flight and self._awaits(in_flight[-1].step):
            self._finish_all()
        has_work = self.load.running + self.load.waiting > self._intake.count
        self._accept(wait=not in_flight and (self._intake.is_frozen or not has_work))
        if self._calls or self._intake.is_frozen:
            self._finish_all()
            self._answer_calls()
            return
        if step := self.speculation.add_drafts(self.scheduler.plan()):
            in_flight.append(self._launch(step))
        # With a step more than there are stages, replies would settle into as many small batches.
        must_wait = len(in_flight) > (max(1, self._stages - 1) if step else 0)
        self._report(self._finish(in_flight.popleft()) if must_wait else [])
        self._note_lag(time.thread_time() - began)
        if self._images:
            self._encode_images(self._images)

    def _finish_all(self) -> None:
        while self._in_flight:
            self._report(self._finish(self._in_flight.popleft()))

    def _answer_calls(self) -> None:
        while self._calls:  # one that raises stays listed, to be told that the engine has stopped
            self._calls[0].result.set_result(self._calls[0].work())
            del self._calls[0]
        self._report([])

    def _encode_images(self, encoder: ImageEncoder) -> None:
        """Gives the vision tower a turn, unless much of what it has made still waits."""
        if not (request_id := encoder.current):
            waiting = filter(None, map(self.scheduler.waiting.get, self.scheduler.waiting))
            features = {id(it): it for each in waiting for it in each.request.image_features}
            if sum(each.nbytes for each in features.values()) > _MOST_WAITING_FEATURE_BYTES:
                return
            request_id = encoder.begin()
            if self._on_scheduled:  # from here on, it could be what kills the group
                self._on_scheduled([request_id]).result()
        if not wait_for([turn := self._device.submit(encoder.advance)], self._step_timeout_s).done:
            raise TimeoutError(f"the vision tower did not answer in {self._step_timeout_s:g} s")
        try:
            answers = list(filter(None, map(self.admission.queue, turn.result())))
        except Exception as error:
            encoder.remove(request_id)
            answers = [failed(request_id, error, "its images could not be encoded")]
        self._report(answers)

    def _launch(self, step: Step) -> _Launched:
        request_ids = []
        for chunk in step:
            if chunk.request.params.beam_width > 1:
                request_ids += self._searches.newly_scheduled(chunk.request.id)
            elif chunk.initial_tokens is not None:
                request_ids.append(chunk.request.id)
        notified = self._on_scheduled(request_ids) if self._on_scheduled and request_ids else None

        if self._stages > 1:
            if notified:
                notified.result(self._step_timeout_s)
            self.executor.send_ahead(step)

        def launch() -> StepInFlight:
            if notified:
                notified.result()
            return self.executor.launch(step)

        return _Launched(step, self._device.submit(launch))

    def _note_lag(self, seconds: float) -> None:
        if seconds > _NOTABLE_LAG_S:
            self.lag_s += seconds

    def _awaits(self, step: Step) -> bool:
        """Whether to finish `step` before planning the next."""
        on_cpu = self.executor.runner.device.torch.type == "cpu"
        is_slow = on_cpu and self._stages == 1 and step.tokens > _MOST_ROWS_IN_A_QUICK_CPU_STEP
        return is_slow or self.speculation.awaits(step)

    def _report(self, outputs: list[Output]) -> None:
        load, unqueued = self.scheduler.load, self._intake.count + len(self._images or ())
        self.load = replace(load, waiting=load.waiting + unqueued) if unqueued else load
        self.resident_adapters = self.scheduler.adapters.resident
        self._send(outputs)

    def _send(self, outputs: list[Output]) -> None:
        for output in outputs if (version := self._intake.weight_version) else ():
            output.weight_versions = (version,)
        if outputs:
            self._deliver(outputs)

    def _deliver(self, outputs: list[Output]) -> None:
        for deliver in self._listeners:
            deliver(outputs)

    def _accept(self, wait: bool) -> None:
        while wait or not self._inbox.empty():
            wait = False
            match self._inbox.get():
                case _Submit(requests):
                    self._send(list(filter(None, map(self.admission.receive, requests))))
                case _Resume(go_on):
                    self._send(list(filter(None, [go_on()])))
                case _Cancel(request_ids):
                    for request_id in request_ids:
                        self.admission.remove(request_id)
                case _Call() as call:
                    self._calls.append(call)
                case None:
                    self._closing = True

    def _resume(self, go_on: Continuation) -> None:
        self._inbox.put(_Resume(go_on))

    def _finish(self, launched: _Launched) -> list[Output]:
        if not wait_for([launched.flight], self._step_timeout_s).done:
            raise TimeoutError(f"a step did not finish in {self._step_timeout_s:g} s")
        flight, outputs = launched.flight.result(), []
        self._note_lag(flight.overhead_s)
        self.scheduler.mask_budget.learn(launched.step, flight.overhead_s)
        self.speculation.learn(launched.step, results := flight.finish())
        for chunk, output in zip(launched.step, results, strict=True):
            if isinstance(output, BeamOutput):
                outputs += self._searches.settle(chunk, output)
            elif self.scheduler.settle(chunk, output) and not output.is_empty:
                outputs.append(output)
        return outputs
