"""Runs requests on an engine, with no Ray."""

import random
from contextlib import contextmanager
from dataclasses import dataclass
from queue import SimpleQueue

from lockstep.engine.client.local import updatable_engine
from lockstep.engine.config import EngineConfig
from lockstep.engine.core.loop import Engine
from lockstep.engine.request import Request, SamplingParams


@dataclass
class Driver:
    engine: Engine
    deliveries: SimpleQueue
    updates: object = None
    leader: object = None

    def run(self, *requests):
        """Each request's outputs, joined."""
        self.engine.submit(list(requests))
        joined = {}
        unfinished = {request.id for request in requests}
        while unfinished:
            for output in self.deliveries.get(timeout=300):
                if joined.setdefault(output.request_id, output) is not output:
                    joined[output.request_id].extend(output)
                if output.is_last:
                    unfinished.discard(output.request_id)
        return [joined[request.id] for request in requests]

    def tokens(self, prompt, **settings):
        (output,) = self.run(request(prompt, **settings))
        assert output.error is None
        return ids(output)


@contextmanager
def driving(model, **settings):
    deliveries, settings = SimpleQueue(), {"device": "cpu"} | settings
    with updatable_engine(EngineConfig(model=str(model), **settings), deliveries.put) as started:
        started.engine.speculation.row_cost.observe = lambda *_: None  # no test goes by the clock
        yield Driver(started.engine, deliveries, started.updates, started.leader)


def request(prompt, **settings):
    return Request(prompt, SamplingParams(**settings))


def search(prompt, beam_width, **settings):
    """A request for each of a beam search's replies."""
    params = SamplingParams(beam_width=beam_width, **settings)
    return [Request(prompt, params, choice) for choice in range(beam_width)]


def ids(output):
    return [token.id for token in output.tokens]


def random_prompt(length, seed, vocabulary=400):
    return random.Random(seed).choices(range(3, vocabulary), k=length)
