"""Times one request, from the gateway's side."""

import time

from lockstep.deployments.routing.metrics import Tally
from lockstep.engine.request import Output


class Stopwatch:
    def __init__(self, tally: Tally, prompt_tokens: int) -> None:
        self._tally = tally
        self._prompt_tokens = prompt_tokens
        self._began = self._first = self._latest = time.monotonic()
        self._tokens = 0

    def note(self, output: Output) -> None:
        tally, now, later_tokens = self._tally, time.monotonic(), len(output.tokens)
        if not output.tokens:
            return
        if self._tokens == 0:
            self._first, self._latest, later_tokens = now, now, later_tokens - 1
            tally.first_token_s.observe(now - self._began)
            tally.queue_s.observe(output.queued_s)
            tally.prefill_s.observe(max(0, now - self._began - output.queued_s))
            tally.prompt_tokens.inc(self._prompt_tokens)
            tally.cache_queries.inc(self._prompt_tokens)
            tally.cache_hits.inc(output.cached_tokens)
        for _ in range(later_tokens):  # they travel together, and share the wait
            tally.between_tokens_s.observe((now - self._latest) / later_tokens)
        tally.generated_tokens.inc(len(output.tokens))
        self._tokens += len(output.tokens)
        self._latest = now

    def stop(self, reason: str) -> None:
        tally = self._tally
        tally.successes.labels(finished_reason=reason).inc()
        tally.whole_s.observe(self._latest - self._began)
        tally.decode_s.observe(self._latest - self._first)
        tally.prompt_length.observe(self._prompt_tokens)
        tally.reply_length.observe(self._tokens)
