"""Counts what each API key has used of a model, here and in the other gateways."""

from collections.abc import Iterator
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Counter

from lockstep.cluster.rpc.gossip import Report


class Usage(NamedTuple):
    requests: float = 0
    prompt_tokens: float = 0
    generation_tokens: float = 0


_FAMILIES = {f"lockstep:key_{name}": name for name in Usage._fields}


class UsageByKey:
    """One model's counters by `key_name`, which is empty for keys that have none."""

    def __init__(self, registry: CollectorRegistry) -> None:
        def counter(family: str, meaning: str) -> Counter:
            return Counter(family, meaning, ["key_name"], registry=registry)

        self.refusals = counter("lockstep:key_refusals", "Calls of a key answered with 429")
        self._counters = [
            counter(family, f"A key's {name.replace('_', ' ')}")
            for family, name in _FAMILIES.items()
        ]
        self._series: dict[str, list[Counter]] = {}
        self._heard: dict[str, Report] = {}  # by author

    def add(self, key_name: str, usage: Usage) -> None:
        if key_name not in self._series:
            self._series[key_name] = [each.labels(key_name) for each in self._counters]
            self.refusals.labels(key_name)
        for series, amount in zip(self._series[key_name], usage, strict=True):
            if amount:
                series.inc(amount)

    def news(self, reports: dict[str, Report]) -> Iterator[tuple[str, Usage]]:
        """What other gateways' `reports` have gained. An author's first only sets a baseline."""
        earlier, self._heard = self._heard, reports
        for author, report in reports.items():
            if (before := earlier.get(author, report)) is report:
                continue
            for series, total in report.totals.items():
                family, _, labels = series
                if family in _FAMILIES and (gain := total - before.totals.get(series, 0)) > 0:
                    yield dict(labels)["key_name"], Usage(**{_FAMILIES[family]: gain})
