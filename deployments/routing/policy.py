"""Which group gets a request, and which computes its prompt."""

import random
import time
from array import array
from bisect import bisect_left
from itertools import chain

from lockstep.cluster.rpc.link import GroupLink
from lockstep.deployments.config import ModelConfig
from lockstep.engine.kv_cache.block_pool import PrefixDigests
from lockstep.engine.request import RemotePrefill, Request
from lockstep.kernels.layout import BLOCK_TOKENS

# A cached prefix is worth being this much busier than the least busy group, but no more.
_SLACK_REQUESTS = 4
_SLACK_SHARE = 0.5
_SHORTLISTED = 8  # of each kind


def shortlist(links: list[GroupLink], request: Request) -> list[GroupLink]:
    """Of many groups: a few at random, and a few of those with most of the prompt, or its adapter.

    To weigh every one would cost a short reply more than all its tokens do.
    """
    if len(links) <= 4 * _SHORTLISTED:
        return links
    digests = PrefixDigests(request.prefix_salt, array("i", request.prompt), request.images)
    holders, low, high = links, 0, len(request.prompt) // BLOCK_TOKENS
    while low < high:
        digest = digests.of(middle := (low + high) // 2)
        deeper = [link for link in holders if digest in link.cached]
        holders, low, high = (deeper, middle + 1, high) if deeper else (holders, low, middle)
    adapter = request.adapter
    adapted = [it for it in links if adapter in it.status.resident_adapters] if adapter else []
    kinds = (random.sample(it, min(len(it), _SHORTLISTED)) for it in (links, holders, adapted))
    return list(dict.fromkeys(chain(*kinds)))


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


def choose_prefiller(
    prefillers: list[GroupLink], decoder: GroupLink, request: Request, config: ModelConfig
) -> RemotePrefill | None:
    """One that would give the `decoder`'s bits. That asks it only if its cache lacks much."""
    alike = [
        link
        for link in prefillers
        if link.info.fingerprint == decoder.info.fingerprint and not link.is_stalled
        if link.serving.weight_version == decoder.serving.weight_version
    ]
    if not alike:
        return None
    link = choose(alike, request, config.routing)
    link.last_used = time.monotonic()
    assert link.info.prefill_endpoint
    return RemotePrefill(*link.info.prefill_endpoint, config.prefill_threshold)


def is_overloaded(link: GroupLink, least_busy: GroupLink) -> bool:
    fewest = least_busy.outstanding
    if link.is_full and not least_busy.is_full:
        return True
    return link.outstanding > fewest + max(_SLACK_REQUESTS, _SLACK_SHARE * fewest)
