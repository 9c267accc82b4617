"""Gateways and groups as processes, and the part of Ray and Serve."""

import asyncio
import logging
import random
import secrets
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import count
from logging.handlers import BufferingHandler
from unittest import mock

from ray.exceptions import RayError

from lockstep.cluster.rpc.dispatcher import Dispatcher
from lockstep.cluster.rpc.link import GroupLink
from lockstep.cluster.rpc.messages import GroupInfo
from lockstep.cluster.rpc.watchdog import STALL_S
from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.frontend import catalog, keyring
from lockstep.deployments.routing import model_version as version
from lockstep.deployments.routing import router
from lockstep.deployments.routing.directory import Problem
from lockstep.deployments.routing.input_processor import InputProcessor
from lockstep.engine.limits import ModelLimits
from lockstep.engine.runtime_state import Serving
from support.simulation.engines import END, FakeModel, SteppedEngine
from support.simulation.processes import Clock, Process, connect

LIMITS = ModelLimits(360, 192, frozenset([END]))


@cache
def input_processor_for(folder):
    return InputProcessor(ModelConfig(model=folder))


class Group:
    """A leader's process. Its followers exist only as a way of stalling."""

    def __init__(self, cluster, loading_s):
        self.id = f"group-{next(cluster.numbers)}"
        self.process = Process(cluster.clock)
        self.weights, self.config = cluster.weights, cluster.config
        self.is_draining, self.dispatcher, self.frozen_since = False, None, None
        self._cluster = cluster
        model = FakeModel(self.weights, cluster.input_processor.tokenizer, on_poison=self.kill)
        self.engine = SteppedEngine(self.config, cluster.limits, cluster.blocks, model)
        self.process.create_task(self._run(loading_s))

    @property
    def calls(self):
        """The ids of the calls that it has begun to run."""
        return {request_id.partition("/")[0] for request_id in self.engine.started}

    def kill(self, closing_sockets=True):
        if not self.process.is_dead:
            self._cluster.note_disruption(self)
            self._cluster.groups.remove(self)
            self.process.kill(closing_sockets)

    def freeze(self, is_leader=True):
        if self.frozen_since is None:
            self.frozen_since = self._cluster.clock.now
            self.process.is_frozen, self.engine.is_blocked = is_leader, True

    def thaw(self):
        if self.frozen_since is not None and not self.process.is_dead:
            self._cluster.note_disruption(self)
            self.process.is_frozen = self.engine.is_blocked = False
            self.frozen_since = None
            self.report_silence(False)

    def report_silence(self, is_silent):
        if self.dispatcher:
            self.process.call_soon(self.dispatcher.set_silent_rank, is_silent)

    def drain(self, timeout_s):
        self.is_draining = True
        if self.dispatcher:
            self.process.create_task(self.dispatcher.drain()).add_done_callback(
                lambda _: self.kill()
            )
        clock = self._cluster.clock
        clock.at(clock.now + timeout_s * bool(self.dispatcher), self.kill)

    async def _run(self, loading_s):
        await asyncio.sleep(loading_s)
        settings = self.config.model_dump(mode="json")
        info = GroupInfo(settings, self.config.max_num_seqs, self.engine.limits, [], "build")
        self.engine.replace_weights(None, self.weights, ())
        self.dispatcher = Dispatcher(self.engine, info, Serving(weight_version=self.weights))
        await self.engine.run(lambda: self._cluster.step_s())


class Gateway:
    def __init__(self, cluster):
        self.process = Process(cluster.clock)
        self.catalog = catalog.Catalog(cluster)

    @property
    def router(self):
        return self.catalog.router()


