"""What a token costs the gateways as a simulated cluster grows. It takes a model's folder.

The gateways, links, leaders and schedulers are Lockstep's own. The model and the network are not.
"""

import asyncio
import gc
import sys
import time
from unittest import mock

from lockstep.deployments.routing import router
from support.loops import until
from support.simulation.calls import Call
from support.simulation.clusters import Cluster, simulate
from support.simulation.engines import WORDS

GATEWAYS = 4


def run(folder, replicas, streams, tokens):
    """The calls, the groups that ran them, and the gateways' processor time while they ran."""

    async def scenario(clock):
        cluster = Cluster(clock, folder, blocks=1024, replicas=replicas, max_num_seqs=64)
        for _ in range(replicas):
            cluster.add_group()
        with mock.patch.object(router, "_GOSSIP_S", 0.5):
            gateways = [await cluster.add_gateway() for _ in range(GATEWAYS)]
            await until(lambda: all(len(it.router.replicas.ready) == replicas for it in gateways))
            spent = []
            for gateway in gateways:
                _time(gateway.process, spent)
            calls = [
                Call.of(
                    f"call-{n}", clock.rng.choices(WORDS, k=20), max_tokens=tokens, ignore_eos=True
                )
                for n in range(streams)
            ]
            for number, call in enumerate(calls):
                call.start(gateways[number % GATEWAYS])
            while not all(call.task.done() for call in calls):
                await asyncio.sleep(0.05)
        return calls, cluster.groups, sum(spent)

    return simulate(scenario)


def _time(process, spent):
    def timed(run=process.run_until_idle):
        began = time.process_time()
        run()
        spent.append(time.process_time() - began)

    process.run_until_idle = timed


if __name__ == "__main__":
    gc.disable()  # one heap holds what would be hundreds of processes' here
    for replicas, streams in (4, 156), (32, 1250), (256, 10_000):
        calls, _, seconds = run(sys.argv[1], replicas, streams, tokens := 64)
        assert all(len(call.replies[0][1]) == tokens for call in calls)
        assert max(it.arrivals[0] for it in calls) < min(it.arrivals[-1] for it in calls)
        cost_us = 1e6 * seconds / streams / tokens
        print(f"{replicas} replicas, {streams} streams: {cost_us:.1f} microseconds a token")
