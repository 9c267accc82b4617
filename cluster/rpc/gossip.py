"""The metrics that gateways pass to each other, by way of the leaders.

Each author's latest report is kept. Those that have not been renewed for `RETENTION_S` are folded
into one, so the number of reports follows the gateways that run, not all that ever ran. An author
that has been out of touch for half that time takes a new name, so nothing is counted twice.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

RETENTION_S = 1200.0  # clocks must agree to well within half of this
RECENT_LOSSES = 20

FOLDED = ""  # the author of the sum of all reports up to its time

Totals = dict[tuple[str, str, tuple[tuple[str, str], ...]], float]
"""By family, sample name and labels."""


class Loss(NamedTuple):
    """A group that was lost, and the requests that it held."""

    time: float  # Unix
    group: str
    requests: int


class Report(NamedTuple):
    """One gateway's totals, and the groups that it has lost."""

    time: float  # Unix. Of two by one author, the later holds
    totals: Totals
    losses: list[Loss]


class Gossip:
    """The latest report of each author. Any order of merging gives the same result."""

    def __init__(self) -> None:
        self.reports: dict[str, Report] = {}

    def merge(self, reports: dict[str, Report]) -> dict[str, Report]:
        """Take in `reports`, and return those that were news."""
        news = {author: each for author, each in reports.items() if self._is_news(author, each)}
        self.reports |= news
        if folded := news.get(FOLDED):
            later = {author: it for author, it in self.reports.items() if it.time > folded.time}
            self.reports = {FOLDED: folded} | later
        return news

    def fold(self, now: float) -> dict[str, Report]:
        """Sum the reports that have expired, and return what others need to be told."""
        expired = {author: it for author, it in self.reports.items() if it.time < now - RETENTION_S}
        if not expired.keys() - {FOLDED}:
            return {}
        return self.merge({FOLDED: combined(expired.values())})

    def _is_news(self, author: str, report: Report) -> bool:
        known = filter(None, map(self.reports.get, (author, FOLDED)))
        return all(each.time < report.time for each in known)


def combined(reports: Iterable[Report]) -> Report:
    """The sum of `reports`, with one loss for each group however many gateways had work in it."""
    time, losses = 0.0, []
    totals: Totals = defaultdict(float)
    for report in reports:
        time = max(time, report.time)
        losses += report.losses
        for key, value in report.totals.items():
            totals[key] += value
    by_group: dict[str, Loss] = {}
    for loss in sorted(losses):
        first = by_group.get(loss.group, loss._replace(requests=0))
        by_group[loss.group] = first._replace(requests=first.requests + loss.requests)
    return Report(time, dict(totals), list(by_group.values())[-RECENT_LOSSES:])
