"""Which group gets a request."""

import random
from array import array
from bisect import bisect_left

from lockstep.cluster.rpc.link import GroupLink
from lockstep.engine.kv_cache.block_pool import PrefixDigests
from lockstep.engine.request import Request
from lockstep.kernels.layout import BLOCK_TOKENS

# A cached prefix is worth being this much busier than the least busy group, but no more.
_SLACK_REQUESTS = 4
_SLACK_SHARE = 0.5


def choose(links: list[GroupLink], request: Request, routing: str) -> GroupLink:
    """By default, of the groups that are not overloaded, the one with most of the prompt cached.

    Of those, it prefers one that has the request's adapter in a slot.
    """
    if len(links) == 1 or routing == "random":
        return random.choice(links)
    links = sorted(links, key=lambda link: (link.outstanding, link.last_used))
    if routing == "least-busy":
        return links[0]
    digests = PrefixDigests(request.prefix_salt, array("i", request.prompt), request.images)
    blocks = range(len(request.prompt) // BLOCK_TOKENS)

    def cached_blocks(link: GroupLink) -> int:
        """Found by bisection: later blocks are evicted first, so a leading run remains."""
        return bisect_left(blocks, True, key=lambda block: digests.of(block) not in link.cached)

    return max(
        (link for link in links if not is_overloaded(link, links[0])),
        key=lambda link: (cached_blocks(link), request.adapter in link.status.resident_adapters),
    )


def is_overloaded(link: GroupLink, least_busy: GroupLink) -> bool:
    fewest = least_busy.outstanding
    if link.is_full and not least_busy.is_full:
        return True
    return link.outstanding > fewest + max(_SLACK_REQUESTS, _SLACK_SHARE * fewest)