class Cluster:
    """Serves one model. To its gateways it is a `Directory`."""

    def __init__(self, clock, folder, blocks=64, **settings):
        self.clock, self.blocks, self.input_processor = (
            clock,
            blocks,
            input_processor_for(str(folder)),
        )
        self.config = ModelConfig(model=str(folder), served_model_name="m", **settings)
        self.weights, self.limits, self.numbers = "first", LIMITS, count()
        self.groups, self.gateways, self.key_file = [], [], None
        self.wanted = self.config.fewest_replicas
        self.problem = None  # while there is one, no group starts
        self.step_s = lambda: 0.02
        self.disruptions = []  # for each group that died or stalled, the calls that it was running

    async def add_gateway(self):
        self.gateways.append(gateway := Gateway(self))
        await self.configure(gateway)
        return gateway

    async def configure(self, gateway):
        async def configure():
            gateway.catalog.configure(
                ServerConfig(models=[self.config], api_keys_file=self.key_file)
            )

        await gateway.process.call(configure())

    def add_group(self, loading_s=0.0):
        self.groups.append(group := Group(self, loading_s))
        return group

    def note_disruption(self, group):
        self.disruptions.append(group.calls)

    async def supervise(self):
        """As each group's supervisor and Serve's controller do."""
        while True:
            for group in [each for each in self.groups if each.frozen_since is not None]:
                if (silent_s := self.clock.now - group.frozen_since) > self.config.watchdog_timeout:
                    group.kill()
                elif silent_s > STALL_S and not group.process.is_frozen:
                    self.note_disruption(group)
                    group.report_silence(True)
            kept = [each for each in self.groups if not each.is_draining]
            current = [each for each in kept if each.weights == self.weights]
            if len(current) < self.wanted and not self.problem:
                self.add_group(self.clock.rng.uniform(0.1, 2))
            is_replaced = any(each.dispatcher for each in current) or not self.wanted
            for group in kept:
                if group in current[self.wanted :] or (group not in current and is_replaced):
                    group.drain(self.config.drain_timeout)
            await asyncio.sleep(0.25)

    async def find_groups(self, config):
        return {group.id for group in self.groups}

    async def connect(self, config, group_id):
        if not (group := next((each for each in self.groups if each.id == group_id), None)):
            raise LookupError(group_id)
        while group.process.is_frozen or not group.dispatcher:
            await asyncio.sleep(0.1)
            if group.process.is_dead:
                raise RayError
        near, far = connect(asyncio.get_running_loop(), group.process)
        group.process.create_task(group.dispatcher.serve(far, config.watchdog_timeout))
        try:
            async with asyncio.timeout(config.watchdog_timeout):
                return GroupLink(group_id, await near.receive(), near, asyncio.Future)
        except OSError:
            raise RayError from None

    async def diagnose(self, config, is_awaited):
        return self.problem

    async def wake(self, config):
        self.wanted = max(self.wanted, 1)
        await asyncio.sleep(1)

    def fail_to_start(self, is_final):
        self.problem = Problem("the weights are unreadable", is_final)


def simulate(scenario, seed=0):
    """Runs `scenario(clock)`, which must leave no error in any log or task."""
    clock = Clock(random.Random(seed))
    with _seeded(clock), _captured_errors() as errors:
        try:
            return clock.run(scenario(clock))
        finally:  # these come first, as the likely cause of any other failure
            assert not errors, logging.Formatter().format(errors[0])
            assert not clock.unhandled, clock.unhandled[0]


@contextmanager
def _seeded(clock):
    ids = random.Random(0)
    replacements = [
        (time, "monotonic", lambda: clock.now),
        (time, "time", lambda: clock.unix_offset + clock.now),
        (random, "choice", clock.rng.choice),
        (secrets, "token_hex", lambda size: ids.randbytes(size).hex()),
        (version, "InputProcessor", lambda config: input_processor_for(config.model)),
        (version, "Grammars", lambda *_: mock.Mock(["warm_up"])),
        (catalog, "_LAG_PROBE_S", 1.0),  # no time passes while a process runs
        (catalog, "_USAGE_SYNC_S", 2.0),
        (keyring, "_POLL_S", 1e6),
        (router, "_GOSSIP_S", 2.0),  # which would take half of a simulation's time
    ]
    with ExitStack() as stack:
        for replacement in replacements:
            stack.enter_context(mock.patch.object(*replacement))
        yield


@contextmanager
def _captured_errors():
    handler, logger = BufferingHandler(capacity=2**30), logging.getLogger("lockstep")
    handler.setLevel(logging.ERROR)
    with mock.patch.multiple(logger, handlers=[handler], propagate=False):
        yield handler.buffer
