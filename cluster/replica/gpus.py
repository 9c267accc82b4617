"""Lets the ranks of a group see each other's GPUs.

Ray shows each actor only its own GPU. NCCL can then fail to map a peer's memory, and fall back to
copies through the host. So, before CUDA starts, the ranks on a node pool their GPUs and all list
them alike.
"""

import os

import ray

from lockstep.engine.distributed.channel import Channel


def pool_gpus(channel: Channel) -> int:
    """Return the index, in the pooled list, of the GPU that this rank is to use."""
    node = ray.get_runtime_context().get_node_id()
    holdings = channel.all_gather_object((node, [str(gpu) for gpu in ray.get_gpu_ids()]))
    neighbours = [rank for rank, (other, _) in enumerate(holdings) if other == node]
    pooled = [gpu for rank in neighbours for gpu in holdings[rank][1]]
    if pooled:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(
            sorted(pooled, key=lambda gpu: (len(gpu), gpu))
        )
    return neighbours.index(channel.rank)
