"""Prometheus' view of the cluster, under vLLM's names where it has them."""

from collections.abc import Iterable, Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest
from prometheus_client.registry import Collector

from lockstep.deployments.frontend.keys import Rights
from lockstep.deployments.routing.router import Router
from lockstep.kernels.layout import BLOCK_TOKENS

_COUNTERS_BY_GROUP = {
    "preemptions": ("vllm:num_preemptions", "Requests that gave up their cache"),
    "guessed_tokens": ("vllm:spec_decode_num_draft_tokens", "Draft tokens proposed"),
    "accepted_tokens": ("vllm:spec_decode_num_accepted_tokens", "Draft tokens accepted"),
}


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
        for router in self._routers:
            for family in (*router.metrics.families(), *_load_metrics(router)):
                if (first := families.setdefault(family.name, family)) is not family:
                    first.samples += family.samples
        own = self._reader.name
        for family in () if self._reader.is_admin else families.values():
            family.samples = [it for it in family.samples if it.labels.get("key_name", own) == own]
        return families.values()


def _load_metrics(router: Router) -> Iterator[Metric]:
    """The load of a model's groups. Gauges are summed, as if the groups were one engine."""

    def sample(kind: str, name: str, meaning: str, value: float, **labels: str) -> Metric:
        family = Metric(name, meaning, kind)
        suffix = "_total" * (kind == "counter")
        family.add_sample(name + suffix, {"model_name": router.config.name, **labels}, value)
        return family

    loads = {link.group_id: link.status.load for link in router.replicas.versions}
    running, waiting, cache, held = (
        sum(getattr(load, name) for load in loads.values())
        for name in ("running", "waiting", "kv_cache_tokens", "kv_cache_tokens_held")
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
    for group, load in loads.items():
        for field, (name, meaning) in _COUNTERS_BY_GROUP.items():
            yield sample("counter", name, meaning, getattr(load, field), engine=group)
    for link in router.replicas.versions:
        name, meaning = "lockstep:step_lag_seconds", "Time by which steps were held up"
        yield sample("counter", name, meaning, link.status.step_lag_s, engine=link.group_id)
