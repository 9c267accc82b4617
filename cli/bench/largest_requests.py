"""The largest request of every sort that a Lockstep server's limits allow."""

import gzip
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from lockstep.cli.bench.workloads import neighbour_body

_BODY_BYTES = 8 * 2**20 - 2**16  # with room for the other fields
_IDS = range(1000, 10_000)  # ordinary tokens in any vocabulary
_SENTENCE = "The old bridge is made of stone, and the new one of steel. "  # about 14 tokens
_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_HELLO = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class LargeRequest:
    route: str
    fields: dict[str, Any]
    is_refused: bool = False  # rightly, so that only its refusal is measured
    hangs_up_after_s: float | None = None  # for one that would keep the model busy for hours
    method: str = "POST"
    headers: dict[str, str] = field(default_factory=dict)

    def content(self, model: str) -> bytes:
        named = {} if self.route.startswith(("/v2", "/yuan")) else {"model": model}
        content = json.dumps(named | self.fields, separators=(",", ":")).encode()
        return gzip.compress(content) if "content-encoding" in self.headers else content


def _text(characters: int) -> str:
    return _SENTENCE * (characters // len(_SENTENCE))


def _phrases() -> list[str]:
    return [f"{'e ' * 509}{number:03}" for number in range(256)]


def _tensor(name: str, datatype: str, rows: list[list[Any]]) -> dict[str, Any]:
    return {"name": name, "datatype": datatype, "shape": [len(rows), len(rows[0])], "data": rows}


def _choices(count: int, tokens: int, **fields: Any) -> LargeRequest:
    usual = {"prompt": "Once upon a time", "n": count, "max_tokens": tokens, "ignore_eos": True}
    return LargeRequest(_COMPLETIONS, usual | fields)


def _logprobs(tokens: int, stream: bool) -> LargeRequest:
    fields = {"messages": _HELLO, "n": 60, "max_tokens": tokens, "ignore_eos": True}
    return LargeRequest(_CHAT, fields | {"logprobs": True, "top_logprobs": 20, "stream": stream})


def _token_lists(context: int) -> LargeRequest:
    return _choices(
        128,
        8,
        allowed_token_ids=random.choices(_IDS, k=65_536),
        logit_bias=dict.fromkeys(_IDS[:4096], 1),
        bad_token_ids=list(_IDS[-4096:]),
        stop_token_ids=list(_IDS[-1024:]),
    )


def _long_prompt(context: int, choices: int, **fields: Any) -> LargeRequest:
    """The same tokens each time, so that only the first such request has to compute them."""
    prompt = random.Random(0).choices(_IDS, k=min(context - 8, 2**17))
    return _choices(choices, 4, prompt=prompt, **fields)


def _many_prompts(context: int) -> LargeRequest:
    length = min(context - 1, _BODY_BYTES // 2 // 1024)
    prompts = [random.choices(range(3, 10), k=length) for _ in range(1024)]
    return LargeRequest(_COMPLETIONS, {"prompt": prompts, "max_tokens": 1}, hangs_up_after_s=6)


def _schema(properties: int) -> dict[str, Any]:
    """A new one each time, since compiled grammars are remembered."""
    names = [f"p{random.getrandbits(48):x}" for _ in range(properties)]
    described = {name: {"type": "string", "description": _SENTENCE} for name in names}
    return {"type": "object", "properties": described, "required": names}


def _structured(context: int) -> LargeRequest:
    fields = {"prompt": "{", "n": 16, "max_tokens": 8}
    return LargeRequest(_COMPLETIONS, fields | {"structured_outputs": {"json": _schema(1000)}})


def _tools(context: int) -> LargeRequest:
    functions = ({"name": f"f{number}", "parameters": _schema(80)} for number in range(512))
    tools = [{"function": function} for function in functions]
    return LargeRequest(_CHAT, {"messages": _HELLO, "tools": tools}, is_refused=True)


def _messages(context: int) -> LargeRequest:
    turns = [{"role": role, "content": _text(780)} for role in ("user", "assistant")]
    return LargeRequest(_CHAT, {"messages": turns * 5000}, is_refused=True)


def _agent(context: int) -> LargeRequest:
    """About 100,000 tokens of calls and results, and 100 tools. The model reads only their end."""
    tools = [{"function": {"name": f"f{each}", "parameters": _schema(5)}} for each in range(100)]
    call = {"id": "1", "function": {"name": "f0", "arguments": '{"path": "bridge.txt"}'}}
    turn = [
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": _text(1500)},
    ]
    fields = {"messages": [*_HELLO, *turn * 220], "tools": tools, "max_tokens": 1}
    return LargeRequest(_CHAT, fields | {"truncate_prompt_tokens": 16})


def _triton_batch(context: int) -> LargeRequest:
    row: dict[tuple[str, str], list[Any]] = {
        ("text_input", "BYTES"): [_SENTENCE],
        ("max_tokens", "INT32"): [8],
        ("num_return_sequences", "INT32"): [8],
        ("return_log_probs", "BOOL"): [True],
        ("bad_words", "BYTES"): [phrase[-200:] for phrase in _phrases()],
    }
    inputs = [_tensor(*kind, [values] * 128) for kind, values in row.items()]
    return LargeRequest("/v2/models/ensemble/infer", {"inputs": inputs})


def _triton_preprocessing(context: int) -> LargeRequest:
    texts = _tensor("QUERY", "BYTES", [[_text(min(4 * context, _BODY_BYTES // 128))]] * 128)
    lengths = _tensor("REQUEST_OUTPUT_LEN", "UINT32", [[1]] * 128)
    return LargeRequest("/v2/models/preprocessing/infer", {"inputs": [texts, lengths]})


def _triton_postprocessing(context: int) -> LargeRequest:
    tokens = _tensor("TOKENS_BATCH", "UINT32", [random.choices(_IDS, k=2**17)] * 8)
    lengths = _tensor("sequence_length", "UINT32", [[2**17]] * 8)
    return LargeRequest("/v2/models/postprocessing/infer", {"inputs": [tokens, lengths]})


def _yuan(context: int) -> LargeRequest:
    questions = [{"ques": _text(min(context, _BODY_BYTES // 128))}] * 128
    return LargeRequest("/yuan", {"ques_list": questions, "tokens_to_generate": 4}, method="PUT")


LARGEST_REQUESTS: dict[str, Callable[[int], LargeRequest]] = {  # given the context length
    "logprobs": lambda context: _logprobs(min(1000, context // 2), stream=False),
    "streamed-logprobs": lambda _: _logprobs(50, stream=True),
    "beams": lambda _: _choices(64, 64, use_beam_search=True, logprobs=20, stop=_phrases()),
    "scored-prompt": lambda context: _long_prompt(min(context, 8192), 1, echo=True, logprobs=20),
    "bad-words": lambda _: _choices(128, 16, bad_words=_phrases()),
    "stop-strings": lambda _: _choices(128, 16, stop=_phrases()),
    "token-lists": _token_lists,
    "schema": _structured,
    "slow-grammar": lambda _: LargeRequest(
        _COMPLETIONS, neighbour_body("grammar", 16) | {"n": 128}
    ),
    "choices": lambda context: _long_prompt(context, 128),
    "echo": lambda context: _long_prompt(context, 7, echo=True, return_token_ids=True),
    "prompts": _many_prompts,
    "text": lambda _: LargeRequest(_COMPLETIONS, {"prompt": _text(_BODY_BYTES)}, is_refused=True),
    "messages": _messages,
    "tools": _tools,
    "agent": _agent,
    "arrays": lambda _: LargeRequest(
        _COMPLETIONS,
        {"prompt": [[]] * (_BODY_BYTES // 3)},
        is_refused=True,
        headers={"content-encoding": "gzip"},
    ),
    "keys": lambda _: LargeRequest("/yuan", dict.fromkeys(map(str, range(250_000))), method="PUT"),
    "tokenize": lambda context: LargeRequest(
        "/tokenize", {"prompt": _text(min(16 * context, _BODY_BYTES)), "return_token_strs": True}
    ),
    "detokenize": lambda _: LargeRequest("/detokenize", {"tokens": [100] * (_BODY_BYTES // 4)}),
    "triton-batch": _triton_batch,
    "triton-preprocessing": _triton_preprocessing,
    "triton-postprocessing": _triton_postprocessing,
    "yuan": _yuan,
}
