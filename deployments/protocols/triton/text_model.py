"""The `ensemble` model, in tensors."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any, get_args, get_origin

import numpy as np

from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.pacing import offload
from lockstep.deployments.protocols.triton.ensemble import Inference, Outputs
from lockstep.deployments.protocols.triton.inputs import INPUT_NAMES, Inputs
from lockstep.deployments.protocols.triton.model import (
    MAX_SEQUENCES,
    Tensors,
    TritonModel,
    row_count,
    rows_of,
)
from lockstep.deployments.protocols.triton.tensors import is_large, padded
from lockstep.engine.errors import RequestError

_DATATYPES: dict[Any, str] = {bool: "BOOL", int: "INT32", float: "FP32"}
_SWITCHES = {  # by output
    "cum_log_probs": "return_log_probs",
    "output_log_probs": "return_log_probs",
    "num_input_tokens": "return_num_input_tokens",
    "num_output_tokens": "return_num_output_tokens",
}


class _TextModel(TritonModel):
    def asking_for(self, outputs: list[str], tensors: Tensors) -> Tensors:
        first = next(iter(tensors.values()))
        on = np.ones((row_count(first), 1), bool)
        return tensors | {_SWITCHES[name]: on for name in outputs if name in _SWITCHES}

    async def stream(
        self, model: ServedModel, tensors: Tensors
    ) -> AsyncGenerator[tuple[Tensors, bool]]:
        inference = await Inference.prepare(model, await _batch(tensors))
        async with aclosing(inference.stream()) as stream:
            async for responses in stream:
                for outputs in responses:
                    yield (
                        _as_tensors(outputs, rows=1),
                        inference.is_over and outputs is responses[-1],
                    )

    @property
    def _input_names(self) -> set[str]:
        return INPUT_NAMES  # clients send even those that are not supported, set to false


async def _batch(tensors: Tensors) -> list[Inputs]:
    rows = map(Inputs.parse, rows_of(tensors))
    batch = await offload(lambda: list(rows), is_large(tensors.values()))
    counts = {row.sequences for row in batch}
    if len(counts) > 1 or len(batch) * max(counts) > MAX_SEQUENCES:
        raise RequestError(
            "rows must share num_return_sequences and beam_width, "
            f"and make at most {MAX_SEQUENCES} sequences in all"
        )
    return batch


async def _generate(model: ServedModel, tensors: Tensors) -> Tensors:
    batch = await _batch(tensors)
    if any(row.stream for row in batch):
        raise RequestError("stream needs generate_stream, or gRPC's ModelStreamInfer", "stream")
    outputs = await (await Inference.prepare(model, batch)).whole()
    return await offload(partial(_as_tensors, outputs, len(batch)), "output_log_probs" in outputs)


def _as_tensors(outputs: Outputs, rows: int) -> Tensors:
    """The outputs as `[rows, sequences, ...]`. As in Triton, the texts are one flat list."""
    tensors: Tensors = {}
    for name, entries in outputs.items():
        match name:
            case "text_output":
                tensors[name] = np.array(entries, object)
                continue
            case "output_log_probs":
                tensor = padded(entries, np.float32)
            case "seed":
                tensor = np.array([seed % 2**64 for seed in entries], np.uint64)
            case _:
                tensor = np.array(entries, np.float32 if name == "cum_log_probs" else np.int32)
        tensors[name] = tensor.reshape(rows, len(entries) // rows, *tensor.shape[1:])
    return tensors


def _declared_input(name: str) -> tuple[str, list[int]]:
    annotation = Inputs.model_fields[name].annotation
    element, *_ = get_args(annotation) or [annotation]  # of a list, a literal or an optional
    datatype = "UINT64" if name.endswith("seed") else _DATATYPES.get(element, "BYTES")
    return datatype, [-1 if get_origin(annotation) is list else 1]


ENSEMBLE = _TextModel(
    inputs={name: _declared_input(name) for name in Inputs.model_fields},
    outputs={
        "text_output": ("BYTES", [-1]),
        "cum_log_probs": ("FP32", [-1]),
        "output_log_probs": ("FP32", [-1, -1]),
        "seed": ("UINT64", [-1]),
        **dict.fromkeys(
            ("batch_index", "sequence_index", "num_input_tokens", "num_output_tokens"),
            ("INT32", [-1]),
        ),
    },
    run=_generate,
)
