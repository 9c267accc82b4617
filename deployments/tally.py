"""One model's counters and histograms, summed over all gateways.

Each gateway counts its own calls and passes its totals to the others through the groups' leaders.
So any gateway can be scraped, and no total falls when a group or a gateway dies.
"""

import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

from lockstep.cluster.link import GroupLink
from lockstep.cluster.mailbox import Notice
from lockstep.engine.request import Output

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]

# By family, sample name and labels.
Totals = dict[tuple[str, str, tuple[tuple[str, str], ...]], float]


class Tally:
    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = CollectorRegistry()
        self._author = secrets.token_hex(8)
        self._notices = {self._author: Notice(0, {})}

        count, seconds, tokens = self._counter, self._seconds, self._tokens
        self.prompt_tokens = count("vllm:prompt_tokens", "Prompt tokens read")
        self.generated_tokens = count("vllm:generation_tokens", "Tokens generated")
        self.cache_queries = count("vllm:prefix_cache_queries", "Prompt tokens looked up")
        self.cache_hits = count("vllm:prefix_cache_hits", "Prompt tokens found in the cache")
        self.successes = count("vllm:request_success", "Requests finished", "finished_reason")
        self.failovers = count("lockstep:failovers", "Requests resumed after losing their group")
        self.refusals = count("lockstep:requests_refused", "Requests given up on", "reason")
        self.first_token_s = seconds("vllm:time_to_first_token", "Time to the first token")
        self.between_tokens_s = seconds("vllm:inter_token_latency", "Time for each later token")
        self.whole_s = seconds("vllm:e2e_request_latency", "Time to the last token")
        self.queue_s = seconds("vllm:request_queue_time", "Time spent waiting for a seat")
        self.prefill_s = seconds("vllm:request_prefill_time", "Time from a seat to the first token")
        self.decode_s = seconds("vllm:request_decode_time", "Time from first token to last")
        self.prompt_length = tokens("vllm:request_prompt_tokens", "Tokens in a prompt")
        self.reply_length = tokens("vllm:request_generation_tokens", "Tokens in a reply")

    @property
    def failovers_everywhere(self) -> int:
        return int(self._everyones()["lockstep:failovers", "lockstep:failovers_total", ()])

    def families(self) -> Iterator[Metric]:
        totals = self._everyones()
        for own in self._registry.collect():
            family = Metric(own.name, own.documentation, own.type)
            for (family_name, name, labels), value in totals.items():
                if family_name == own.name:
                    family.add_sample(name, {"model_name": self._model, **dict(labels)}, value)
            yield family

    def read(self, notices: dict[str, Notice]) -> None:
        for author, notice in notices.items():
            if author not in self._notices or self._notices[author].serial < notice.serial:
                self._notices[author] = notice

    def brief(self, newcomer: GroupLink) -> None:
        newcomer.post(self._notices)

    def publish(self, links: Iterable[GroupLink]) -> None:
        serial, published = self._notices[self._author]
        if (totals := self._own()) != published:
            self._notices[self._author] = notice = Notice(serial + 1, totals)
            for link in links:
                link.post({self._author: notice})

    def _own(self) -> Totals:
        return {
            (family.name, sample.name, tuple(sample.labels.items())): sample.value
            for family in self._registry.collect()
            for sample in family.samples
            if not sample.name.endswith("_created")
        }

    def _everyones(self) -> Totals:
        totals = defaultdict(float, self._own())
        for author, notice in self._notices.items():
            for key, value in notice.content.items() if author != self._author else ():
                totals[key] += value
        return totals

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, registry=self._registry)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry)

    def _tokens(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, buckets=_TOKENS, registry=self._registry)


class Stopwatch:
    """Times one request, from the gateway's side."""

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
            self._first, self._latest, later_tokens = now, now, 0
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
