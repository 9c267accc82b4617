"""Random traffic and faults on a simulated cluster, and what must hold through them.

PYTHONPATH=tests python tests/support/simulation/campaign.py FIRST_SEED [COUNT]
"""

import asyncio
import gc
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

from lockstep.engine.errors import GenerationError, OverloadedError, RequestError
from lockstep.engine.request import Request
from lockstep.kernels.layout import BLOCK_TOKENS
from support.simulation.calls import Call
from support.simulation.clusters import LIMITS, Cluster, simulate
from support.simulation.engines import BAD_GRAMMAR, POISON, WORDS

TRAFFIC_S = 10
SLACK_S = 1.5  # of the timers that enforce a deadline


class Campaign:
    def __init__(self, clock, folder):
        self.clock, self.rng = clock, clock.rng
        pick = self.rng.choice
        self.cluster = Cluster(
            clock,
            folder,
            blocks=pick([1, 2, 8]) * LIMITS.max_model_len // BLOCK_TOKENS,
            max_num_seqs=pick([1, 4, 16]),
            max_num_batched_tokens=pick([16, 64, 512]),
            enable_prefix_caching=pick([True, True, False]),
            max_queued_requests=pick([4, 1024]),
            queue_timeout=pick([1, 4, 30]),
            watchdog_timeout=pick([2, 4]),
            drain_timeout=pick([0, 3]),
            routing=pick(["prefix", "least-busy", "random"]),
            min_replicas=pick([0, 1, 2, 3]),
            max_replicas=3,
        )
        longest_step_s = pick([0.02, 0.1])
        self.cluster.step_s = lambda: self.rng.uniform(0.005, longest_step_s)
        self.calls, self.faults, self.all_weights = {}, Counter(), [self.cluster.weights]
        self._poison_share = pick([0, 0, 0.02, 0.2])
        self._prefixes = [self.rng.choices(WORDS, k=length) for length in (0, 20, 70)]

    async def run(self):
        for _ in range(self.rng.choice([1, 2])):
            await self.cluster.add_gateway()
        async with asyncio.TaskGroup() as tasks:
            endless = [self.cluster.supervise(), self._hold_calls_to_their_deadlines()]
            endless = list(map(tasks.create_task, endless))
            await asyncio.gather(self._send_traffic(), self._inject_faults())
            async with asyncio.timeout(600):
                for call in self.calls:
                    await call.ended()
            await self._require_recovery()
            for task in endless:
                task.cancel()
        for call in self.calls:
            self._require_a_right_end(call)
        return self

    @property
    def outcomes(self):
        return [
            type(call.error).__name__ if call.error else "finished" if call.replies else "cancelled"
            for call in self.calls
        ]

    # Traffic.

    async def _send_traffic(self):
        rate = self.rng.choice([1, 3])
        while self.clock.now < TRAFFIC_S:
            await asyncio.sleep(self.rng.expovariate(rate))
            gateway = self.rng.choice(self.cluster.gateways)
            for _ in range(self.rng.choice([1, 1, 1, 4])):
                call = self._random_call().start(gateway)
                self.calls[call], call.active_at = gateway, self.clock.now
                if self.rng.random() < 0.15:
                    self.clock.at(self.clock.now + self.rng.uniform(0, 2), call.task.cancel)

    def _random_call(self):
        pick, chance = self.rng.choice, self.rng.random
        prompt = pick(self._prefixes) + self.rng.choices(WORDS, k=pick([1, 12, 40]))
        n = pick([1, 1, 2, 3])
        settings = pick(
            [
                {},
                {"ignore_eos": True},
                {"beam_width": 3, "max_tokens": pick([1, 5])},
                {"grammar": pick(["any", "any", BAD_GRAMMAR])},
                {"stop": ["the", "e a"]},
                {"logprobs": 2, "prompt_logprobs": 1},
                {"max_tokens": 0, "prompt_logprobs": 0},
            ]
        )
        settings = {"max_tokens": pick([1, 8, 40]), "priority": pick([0, 0, 1, -1])} | settings
        if chance() < self._poison_share:
            prompt = [POISON, *prompt]
        call = Call.of(f"call-{len(self.calls)}", prompt, n, seed=len(self.calls), **settings)
        if chance() < 0.3:
            call.requests.append(Request(self.rng.choices(WORDS, k=9), call.requests[0].params))
        call.pause_s = pick([0, 0, 0, 1.5])
        return call

    # Faults.

    async def _inject_faults(self):
        faults = [
            *[self._kill_a_group] * 3,
            *(self._crash_repeatedly, self._cut_the_power),
            *(self._freeze_a_leader, self._freeze_a_follower),
            *(self._roll_out, self._scale, self._fail_to_start, self._change_a_setting),
            *(self._freeze_a_gateway, self._replace_a_gateway),
        ]
        rate = self.rng.choice([0.1, 0.5, 1.5])
        async with asyncio.TaskGroup() as tasks:
            while self.clock.now + (wait_s := self.rng.expovariate(rate)) < TRAFFIC_S:
                await asyncio.sleep(wait_s)
                fault = self.rng.choice(faults)
                self.faults[fault.__name__.strip("_")] += 1
                tasks.create_task(fault())

    def _victims(self):
        return self.rng.sample(self.cluster.groups, min(1, len(self.cluster.groups)))

    async def _kill_a_group(self):
        for group in self._victims():
            group.kill()

    async def _crash_repeatedly(self):
        """As a faulty device would, whenever it is given work."""
        for _ in range(400):
            await asyncio.sleep(0.02)
            for group in [each for each in self.cluster.groups if each.calls]:
                group.kill()

    async def _cut_the_power(self):
        for group in self._victims():
            group.kill(closing_sockets=False)

    async def _freeze_a_leader(self, is_leader=True):
        for group in self._victims():
            group.freeze(is_leader)
            await asyncio.sleep(self.rng.uniform(0.5, 6))
            group.thaw()

    async def _freeze_a_follower(self):
        await self._freeze_a_leader(is_leader=False)

    async def _roll_out(self):
        self.cluster.weights = f"version {len(self.all_weights)}"
        self.all_weights.append(self.cluster.weights)

    async def _scale(self):
        self.cluster.wanted = self.rng.choice([self.cluster.config.fewest_replicas] * 2 + [3])

    async def _fail_to_start(self):
        self.cluster.fail_to_start(is_final=self.rng.random() < 0.5)
        await asyncio.sleep(self.rng.uniform(1, 8))
        self.cluster.problem = None

    async def _change_a_setting(self):
        routing = self.rng.choice(["prefix", "random"])
        self.cluster.config = self.cluster.config.model_copy(update={"routing": routing})
        for gateway in self.cluster.gateways:
            if not gateway.process.is_frozen:
                await self.cluster.configure(gateway)

    async def _freeze_a_gateway(self):
        process = self.rng.choice(self.cluster.gateways).process
        process.is_frozen = True
        for _ in range(self.rng.randrange(1, 12)):
            await asyncio.sleep(0.5)
            for group in self.cluster.groups:  # each may let the gateway go
                self.cluster.note_disruption(group)
        process.is_frozen = False

    async def _replace_a_gateway(self):
        gateway = self.cluster.gateways.pop(0)
        gateway.process.kill()
        await self.cluster.add_gateway()

    # Invariants.

    async def _hold_calls_to_their_deadlines(self):
        config = self.cluster.config
        longest_s = config.queue_timeout + config.watchdog_timeout + SLACK_S
        while True:
            known = len(self.cluster.disruptions)
            await asyncio.sleep(0.25)
            running = set().union(
                *(group.calls for group in self.cluster.groups), *self.cluster.disruptions[known:]
            )
            for call, gateway in self.calls.items():
                if call.id in running or gateway.process.is_frozen:
                    call.active_at = max(call.active_at, self.clock.now)
                is_late = self.clock.now - call.active_at > longest_s
                assert call.task.done() or not is_late, f"{call.id} has passed its deadline"

    async def _require_recovery(self):
        """Everything comes back, and each gateway can still serve: from zero, if it may sleep."""
        cluster = self.cluster
        cluster.wanted = cluster.config.fewest_replicas
        await asyncio.sleep(cluster.config.watchdog_timeout + SLACK_S)
        for group in cluster.groups:
            scheduler = group.engine.scheduler
            assert group.engine.is_idle and not group.engine.started, "an engine still has work"
            assert not scheduler.cache.held_tokens, "blocks have leaked"
            assert len(scheduler._free_slots) == cluster.config.max_num_seqs, "slots have leaked"
        for gateway in cluster.gateways:
            assert not gateway.router.held, "a gateway still holds requests"
            assert not any(link.outstanding for link in gateway.router.replicas.versions)
        for gateway in cluster.gateways:
            for attempt in range(8):  # loading may take longer than a queue_timeout
                call = await Call.of(f"probe-{attempt}", WORDS[:5]).start(gateway).ended()
                if call.replies:
                    break
            assert call.replies, f"the cluster has not recovered: {call.error}"

    def _require_a_right_end(self, call):
        if call.task.cancelled():
            return
        call.task.result()
        first = call.requests[0]
        if call.replies:
            unmatched, tokenizer = (
                dict(enumerate(call.replies)),
                self.cluster.input_processor.tokenizer,
            )
            for weights in self.all_weights:
                twins = call.undisturbed(weights, tokenizer) if unmatched else []
                unmatched = {at: reply for at, reply in unmatched.items() if reply != twins[at]}
            assert not unmatched, f"{call.id} differs from its undisturbed twin"
        elif isinstance(call.error, GenerationError):
            lost = sum(call.id in calls for calls in self.cluster.disruptions)
            assert lost >= 3, f"{call.id} was blamed, though only {lost} lost groups ran it"
        elif isinstance(call.error, RequestError):
            assert first.params.grammar == BAD_GRAMMAR or "allow only" in str(call.error), (
                call.error
            )
        elif isinstance(call.error, OverloadedError):
            assert not call.arrivals, f"{call.id} was refused after it had begun"
        else:
            assert "queue_timeout" in str(call.error) or "cannot start" in str(call.error)


def run_campaign(folder, seed):
    return simulate(lambda clock: Campaign(clock, folder).run(), seed)


def main(first_seed, count=1):
    from support.models import write_tiny_llama

    outcomes, faults, failed = Counter(), Counter(), []
    with tempfile.TemporaryDirectory() as folder:
        write_tiny_llama(Path(folder))
        gc.freeze()  # the collector need never walk PyTorch's modules
        for seed in range(first_seed, first_seed + count):
            try:
                campaign = run_campaign(folder, seed)
            except Exception:
                print(f"Seed {seed} fails:", traceback.format_exc(), flush=True)
                failed.append(seed)
            else:
                outcomes.update(campaign.outcomes)
                faults.update(campaign.faults)
    print(f"{outcomes.total()} calls: {dict(outcomes)}\n{faults.total()} faults: {dict(faults)}")
    sys.exit(f"These seeds fail: {failed}" if failed else 0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
