"""Launches a step of a model that embeds or scores. Each prompt ends with a vector."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lockstep.engine.errors import GenerationError
from lockstep.engine.request import Output
from lockstep.engine.scheduling.step import Step
from lockstep.engine.worker.commands import ExecuteModel, send_command
from lockstep.engine.worker.executor import Executor, StepInFlight
from lockstep.engine.worker.model_runner import ModelRunner


@dataclass
class _PoolingInFlight(StepInFlight):
    pooled: list[tuple[Output, Tensor]] = field(default_factory=list)

    def finish(self) -> list[Output]:
        self.await_device()
        for output, vector in self.pooled:
            if np.isfinite(values := vector.numpy()).all():
                output.vector = values.tobytes()
            else:
                output.error = GenerationError("the model gave a NaN or an infinity for this input")
        return self.outputs


class PoolingExecutor(Executor):
    @torch.inference_mode()
    def launch(self, step: Step) -> StepInFlight:
        device, pooler = self.runner.device, self.runner.decoder.pooler  # if in the last stage
        flight = _PoolingInFlight([Output(chunk.request.id) for chunk in step])
        ended, rows, lengths, end = [], list[int](), [], 0
        for chunk, output in zip(step, flight.outputs, strict=True):
            if chunk.initial_tokens is not None:
                self._fill_history(chunk.span.slot, chunk.initial_tokens)
            start, end = end, end + chunk.span.length
            if pooler and chunk.samples:
                rows += (own := pooler.rows(start, end))
                ended.append(output)
                lengths.append(len(own))
        spans = [chunk.span for chunk in step]
        command = ExecuteModel(spans, [rows] if rows else [], moves=step.moves)
        send_command(self._channel, command)
        for states in self.runner.run(command, self.sampler.table.history):
            assert pooler
            vectors = device.download(pooler(states, device.upload(lengths, torch.int64)))
            flight.pooled = list(zip(ended, vectors, strict=True))
        flight.await_device = device.fence()
        return flight


def executor_for(runner: ModelRunner) -> type[Executor]:
    return PoolingExecutor if runner.decoder.spec.pooling else Executor
