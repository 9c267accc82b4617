"""Log-probabilities in the shapes that OpenAI and vLLM give them."""

from itertools import chain
from typing import Any

from lockstep.deployments.http.json_writing import LazyList
from lockstep.engine.request import Candidate, Token
from lockstep.engine.text.placed_tokens import PlacedTokens
from lockstep.engine.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON has no infinity


def completion_logprobs(
    echoed: PlacedTokens,
    reply: PlacedTokens,
    start: int,
    alternatives: int,
    tokenizer: Tokenizer,
    as_ids: bool,
) -> dict[str, LazyList]:
    """A completion's `logprobs`. The reply's text follows the echoed prompt's at offset `start`."""

    def spell(token: int) -> str:
        """A token's text. Part of a character is spelled in bytes, so that keys stay distinct."""
        if as_ids:
            return f"token_id:{token}"
        piece = tokenizer.bytes_of(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def top(token: Token) -> dict[str, float] | None:
        if token.logprob is None:
            return None
        entries: dict[str, float] = {}
        for candidate in (*token.alternatives[:alternatives], Candidate(token.id, token.logprob)):
            entries.setdefault(spell(candidate.id), max(candidate.logprob, _FLOOR))
        return entries

    logprobs = chain(echoed.logprobs(), reply.logprobs())
    return {
        "tokens": LazyList(map(spell, chain(echoed.ids, reply.ids))),
        "token_logprobs": LazyList(logprob and max(logprob, _FLOOR) for logprob in logprobs),
        "top_logprobs": LazyList(top(token) for token, _ in chain(echoed, reply)),
        "text_offset": LazyList(chain(echoed.offsets, (start + each for each in reply.offsets))),
    }


def chat_logprobs(tokens: PlacedTokens, tokenizer: Tokenizer, as_ids: bool) -> dict[str, Any]:
    def entry(token: Token | Candidate) -> dict[str, Any]:
        piece = tokenizer.bytes_of(token.id)
        logprob = token.logprob and max(token.logprob, _FLOOR)
        spelling = f"token_id:{token.id}" if as_ids else piece.decode(errors="replace")
        return {"token": spelling, "logprob": logprob, "bytes": list(piece)}

    def with_alternatives(token: Token) -> dict[str, Any]:
        return entry(token) | {"top_logprobs": list(map(entry, token.alternatives))}

    return {"content": LazyList(with_alternatives(token) for token, _ in tokens), "refusal": None}


def prompt_logprobs(tokens: PlacedTokens, alternatives: int, tokenizer: Tokenizer) -> LazyList:
    """vLLM's `prompt_logprobs`."""

    def entry(candidate: Candidate, rank: int) -> dict[str, Any]:
        text = tokenizer.bytes_of(candidate.id).decode(errors="replace")
        return {"logprob": max(candidate.logprob, _FLOOR), "rank": rank, "decoded_token": text}

    def entries(token: Token) -> dict[int, Any] | None:
        if token.logprob is None:
            return None
        ranked = enumerate(token.alternatives[:alternatives], start=1)
        own = {token.id: entry(Candidate(token.id, token.logprob), token.rank)}
        return own | {candidate.id: entry(candidate, rank) for rank, candidate in ranked}

    return LazyList(entries(token) for token, _ in tokens)
