"""Sends each step to the stages before the leader's, while the leader works on earlier steps."""

from concurrent.futures import ThreadPoolExecutor

import torch
from msgspec.structs import replace
from torch import Tensor

from lockstep.engine.distributed.channel import Channel
from lockstep.engine.scheduling.step import Step
from lockstep.engine.worker.commands import ExecuteModel, send_command


class EarlierStages:
    """Sends on a thread of its own. A stage that is lost shows in the step that then waits."""

    def __init__(self, channel: Channel, stage_size: int) -> None:
        firsts = range(stage_size, channel.size, stage_size)
        self._firsts = channel.with_ranks(firsts)
        self._others = [channel.with_ranks(range(it + 1, it + stage_size)) for it in firsts]
        self._sender = ThreadPoolExecutor(1, "lockstep-stages")

    def send(self, step: Step, drafts: dict[str, list[int]], features: Tensor | None) -> None:
        """`drafts` are by request. Only a stage's first rank gets the images' `features`."""
        tokens = [token for it in step for token in (*it.tokens, *drafts.get(it.request.id, ()))]
        command = ExecuteModel([chunk.span for chunk in step], [], False, step.moves, tokens)
        self._sender.submit(self._send, command, features)

    def _send(self, command: ExecuteModel, features: Tensor | None) -> None:
        content = b"" if features is None else features.view(torch.uint8).numpy().tobytes()
        send_command(self._firsts, replace(command, image_features=content))
        for channel in self._others:
            send_command(channel, command)
