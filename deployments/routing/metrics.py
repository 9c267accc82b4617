"""One model's counters and histograms, summed over all gateways.

Each gateway counts its own calls and passes its totals to the others through the groups' leaders.
So any gateway can be scraped, and no total falls when a group or a gateway dies.
"""

import secrets
import time
from collections import deque
from collections.abc import Iterator
from heapq import nsmallest
from operator import attrgetter
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

from lockstep.cluster.rpc.gossip import (
    FOLDED,
    RECENT_LOSSES,
    RETENTION_S,
    Gossip,
    Loss,
    Report,
    Totals,
    combined,
)
from lockstep.cluster.rpc.link import GroupLink
from lockstep.deployments.routing.usage import Usage, UsageByKey
from lockstep.engine.request import FinishReason, Output

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_RENEWAL_S = RETENTION_S / 20
_RELAYS = 3  # the leaders that pass reports on. Through all, each would arrive once for each group


class ModelMetrics:
    """This gateway's metrics for one model, and the reports that it has heard from the others."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = CollectorRegistry()
        self.gossip = Gossip()
        self.has_heard = False  # from a leader, whose first message has all that it knows
        self._author = secrets.token_hex(8)
        self._relays: set[GroupLink] = set()
        self._published: Report | None = None
        self._published_before: Totals = {}  # under earlier names
        self._losses: deque[Loss] = deque(maxlen=RECENT_LOSSES)

        self.usage = UsageByKey(self._registry)
        count, seconds, tokens = self._counter, self._seconds, self._tokens
        self.prompt_tokens = count("vllm:prompt_tokens", "Prompt tokens read")
        self.generated_tokens = count("vllm:generation_tokens", "Tokens generated")
        self.cache_queries = count("vllm:prefix_cache_queries", "Prompt tokens looked up")
        self.cache_hits = count("vllm:prefix_cache_hits", "Prompt tokens found in the cache")
        self.successes = count("vllm:request_success", "Requests finished", "finished_reason")
        self.failovers = count("lockstep:failovers", "Requests resumed after losing their group")
        self.migrations = count("lockstep:migrations", "Requests moved from a draining group")
        self.refusals = count("lockstep:requests_refused", "Requests given up on", "reason")
        self.client_errors = count("lockstep:client_errors", "Calls answered with a 4xx", "status")
        self.loop_lag_s = seconds("lockstep:event_loop_lag", "Delays of a gateway's event loop")
        self.first_token_s = seconds("vllm:time_to_first_token", "Time to the first token")
        self.between_tokens_s = seconds("vllm:inter_token_latency", "Time for each later token")
        self.end_to_end_s = seconds("vllm:e2e_request_latency", "Time to the last token")
        self.queue_s = seconds("vllm:request_queue_time", "Time spent waiting for a slot")
        self.prefill_s = seconds("vllm:request_prefill_time", "Time from a slot to the first token")
        self.decode_s = seconds("vllm:request_decode_time", "Time from first token to last")
        self.prompt_length = tokens("vllm:request_prompt_tokens", "Tokens in a prompt")
        self.reply_length = tokens("vllm:request_generation_tokens", "Tokens in a reply")
        # Prometheus cannot see a rise from nothing, only from zero.
        for reason in get_args(FinishReason):
            self.successes.labels(reason)
        for reason in ("overloaded", "deadline", "unavailable", "fatal"):
            self.refusals.labels(reason)
        for status in (400, 401, 403, 404, 405, 413, 415, 429):
            self.client_errors.labels(status)

    @property
    def failovers_everywhere(self) -> int:
        return int(
            self._over_all_gateways().totals["lockstep:failovers", "lockstep:failovers_total", ()]
        )

    @property
    def losses_everywhere(self) -> list[Loss]:
        return self._over_all_gateways().losses

    def families(self) -> Iterator[Metric]:
        totals = self._over_all_gateways().totals
        for own in self._registry.collect():
            family = Metric(own.name, own.documentation, own.type)
            for (family_name, name, labels), value in totals.items():
                if family_name == own.name:
                    family.add_sample(name, {"model_name": self._model, **dict(labels)}, value)
            yield family

    def usage_elsewhere(self) -> Iterator[tuple[str, Usage]]:
        """What each key has used through other gateways since this was last asked."""
        reports = self.gossip.reports.items()
        return self.usage.news({by: it for by, it in reports if by not in (self._author, FOLDED)})

    def hear(self, reports: dict[str, Report]) -> None:
        self.has_heard = True
        self.gossip.merge(reports)

    def record_loss(self, group_id: str, requests: int) -> None:
        self._losses.append(Loss(time.time(), group_id, requests))

    def publish(self, links: list[GroupLink]) -> None:
        """Send this gateway's report through the leaders, if it has changed or is getting old."""
        now, last = time.time(), self._published
        if last and now - last.time > RETENTION_S / 2:  # others may be about to fold that report
            self._published_before = combined([Report(0, self._published_before, []), last]).totals
            self._losses = deque((it for it in self._losses if it.time > last.time), RECENT_LOSSES)
            self._author, self._published, last = secrets.token_hex(8), None, None
        if not links:
            return
        news, report = self.gossip.fold(now), self._own()
        if not last or report[1:] != last[1:] or now - last.time > _RENEWAL_S:
            # Later than the last, even if the clock has been set back.
            self._published = report._replace(time=max(now, last.time + 1e-3) if last else now)
            news |= self.gossip.merge({self._author: self._published})
        relays = set(nsmallest(_RELAYS, links, key=attrgetter("group_id")))
        for link in relays:
            if reports := news if link in self._relays else self.gossip.reports:
                link.send_reports(reports)
        self._relays = relays

    def _own(self) -> Report:
        totals = {
            (family.name, sample.name, tuple(sample.labels.items())): sample.value
            for family in self._registry.collect()
            for sample in family.samples
            if not sample.name.endswith("_created")
        }
        for key, value in self._published_before.items():
            totals[key] -= value
        return Report(0, totals, list(self._losses))

    def _over_all_gateways(self) -> Report:
        others = (each for author, each in self.gossip.reports.items() if author != self._author)
        return combined([self._own(), *others])

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, registry=self._registry)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry)

    def _tokens(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, buckets=_TOKENS, registry=self._registry)


