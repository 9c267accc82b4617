"""The models that KServe clients see: `ensemble`, `preprocessing` and `postprocessing`."""

from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np

from lockstep.deployments.errors import UnknownModelError
from lockstep.deployments.served_model import ServedModel
from lockstep.deployments.triton.ensemble import Inference, Outputs
from lockstep.deployments.triton.inputs import INPUT_NAMES, Inputs
from lockstep.deployments.triton.tensors import Tensor, padded
from lockstep.engine.errors import RequestError

MAX_BATCH = 128
_MAX_SEQUENCES = 1024
_MAX_WORDS = 256

Tensors = dict[str, Tensor]
Declared = dict[str, tuple[str, list[int]]]  # by name: the datatype, and the shape of one row


@dataclass(frozen=True)
class TritonModel:
    inputs: Declared
    outputs: Declared
    run: Callable[[ServedModel, Tensors], Awaitable[Tensors]]

    def check_names(self, inputs: list[str], outputs: list[str]) -> None:
        for names, known in ((inputs, self._input_names), (outputs, self.outputs)):
            for name in names:
                if name not in known:
                    raise RequestError(f"this model does not support the tensor {name[:200]}")
                if names.count(name) > 1:
                    raise RequestError(f"the tensor {name} is named twice")

    async def stream(
        self, model: ServedModel, tensors: Tensors
    ) -> AsyncGenerator[tuple[Tensors, bool]]:
        """Each response, and whether it is the last."""
        yield await self.run(model, tensors), True

    @property
    def _input_names(self) -> set[str]:
        return set(self.inputs)


class _TextModel(TritonModel):
    async def stream(
        self, model: ServedModel, tensors: Tensors
    ) -> AsyncGenerator[tuple[Tensors, bool]]:
        inference = await Inference.prepare(model, _batch(tensors))
        async with aclosing(inference.stream()) as stream:
            async for news in stream:
                for outputs in news:
                    yield _as_tensors(outputs, rows=1), inference.is_over and outputs is news[-1]

    @property
    def _input_names(self) -> set[str]:
        return INPUT_NAMES  # clients send even those that are not supported, set to false


def find_model(name: str, version: str) -> TritonModel:
    """An empty version means the latest."""
    if name not in MODELS:
        raise UnknownModelError(name, list(MODELS))
    if version not in ("", "1"):
        raise UnknownModelError(f"{name}, version {version}")
    return MODELS[name]


def chosen(results: Tensors, wanted: list[str]) -> Tensors:
    """A request that names no outputs gets them all."""
    if missing := [name for name in wanted if name not in results]:
        raise RequestError(f"{missing[0]} is produced only if its return_ input is true")
    return {name: results[name] for name in wanted or results}


