"""Carries a step's residual stream from each pipeline stage to the next."""

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class StageLinks:
    """A rank's links to the ranks in its place in the stages before and after it."""

    def __init__(self, rank: int, stage_size: int, stages: int, second_world: Any) -> None:
        """Links take turns between two groups, as NCCL would queue a receive behind a send."""
        self._previous, self._next = rank + stage_size, rank - stage_size
        groups, stage = [None, second_world], rank // stage_size
        self._from_previous, self._to_next = groups[(stage + 1) % 2], groups[stage % 2]
        self._most_in_flight = stages + 1
        self._sends: deque[tuple[Any, Tensor]] = deque()

    def send(self, parts: list[Tensor], rows: int) -> None:
        """Sends the first `rows` of each part, and does not wait for the next stage to be ready."""
        message = torch.cat([part[:rows] for part in parts], dim=1)
        if message.numel():
            self._sends.append((dist.isend(message, self._next, self._to_next), message))
        if len(self._sends) > self._most_in_flight:
            self._sends.popleft()[0].wait()

    def receive(self, parts: list[Tensor], rows: int) -> None:
        """Fills the first `rows` of each part, and clears the rest, which pad the step."""
        widths = [part.shape[1] for part in parts]
        message = parts[0].new_empty(rows, sum(widths))
        if message.numel():
            dist.recv(message, self._previous, self._from_previous)
        for part, received in zip(parts, message.split_with_sizes(widths, dim=1), strict=True):
            part[:rows] = received
            part[rows:] = 0
