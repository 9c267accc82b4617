"""Times exact tensor parallelism's four gathers a layer against an exact design with two.

The other design cuts the inputs of the attention's and the MLP's last matrices into a fixed number
of leaves. Each rank adds up its leaves' float32 sums in a fixed tree, and one gather of those lets
every rank finish the tree. Both run here on two ranks, with only those matrices and collectives.
"""

import multiprocessing
import time
from statistics import median

import torch

from lockstep.engine.config import EngineConfig
from lockstep.engine.distributed.channel import Rendezvous, join
from lockstep.engine.distributed.formation import form_group
from lockstep.engine.distributed.group import Sharded
from lockstep.engine.distributed.shard import Shard
from lockstep.engine.distributed.world import leave_world
from lockstep.kernels.cpu.kernels import CpuKernels

SHAPES = {"135M": (576, 1536), "8B": (4096, 14336)}  # the stream's width, and the MLP's
LEAVES = 8


def received_bytes(hidden, expanded, ranks, activation_bytes):
    """By a rank, for one token in one layer: with four gathers, and with two."""
    four = (3 * hidden + expanded) * activation_bytes * (ranks - 1) // ranks
    return four, 2 * hidden * 4 * (ranks - 1)


def weights(kernels, outputs, inputs):
    return kernels.compact(kernels.pack([(torch.randn(outputs, inputs) / 100).bfloat16()]))


def with_gathers(kernels, group, shard, rows, hidden, inputs):
    x = Sharded(torch.zeros(rows, inputs), shard.columns(inputs))
    stream = Sharded(torch.zeros(rows, hidden), shard.columns(hidden))
    matrix = weights(kernels, stream.split.width, inputs)

    def run():
        group.all_gather(x)
        kernels.add_linear(x.whole, matrix, stream.mine)
        group.all_gather(stream)

    return run


def with_tree(kernels, group, shard, rows, hidden, inputs):
    x, spare = torch.zeros(rows, inputs // LEAVES), torch.zeros(rows, hidden)
    sums = Sharded(torch.zeros(rows, 2 * hidden), shard.columns(2 * hidden))
    leaves = [weights(kernels, hidden, inputs // LEAVES) for _ in range(LEAVES // 2)]

    def run():
        for out, (left, right) in (sums.mine, leaves[:2]), (spare, leaves[2:]):
            kernels.linear(x, left, out)
            kernels.add_linear(x, right, out)
        kernels.norm(spare, None, sums.mine, addend=sums.mine)
        group.all_gather(sums)
        first, second = sums.whole.chunk(2, dim=1)
        kernels.norm(first, None, second, addend=second)

    return run


def layer_time_s(design, kernels, group, shard, rows, hidden, expanded):
    halves = [design(kernels, group, shard, rows, hidden, it) for it in (hidden, expanded)]

    def layer():
        for half in halves:
            half()

    run, times = kernels.capture(layer) if group.can_be_captured_by(kernels) else layer, []
    for _ in range(200 if rows * hidden < 10_000 else 9):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return median(times)


def rank(channel):
    kernels, shard = CpuKernels(1), Shard(channel.rank, 2)
    torch.set_num_threads(1)
    for has_shared_memory in True, False:
        config = EngineConfig(model="any", device="cpu", shared_memory=has_shared_memory)
        group, _ = form_group(config, channel, shard, kernels)
        for name, rows in ((name, rows) for name in SHAPES for rows in (1, 16, 128)):
            four, two = (
                layer_time_s(design, kernels, group, shard, rows, *SHAPES[name])
                for design in (with_gathers, with_tree)
            )
            if channel.rank == 0:
                print(group.description, name, f"{rows} rows, ms: {1e3 * four:.3f} {1e3 * two:.3f}")
        leave_world()


def follow(endpoint):
    rank(join(endpoint, 1, 2))


if __name__ == "__main__":
    print("Each pair is with four gathers, and with two.")
    for ranks in 2, 4, 8:
        print(f"8B on {ranks} GPUs, bytes:", *received_bytes(*SHAPES["8B"], ranks, 2))
    rendezvous = Rendezvous("127.0.0.1")
    multiprocessing.get_context("spawn").Process(target=follow, args=[rendezvous.endpoint]).start()
    rank(rendezvous.await_followers(2))
