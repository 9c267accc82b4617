"""Long work for one call, done so that the event loop goes on serving the others.

Either way the work must come in small steps: one long call into C holds the GIL, on any thread.
"""

import asyncio
import gc
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterable
from typing import TypeVar

_SLICE_S = 0.001  # a token needs several turns of the loop, and may wait this long for each

Item = TypeVar("Item")


def tune_interpreter() -> None:
    """Shorten the pauses that the collector and other threads cause. Call it after the imports."""
    gc.freeze()  # a full collection over Ray's and transformers' modules takes over 100 ms
    sys.setswitchinterval(_SLICE_S)


async def paced(items: Iterable[Item]) -> AsyncIterator[Item]:
    """Iterate, giving the loop a turn whenever making and using the items has taken a while."""
    last_turn = time.perf_counter()
    for item in items:
        if time.perf_counter() - last_turn > _SLICE_S:
            await asyncio.sleep(0)
            last_turn = time.perf_counter()
        yield item


async def offload(work: Callable[[], Item], is_long: bool) -> Item:
    """Run long work on a thread. Short work is done sooner than it could be handed over."""
    return await asyncio.to_thread(work) if is_long else work()
