"""The `preprocessing` and `postprocessing` models: text to tokens, and back."""

import asyncio
from itertools import accumulate
from typing import Any

import numpy as np

from lockstep.deployments.frontend.served_model import ServedModel
from lockstep.deployments.pacing import offload, paced
from lockstep.deployments.protocols.triton.model import MAX_SEQUENCES, Tensors, TritonModel, rows_of
from lockstep.deployments.protocols.triton.tensors import Tensor, is_large, padded
from lockstep.engine.errors import RequestError

_MAX_WORDS = 256


async def _preprocess(model: ServedModel, tensors: Tensors) -> Tensors:
    """Texts to ids, in REQUEST_OUTPUT_LEN's integer type: LMDeploy's or TensorRT-LLM's."""
    _required(tensors, "O", "QUERY")
    lengths = _required(tensors, "iu", "REQUEST_OUTPUT_LEN")
    rows = await offload(lambda: list(rows_of(tensors)), is_large(tensors.values()))
    integer = lengths.dtype.type
    if any(len(row["QUERY"]) != 1 for row in rows):
        raise RequestError("QUERY must hold one text in each row", "QUERY")
    beginning = model.tokenizer.named_tokens.get("bos_token", "")
    texts = [row["QUERY"][0].replace("<BOS>", beginning) for row in rows]
    prompts = [await model.encode(text, "QUERY") for text in texts]
    if np.iinfo(integer).max < model.limits.vocabulary_size:
        raise RequestError("REQUEST_OUTPUT_LEN must be INT32 or UINT32", "REQUEST_OUTPUT_LEN")
    results = {
        "INPUT_ID": await asyncio.to_thread(padded, prompts, integer),
        "REQUEST_INPUT_LEN": np.array([[len(prompt)] for prompt in prompts], integer),
        "REQUEST_OUTPUT_LEN": lengths,
        "PROMPT_LEARNING_TASK_NAME_IDS": np.zeros((len(rows), 1), np.uint32),
    }
    for kind in ("BAD", "STOP"):
        lists = [
            await _word_list(model, row.get(f"{kind}_WORDS_DICT", []), f"{kind}_WORDS_DICT")
            for row in rows
        ]
        results[f"{kind}_WORDS_IDS"] = await asyncio.to_thread(_word_tensor, lists)
    return results


def _word_tensor(lists: list[tuple[list[int], list[int]]]) -> Tensor:
    """Each row's word list as `[rows, 2, tokens]`: the ids, and where each phrase ends."""
    tokens = [ids for ids, _ in lists]
    ends_as_wide = [ends + [-1] * (len(ids) - len(ends)) for ids, ends in lists]
    return np.stack([padded(tokens, np.int32), padded(ends_as_wide, np.int32, -1)], axis=1)


async def _word_list(
    model: ServedModel, words: list[Any], field: str
) -> tuple[list[int], list[int]]:
    """The phrases' tokens end to end, and where each phrase ends."""
    if len(words) > _MAX_WORDS or not all(isinstance(word, str) for word in words):
        raise RequestError(f"{field} must be at most {_MAX_WORDS} BYTES in a row", field)
    phrases = [await model.encode(word, field, add_special_tokens=False) for word in words if word]
    tokens = [token for phrase in phrases for token in phrase]
    return tokens or [0] * bool(words), list(accumulate(map(len, phrases)))


async def _postprocess(model: ServedModel, tensors: Tensors) -> Tensors:
    tokens = _required(tensors, "iu", "TOKENS_BATCH")
    lengths = _required(tensors, "iu", "sequence_length", "SEQUENCE_LENGTH").ravel().tolist()
    sequences = tokens.reshape(-1, tokens.shape[-1] if tokens.ndim else 1)
    if len(lengths) != len(sequences) or len(lengths) > MAX_SEQUENCES or min(lengths) < 0:
        raise RequestError(
            f"sequence_length must give a length for each of at most {MAX_SEQUENCES} sequences"
        )
    texts = [
        await model.decode(sequence[:length].tolist(), "TOKENS_BATCH", skip_special_tokens=True)
        async for sequence, length in paced(zip(sequences, lengths, strict=True))
    ]
    return {"OUTPUT": np.array(texts, object)}


def _required(tensors: Tensors, kinds: str, *spellings: str) -> Tensor:
    """The tensor with one of these names. `kinds` are NumPy's: "O" is text, "iu" integers."""
    found = next((tensors[name] for name in spellings if name in tensors), None)
    if found is None or found.dtype.kind not in kinds or found.size == 0:
        raise RequestError(
            f"{spellings[0]} is required, as {'BYTES' if kinds == 'O' else 'integers'}"
        )
    return found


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
