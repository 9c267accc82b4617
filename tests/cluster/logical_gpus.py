"""Places replica groups on a real Ray of two nodes that claim four GPUs each. Prints JSON.

A script, because Ray must be imported after its private settings are in place.
"""

import json
import os
import sys

from lockstep.cluster.launch.local import private_environment


def place(ray, size):
    from lockstep.cluster.replica.gpus import pool_gpus
    from lockstep.cluster.replica.group import place_ranks
    from lockstep.cluster.replica.needs import Groups
    from lockstep.cluster.replica.placement import group_bundles, group_strategy
    from lockstep.engine.config import EngineConfig
    from lockstep.engine.distributed.channel import join

    def meet_and_pool(actor, rank, endpoint):
        granted = os.environ["CUDA_VISIBLE_DEVICES"]
        channel = join(endpoint, rank, size) if rank else actor._rendezvous.await_followers(size)
        index = pool_gpus(channel)
        return {
            "node": ray.get_runtime_context().get_node_id(),
            "granted": granted,
            "visible": os.environ["CUDA_VISIBLE_DEVICES"],
            "index": index,
            "has_torch": "torch" in sys.modules,
        }

    config = EngineConfig(model="any", device="cuda", tensor_parallel_size=size)
    groups = Groups(config, 1, 1, "auto")
    group = ray.util.placement_group(group_bundles(groups), group_strategy(groups))
    actors = place_ranks(group.id.hex(), group, size)
    endpoint = ray.get(actors[0].listen.remote())
    calls = [
        actor.__ray_call__.remote(meet_and_pool, n, endpoint) for n, actor in enumerate(actors)
    ]
    return group, actors, ray.get(calls, timeout=200)


if __name__ == "__main__":
    with private_environment():
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(
                    num_cpus=1, num_gpus=4, object_store_memory=2**27, include_dashboard=False
                )
            ray.init(cluster.address)
            wide = place(ray, 6)
            ray.util.remove_placement_group(wide[0])
            narrow = [place(ray, 3) for _ in range(2)]
            print(json.dumps([ranks for _, _, ranks in (wide, *narrow)]))
        finally:
            ray.shutdown()
            cluster.shutdown()