class RequestTimer:
    """Times one request, from the gateway's side."""

    def __init__(self, metrics: ModelMetrics, prompt_tokens: int) -> None:
        self._metrics = metrics
        self._prompt_tokens = prompt_tokens
        self._began = self._first = self._latest = time.monotonic()
        self._tokens = 0

    def record(self, output: Output) -> None:
        metrics, now, later_tokens = self._metrics, time.monotonic(), len(output.tokens)
        if not (output.tokens or output.vector):
            return
        if self._tokens == 0:
            self._first, self._latest, later_tokens = now, now, later_tokens - 1
            metrics.first_token_s.observe(now - self._began)
            metrics.queue_s.observe(output.queued_s)
            metrics.prefill_s.observe(max(0, now - self._began - output.queued_s))
            metrics.prompt_tokens.inc(self._prompt_tokens)
            metrics.cache_queries.inc(self._prompt_tokens)
            metrics.cache_hits.inc(output.cached_tokens)
        for _ in range(later_tokens):  # they travel together, and share the wait
            metrics.between_tokens_s.observe((now - self._latest) / later_tokens)
        metrics.generated_tokens.inc(len(output.tokens))
        self._tokens += len(output.tokens)
        self._latest = now

    def stop(self, reason: str) -> None:
        metrics = self._metrics
        metrics.successes.labels(finished_reason=reason).inc()
        metrics.end_to_end_s.observe(self._latest - self._began)
        metrics.decode_s.observe(self._latest - self._first)
        metrics.prompt_length.observe(self._prompt_tokens)
        metrics.reply_length.observe(self._tokens)
