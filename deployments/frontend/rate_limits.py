"""Holds each named key to its requests and tokens a minute, with token buckets."""

import math
import time
from collections import defaultdict

from lockstep.deployments.frontend.keys import Rights
from lockstep.deployments.routing.usage import Usage
from lockstep.engine.errors import OverloadedError


class RateLimitError(OverloadedError):
    """A key is past one of its rates."""

    def __init__(self, message: str, retry_after_s: int) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


class _Bucket:
    """What has been spent and not yet regained. It may hold a minute's worth, and then a debt."""

    def __init__(self) -> None:
        self._spent, self._updated = 0.0, time.monotonic()

    def spend(self, amount: float, per_minute: int) -> None:
        now = time.monotonic()
        regained = (now - self._updated) * per_minute / 60
        self._spent, self._updated = max(0, self._spent - regained) + amount, now

    def wait_s(self, per_minute: int) -> int:
        """Until there is room for one more."""
        self.spend(0, per_minute)
        return math.ceil((self._spent + 1 - per_minute) * 60 / per_minute)


class RateLimits:
    """One gateway's buckets, by key name. They are told of what other gateways spend too.

    A reply is never cut for its tokens: they are spent as they come, and later calls wait.
    """

    def __init__(self) -> None:
        self._buckets: defaultdict[tuple[str, str], _Bucket] = defaultdict(_Bucket)

    def check(self, key: Rights) -> None:
        rates = _rates(key).items()
        waits = ((self._buckets[key.name, unit].wait_s(rate), rate, unit) for unit, rate in rates)
        seconds, rate, unit = max(waits, default=(0, 0, ""))
        if seconds > 0:
            raise RateLimitError(
                f"the key {key.name} is past its rate limit of {rate} {unit} a minute: "
                f"try again in {seconds} s",
                seconds,
            )

    def spend(self, key: Rights, usage: Usage) -> None:
        tokens = usage.prompt_tokens + usage.generation_tokens
        for unit, rate in _rates(key).items():
            amount = tokens if unit == "tokens" else usage.requests
            self._buckets[key.name, unit].spend(amount, rate)


def _rates(key: Rights) -> dict[str, int]:
    rates = {"requests": key.requests_per_minute, "tokens": key.tokens_per_minute}
    return {unit: rate for unit, rate in rates.items() if rate}
