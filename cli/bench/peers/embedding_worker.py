"""Embeds texts with sentence-transformers or ONNX Runtime, in the peers' environment.

usage: embedding_worker.py MODEL_FOLDER THREADS CONTEXT [ONNX_FILE]

Each line of input is a list of texts, and each answer is the seconds taken and the first vectors.
The first list also decides the batch size: the fastest of `BATCH_SIZES`.
"""

import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

BATCH_SIZES = (4, 8, 16, 32, 64)
COMPARED = 32

Embed = Callable[[list[str], int], Any]


def with_sentence_transformers(folder: str, threads: int, context: int) -> Embed:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(threads)
    model = SentenceTransformer(folder, device="cpu", model_kwargs={"dtype": torch.float32})
    model.max_seq_length = context
    return lambda texts, size: model.encode(texts, batch_size=size)


def with_onnx_runtime(folder: str, threads: int, context: int, file: str) -> Embed:
    """Texts are sorted by their tokens, so that a batch has almost no padding. It pools by mean."""
    import onnxruntime
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    names = [each.name for each in session.get_inputs()]
    tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(context)

    def embed(texts: list[str], size: int) -> Any:
        tokens = [each.ids for each in tokenizer.encode_batch_fast(texts)]
        order, vectors = np.argsort(list(map(len, tokens))), []
        for start in range(0, len(order), size):
            rows = [tokens[index] for index in order[start : start + size]]
            ids = np.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
            mask = np.arange(ids.shape[1]) < np.array(list(map(len, rows)))[:, None]
            inputs = {"input_ids": ids, "attention_mask": 1 * mask, "token_type_ids": 0 * ids}
            states = session.run(None, {name: inputs[name] for name in names})[0]
            vectors.append((mask[:, None].astype(np.float32) @ states)[:, 0])
        sums = np.concatenate(vectors)[np.argsort(order)]
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    return embed


def timed(embed: Embed, texts: list[str], size: int) -> tuple[float, list[list[float]]]:
    began = time.perf_counter()
    vectors = embed(texts, size)
    return time.perf_counter() - began, vectors[:COMPARED].tolist()


def main(folder: str, threads: str, context: str, *onnx: str) -> None:
    make: Callable[..., Embed] = with_onnx_runtime if onnx else with_sentence_transformers
    run = partial(timed, make(folder, int(threads), int(context), *onnx))
    sample = json.loads(sys.stdin.readline())
    run(sample[:64], 8)
    size = min(BATCH_SIZES, key=lambda each: run(sample, each)[0])
    print(json.dumps(size), flush=True)
    for line in sys.stdin:
        print(json.dumps(run(json.loads(line), size)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
