"""Prometheus' view of the cluster, under vLLM's names where it has them."""

import os
import socket
import time
from collections.abc import Iterable, Iterator
from itertools import chain

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from lockstep.cluster.rpc.messages import PREFILL_PREFIX
from lockstep.deployments.frontend.keys import Rights
from lockstep.deployments.routing.router import Router
from lockstep.engine.devices.usage import RESOURCE_METRICS, ResourceUsage, resource_usage
from lockstep.kernels.layout import BLOCK_TOKENS

_RECENT_S = 1800
_COUNTERS_BY_GROUP = {
    "preemptions": ("vllm:num_preemptions", "Requests that gave up their cache"),
    "guessed_tokens": ("vllm:spec_decode_num_draft_tokens", "Draft tokens proposed"),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted"),
    "restored_tokens": ("lockstep:kv_restored_tokens", "Cached tokens brought back from the host"),
    "transferred_tokens": ("lockstep:kv_transferred_tokens", "Tokens got from prefill replicas"),
    "failed_transfers": ("lockstep:kv_transfer_failures", "Prompts not got from one after all"),
}
_SUMMED = (
    *("running", "waiting", "kv_cache_tokens", "kv_cache_tokens_held"),
    *("host_cache_tokens", "host_cache_tokens_held"),
)


def exposition(routers: list[Router], reader: Rights) -> bytes:
    """Only an admin is shown what other keys have used."""
    registry = CollectorRegistry()
    registry.register(_Models(routers, reader))
    return generate_latest(registry)


class _Models(Collector):
    def __init__(self, routers: list[Router], reader: Rights) -> None:
        self._routers, self._reader = routers, reader

    def collect(self) -> Iterable[Metric]:
        """Each metric family once, with the samples of every model."""
        families: dict[str, Metric] = {}
        place = {"node": socket.gethostname(), "pid": str(os.getpid())}
        sources: list[Iterable[Metric]] = [
            _resource_metrics(resource_usage(), engine="gateway", **place)
        ]
        for router in self._routers:
            sources += router.totals(), _load_metrics(router), _rank_metrics(router)
        for family in chain.from_iterable(sources):
            if (first := families.setdefault(family.name, family)) is not family:
                first.samples += family.samples
        own = self._reader.name
        for family in () if self._reader.is_admin else families.values():
            family.samples = [it for it in family.samples if it.labels.get("key_name", own) == own]
        return families.values()


def _resource_metrics(usage: ResourceUsage, **labels: str) -> Iterator[Metric]:
    for name in usage.keys() & RESOURCE_METRICS.keys():  # a group may be of a later build
        kind = "counter" if name.endswith("_total") else "gauge"
        family = Metric(name.removesuffix("_total"), RESOURCE_METRICS[name], kind)
        family.add_sample(name, labels, usage[name])
        yield family


def _rank_metrics(router: Router) -> Iterator[Metric]:
    for link in router.replicas.versions:
        for rank, usage in zip(link.info.ranks, link.usage, strict=False):
            place = {"rank": str(rank.rank), "node": rank.node, "pid": str(rank.pid)}
            yield from _resource_metrics(
                usage, model_name=router.config.name, engine=link.group_id, **place
            )


def _load_metrics(router: Router) -> Iterator[Metric]:
    """The load of a model's groups. Gauges are summed, as if the groups were one engine."""

    def sample(kind: str, name: str, meaning: str, value: float, **labels: str) -> Metric:
        family = Metric(name, meaning, kind)
        suffix = "_total" * (kind == "counter")
        family.add_sample(name + suffix, {"model_name": router.config.name, **labels}, value)
        return family

    loads = {link.group_id: link.status.load for link in router.replicas.versions}
    decoding = [load for group, load in loads.items() if not group.startswith(PREFILL_PREFIX)]
    running, waiting, cache, held, on_host, held_on_host = (
        sum(getattr(load, name) for load in decoding) for name in _SUMMED
    )
    yield sample("gauge", "vllm:num_requests_running", "Requests in a slot", running)
    yield sample("gauge", "vllm:num_requests_waiting", "Requests queued", waiting + router.held)
    for name in ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"):
        yield sample("gauge", name, "Share of the cache in use, from 0 to 1", held / max(1, cache))
    sizes = {"block_size": str(BLOCK_TOKENS), "num_gpu_blocks": str(cache // BLOCK_TOKENS)}
    sizes["kv_cache_size_tokens"] = str(cache)
    yield sample("gauge", "vllm:cache_config_info", "The size of the cache", 1, **sizes)
    yield sample(
        "gauge", "lockstep:replicas_ready", "Groups in routing", len(router.replicas.ready)
    )
    fewest, meaning = router.config.fewest_replicas, "The fewest groups that it should have"
    yield sample("gauge", "lockstep:replicas_wanted", meaning, fewest)
    losses = sum(it.time > time.time() - _RECENT_S for it in router.metrics.losses_everywhere)
    yield sample("gauge", "lockstep:recent_group_losses", "Groups lost in 30 minutes", losses)
    meaning = "Whether it is ready, or only asleep or waking"
    yield sample("gauge", "lockstep:model_healthy", meaning, router.is_healthy)
    name, meaning = "lockstep:host_cache_usage_perc", "Share of the host's cache in use"
    yield sample("gauge", name, meaning, held_on_host / max(1, on_host))
    prefillers, config = router.replicas.prefillers, router.config
    yield sample("gauge", "lockstep:prefill_replicas_ready", "Prefill groups", len(prefillers))
    prompts = sum(link.outstanding for link in prefillers)
    yield sample("gauge", "lockstep:prefill_requests", "Prompts in prefill groups", prompts)
    drafted, accepted = (
        sum(getattr(load, name) for load in decoding)
        for name in ("guessed_tokens", "accepted_tokens")
    )
    name, meaning = "vllm:spec_decode_draft_acceptance_rate", "Share of draft tokens accepted"
    yield sample("gauge", name, meaning, accepted / max(1, drafted))
    layout = {name: str(value) for name, value in config.layout.items()}
    yield sample("gauge", "lockstep:parallel_config_info", "How a copy is divided", 1, **layout)
    for group, load in loads.items():
        for field, (name, meaning) in _COUNTERS_BY_GROUP.items():
            yield sample("counter", name, meaning, getattr(load, field), engine=group)
    for link in router.replicas.versions:
        name, meaning = "lockstep:step_lag_seconds", "Time by which steps were held up"
        yield sample("counter", name, meaning, link.status.step_lag_s, engine=link.group_id)
