"""Calls to a simulated gateway, and what each would get from an undisturbed engine."""

import asyncio
from dataclasses import dataclass, field

from lockstep.engine.config import EngineConfig
from lockstep.engine.errors import LockstepError
from lockstep.engine.request import Request, SamplingParams
from lockstep.engine.text.reply import Delta, Reply
from support.simulation.clusters import LIMITS
from support.simulation.engines import FakeModel, SteppedEngine


@dataclass(eq=False)
class Call:
    id: str
    requests: list[Request]
    pause_s: float = 0  # after each read
    replies: list | None = None  # once it has finished
    error: Exception | None = None
    arrivals: list = field(default_factory=list)
    active_at: float = 0  # when it was last given something, or busy with it
    task: asyncio.Task | None = None
    key: str = ""

    @classmethod
    def of(cls, name, prompt, n=1, **settings):
        params, prompt = SamplingParams(**{"seed": 0} | settings), list(prompt)
        return cls(name, [Request(prompt, params, choice) for choice in range(n)])

    def start(self, gateway):
        self.task = gateway.process.create_task(self._run(gateway))
        return self

    async def ended(self):
        while not self.task.done():
            await asyncio.sleep(0.05)
        return self

    def undisturbed(self, weights, tokenizer):
        model, outputs = FakeModel(weights, tokenizer), []
        engine = SteppedEngine(EngineConfig(model="m", max_num_seqs=16), LIMITS, 256, model)
        engine.start(outputs.extend)
        engine.submit(self.requests)
        engine.run_to_the_end()
        replies = []
        for request in self.requests:
            reply, whole = Reply(tokenizer, request), Delta()
            for output in outputs:
                if output.request_id == request.id and not whole.finish_reason:
                    whole.extend(reply.add(output))
            replies.append(_seen(reply, whole))
        return replies

    async def _run(self, gateway):
        clock, wholes = gateway.process.clock, [Delta() for _ in self.requests]
        self.active_at = clock.now
        try:
            with gateway.catalog.admitting(
                {"x-api-key": self.key, "x-request-id": self.id}
            ) as caller:
                generation = (await caller.model()).generate(self.requests)
                self.active_at = clock.now
                async for deltas in generation.stream():
                    for index, delta in deltas.items():
                        assert not wholes[index].finish_reason, "a reply went on past its end"
                        wholes[index].extend(delta)
                    self.arrivals.append(clock.now)
                    self.active_at = clock.now + self.pause_s
                    await asyncio.sleep(self.pause_s)
            self.replies = list(map(_seen, generation.replies, wholes))
        except LockstepError as error:
            self.error = error


def _seen(reply, whole):
    return whole.text, list(whole.tokens), whole.finish_reason, list(reply.prompt_tokens)
