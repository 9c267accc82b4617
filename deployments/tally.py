"""One model's counters and histograms, summed over all gateways.

Each gateway counts its own calls and passes its totals to the others through the groups' leaders.
So any gateway can be scraped, and no total falls when a group or a gateway dies.
"""

import secrets
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric

from lockstep.cluster.link import GroupLink
from lockstep.cluster.messages import Notice
from lockstep.engine.request import FinishReason

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(6) for step in (1, 2, 5)]
_RECENT_LOSSES = 20

# By family, sample name and labels.
Totals = dict[tuple[str, str, tuple[tuple[str, str], ...]], float]


class Loss(NamedTuple):
    time: float  # Unix
    group: str
    requests: int


class Report(NamedTuple):
    totals: Totals
    losses: tuple[Loss, ...]


class Tally:
    def __init__(self, model: str) -> None:
        self._model = model
        self._registry = CollectorRegistry()
        self._author = secrets.token_hex(8)
        self._notices = {self._author: Notice(0, Report({}, ()))}
        self.losses: deque[Loss] = deque(maxlen=_RECENT_LOSSES)  # of groups that had requests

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
        # Prometheus cannot see a rise from nothing, only from zero.
        for reason in get_args(FinishReason):
            self.successes.labels(reason)
        for reason in ("overloaded", "deadline", "fatal"):
            self.refusals.labels(reason)

    @property
    def failovers_everywhere(self) -> int:
        return int(self._everyones()["lockstep:failovers", "lockstep:failovers_total", ()])

    @property
    def losses_everywhere(self) -> list[Loss]:
        """One for each group, however many gateways had requests in it."""
        by_group: dict[str, Loss] = {}
        for loss in sorted(loss for report in self._reports() for loss in report.losses):
            first = by_group.get(loss.group, loss._replace(requests=0))
            by_group[loss.group] = first._replace(requests=first.requests + loss.requests)
        return list(by_group.values())[-_RECENT_LOSSES:]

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
        if (report := self._own()) != published:
            self._notices[self._author] = notice = Notice(serial + 1, report)
            for link in links:
                link.post({self._author: notice})

    def _own(self) -> Report:
        totals = {
            (family.name, sample.name, tuple(sample.labels.items())): sample.value
            for family in self._registry.collect()
            for sample in family.samples
            if not sample.name.endswith("_created")
        }
        return Report(totals, tuple(self.losses))

    def _reports(self) -> list[Report]:
        others = (each.content for author, each in self._notices.items() if author != self._author)
        return [self._own(), *others]

    def _everyones(self) -> Totals:
        totals: Totals = defaultdict(float)
        for report in self._reports():
            for key, value in report.totals.items():
                totals[key] += value
        return totals

    def _counter(self, name: str, meaning: str, *labels: str) -> Counter:
        return Counter(name, meaning, labels, registry=self._registry)

    def _seconds(self, name: str, meaning: str) -> Histogram:
        return Histogram(f"{name}_seconds", meaning, buckets=_SECONDS, registry=self._registry)

    def _tokens(self, name: str, meaning: str) -> Histogram:
        return Histogram(name, meaning, buckets=_TOKENS, registry=self._registry)
