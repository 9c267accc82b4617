"""How many groups a model needs. Serve's autoscaler adds the delays and the bounds."""

import math
from typing import Any

from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from lockstep.deployments.config import ModelConfig
from lockstep.engine.scheduling.scheduler import Load

DEMAND = "demand"

_TARGET_CACHE_USAGE = 0.8
_LOOK_BACK_S = 5.0


def demand(load: Load, config: ModelConfig) -> float:
    """The groups that this one's work would keep comfortably busy."""
    requests = load.running + load.waiting
    by_queue = requests / (config.target_requests or config.max_num_seqs)
    # Those that wait are taken to need as much cache as those that run.
    by_cache = load.kv_cache_usage / _TARGET_CACHE_USAGE * requests / max(1, load.running)
    return min(max(by_queue, by_cache), requests)  # a second group cannot help one long request


def follow_demand(context: AutoscalingContext) -> tuple[int, dict[str, Any]]:
    """The autoscaling policy: as many groups as the running ones' demands add up to."""
    demands = (context.aggregated_metrics or {}).get(DEMAND, {})
    if len(demands) < max(1, context.current_num_replicas):  # some have yet to report
        return max(context.target_num_replicas, math.ceil(sum(demands.values()))), {}
    return math.ceil(sum(demands.values())), {}


def autoscaling_config(config: ModelConfig) -> AutoscalingConfig:
    return AutoscalingConfig(
        min_replicas=config.fewest_replicas,
        initial_replicas=None if config.fewest_replicas else 1,  # a model that cannot load says so
        max_replicas=config.most_replicas,
        upscale_delay_s=config.scale_up_delay,
        downscale_delay_s=config.scale_down_delay,
        metrics_interval_s=1,
        look_back_period_s=_LOOK_BACK_S,
        policy=AutoscalingPolicy(policy_function=follow_demand),
    )