def _rows(tensors: Tensors) -> list[dict[str, list[Any]]]:
    sizes = {len(tensor) if tensor.ndim > 1 else 1 for tensor in tensors.values()}
    if len(sizes) != 1 or not 1 <= (size := sizes.pop()) <= MAX_BATCH:
        raise RequestError(f"the inputs must share one batch size, from 1 to {MAX_BATCH}")
    flat = {
        name: tensor.reshape(size, tensor.size // size).tolist() for name, tensor in tensors.items()
    }
    return [{name: rows[row] for name, rows in flat.items()} for row in range(size)]


def _required(tensors: Tensors, kinds: str, *spellings: str) -> Tensor:
    """`kinds` are NumPy's: "O" for text, "iu" for integers."""
    found = next((tensors[name] for name in spellings if name in tensors), None)
    if found is None or found.dtype.kind not in kinds or found.size == 0:
        raise RequestError(
            f"{spellings[0]} is required, as {'BYTES' if kinds == 'O' else 'integers'}"
        )
    return found


def _batch(tensors: Tensors) -> list[Inputs]:
    batch = list(map(Inputs.parse, _rows(tensors)))
    counts = {row.sequences for row in batch}
    if len(counts) > 1 or len(batch) * max(counts) > _MAX_SEQUENCES:
        raise RequestError(
            "rows must share num_return_sequences and beam_width, "
            f"and make at most {_MAX_SEQUENCES} sequences in all"
        )
    return batch


async def _generate(model: ServedModel, tensors: Tensors) -> Tensors:
    batch = _batch(tensors)
    if any(row.stream for row in batch):
        raise RequestError("stream needs generate_stream, or gRPC's ModelStreamInfer", "stream")
    return _as_tensors(await (await Inference.prepare(model, batch)).whole(), len(batch))


def _as_tensors(outputs: Outputs, rows: int) -> Tensors:
    """Each is `[rows, sequences, ...]`, but as in Triton, the texts are one flat list."""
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


async def _preprocess(model: ServedModel, tensors: Tensors) -> Tensors:
    """Its integers are of the type that REQUEST_OUTPUT_LEN has: LMDeploy's or TensorRT-LLM's."""
    _required(tensors, "O", "QUERY")
    lengths = _required(tensors, "iu", "REQUEST_OUTPUT_LEN")
    rows, context, integer = _rows(tensors), model.limits.max_model_len, lengths.dtype.type
    if any(len(row["QUERY"]) != 1 for row in rows):
        raise RequestError("QUERY must hold one text in each row", "QUERY")
    beginning = model.tokenizer.named_tokens.get("bos_token", "")
    texts = [row["QUERY"][0].replace("<BOS>", beginning) for row in rows]
    prompts = [await model.prompter.from_text(text, None, context, "QUERY") for text in texts]
    if np.iinfo(integer).max < model.limits.vocabulary_size:
        raise RequestError("REQUEST_OUTPUT_LEN must be INT32 or UINT32", "REQUEST_OUTPUT_LEN")
    results = {
        "INPUT_ID": padded(prompts, integer),
        "REQUEST_INPUT_LEN": np.array([[len(prompt)] for prompt in prompts], integer),
        "REQUEST_OUTPUT_LEN": lengths,
        "PROMPT_LEARNING_TASK_NAME_IDS": np.zeros((len(rows), 1), np.uint32),
    }
    for kind in ("BAD", "STOP"):
        lists = [
            await _word_list(model, row.get(f"{kind}_WORDS_DICT", []), f"{kind}_WORDS_DICT")
            for row in rows
        ]
        tokens, ends = zip(*lists, strict=True)
        ends_as_wide = [
            end + [-1] * (len(ids) - len(end)) for ids, end in zip(tokens, ends, strict=True)
        ]
        results[f"{kind}_WORDS_IDS"] = np.stack(
            [padded(list(tokens), np.int32), padded(ends_as_wide, np.int32, -1)], axis=1
        )
    return results


async def _word_list(
    model: ServedModel, words: list[Any], field: str
) -> tuple[list[int], list[int]]:
    """The phrases' tokens end to end, and where each phrase ends."""
    if len(words) > _MAX_WORDS or not all(isinstance(word, str) for word in words):
        raise RequestError(f"{field} must be at most {_MAX_WORDS} BYTES in a row", field)
    context = model.limits.max_model_len
    phrases = [
        await model.prompter.from_text(word, False, context, field) for word in words if word
    ]
    tokens = [token for phrase in phrases for token in phrase]
    return tokens or [0] * bool(words), list(accumulate(map(len, phrases)))


async def _postprocess(model: ServedModel, tensors: Tensors) -> Tensors:
    tokens = _required(tensors, "iu", "TOKENS_BATCH")
    lengths = _required(tensors, "iu", "sequence_length", "SEQUENCE_LENGTH").ravel().tolist()
    sequences = tokens.reshape(-1, tokens.shape[-1] if tokens.ndim else 1)
    if len(lengths) != len(sequences) or len(lengths) > _MAX_SEQUENCES or min(lengths) < 0:
        raise RequestError(
            f"sequence_length must give a length for each of at most {_MAX_SEQUENCES} sequences"
        )
    texts = [
        await model.decode(sequence[:length].tolist(), "TOKENS_BATCH", skip_special_tokens=True)
        for sequence, length in zip(sequences, lengths, strict=True)
    ]
    return {"OUTPUT": np.array(texts, object)}


def _declared_input(name: str) -> tuple[str, list[int]]:
    if name.endswith(("_words", "_weights")):
        return "BYTES" if name.endswith("_words") else "FP32", [-1]
    if name.startswith(("return_", "stream", "exclude_")):
        return "BOOL", [1]
    if name.endswith(("_penalty", "temperature", "top_p")):
        return "FP32", [1]
    if name.startswith(("text_", "guided_")):
        return "BYTES", [1]
    return "UINT64" if name.endswith("seed") else "INT32", [1]


ENSEMBLE = _TextModel(
    inputs={
        name: _declared_input(name) for name in [*Inputs.model_fields, "min_length", "random_seed"]
    },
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
PREPROCESSING = TritonModel(
    inputs={
        **dict.fromkeys(("QUERY", "BAD_WORDS_DICT", "STOP_WORDS_DICT"), ("BYTES", [-1])),
        "REQUEST_OUTPUT_LEN": ("UINT32", [-1]),
    },
    outputs={
        **dict.fromkeys(("INPUT_ID", "REQUEST_OUTPUT_LEN"), ("UINT32", [-1])),
        **dict.fromkeys(("REQUEST_INPUT_LEN", "PROMPT_LEARNING_TASK_NAME_IDS"), ("UINT32", [1])),
        **dict.fromkeys(("BAD_WORDS_IDS", "STOP_WORDS_IDS"), ("INT32", [2, -1])),
    },
    run=_preprocess,
)
POSTPROCESSING = TritonModel(
    inputs={
        "TOKENS_BATCH": ("UINT32", [-1, -1]),
        "sequence_length": ("UINT32", [-1]),
        "SEQUENCE_LENGTH": ("INT32", [-1]),
    },
    outputs={"OUTPUT": ("BYTES", [-1, -1])},
    run=_postprocess,
)
MODELS = {
    "ensemble": ENSEMBLE,
    "tensorrt_llm_bls": ENSEMBLE,
    "preprocessing": PREPROCESSING,
    "postprocessing": POSTPROCESSING,
}
