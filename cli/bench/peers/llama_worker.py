"""A script for llama-cpp-python's interpreter: a line of JSON in, a line of results out."""

import json
import sys
import time
from typing import Any

import llama_cpp as llama
import numpy as np

_STEP_TOKENS = 512


def generate(
    model: Any, threads: int, prompts: list[list[int]], output_tokens: int
) -> list[tuple[float, float, float]]:
    """Decode greedily: read the prompts one by one, and then a token of every reply a step."""
    context = _context(model, threads, len(prompts), len(prompts[0]) + output_tokens)
    batch = llama.llama_batch_init(max(len(prompts), len(prompts[0])), 0, 1)

    def step(additions: dict[int, list[int]], position: int) -> list[int]:
        row = 0
        for sequence, tokens in additions.items():
            for offset, token in enumerate(tokens):
                _put(batch, row, token, position + offset, sequence, offset == len(tokens) - 1)
                row += 1
        return list(_decode(model, context, batch, row, len(additions)).argmax(axis=1))

    sent, first_tokens, latest = time.perf_counter(), [], []
    for sequence, prompt in enumerate(prompts):
        latest += step({sequence: prompt}, 0)
        first_tokens.append(time.perf_counter())
    for position in range(len(prompts[0]), len(prompts[0]) + output_tokens - 1):
        latest = step({sequence: [token] for sequence, token in enumerate(latest)}, position)
    last_token = time.perf_counter()
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    return [(sent, first_token, last_token) for first_token in first_tokens]


def score(model: Any, threads: int, window: list[int]) -> list[float]:
    """The log-probability of each token but the first."""
    context, batch = (
        _context(model, threads, 1, len(window)),
        llama.llama_batch_init(len(window), 0, 1),
    )
    for row, token in enumerate(window):
        _put(batch, row, token, row, 0, wants_logits=True)
    logits = _decode(model, context, batch, len(window), len(window))
    logprobs = [
        float(row[token] - row.max() - np.log(np.exp(row - row.max()).sum(dtype=np.float64)))
        for row, token in zip(logits, window[1:], strict=False)
    ]
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    return logprobs


def _put(
    batch: Any, row: int, token: int, position: int, sequence: int, wants_logits: bool
) -> None:
    batch.token[row], batch.pos[row], batch.logits[row] = token, position, wants_logits
    batch.n_seq_id[row], batch.seq_id[row][0] = 1, sequence


def _decode(model: Any, context: Any, batch: Any, rows: int, logit_rows: int) -> Any:
    batch.n_tokens = rows
    if status := llama.llama_decode(context, batch):
        sys.exit(f"llama_decode failed with status {status}")
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    return np.ctypeslib.as_array(llama.llama_get_logits(context), (logit_rows, vocabulary))


def _context(model: Any, threads: int, sequences: int, tokens_each: int) -> Any:
    settings = llama.llama_context_default_params()
    settings.n_seq_max, settings.kv_unified = sequences, False
    settings.n_ctx = settings.n_batch = sequences * -(-tokens_each // 256) * 256
    settings.n_ubatch = _STEP_TOKENS
    settings.n_threads = settings.n_threads_batch = threads
    settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_ENABLED
    return llama.llama_init_from_model(model, settings) or sys.exit("no context could be made")


def main(gguf: str, threads: str) -> None:
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(gguf.encode(), llama.llama_model_default_params())
    if not model:
        sys.exit(f"lockstep: llama.cpp cannot load {gguf}")
    print("[]", flush=True)
    for line in sys.stdin:
        job = json.loads(line)
        work: Any = score if "window" in job else generate
        print(json.dumps(work(model, int(threads), **job)), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
