"""Log-probabilities in the shapes that OpenAI and vLLM give them."""

from typing import Any

from lockstep.engine.request import Candidate, Token
from lockstep.engine.text.reply import PlacedToken
from lockstep.engine.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON has no infinity


def completion_logprobs(
    tokens: list[PlacedToken], alternatives: int, tokenizer: Tokenizer
) -> dict[str, Any]:
    def spell(token: int) -> str:
        """Part of a character is spelled in bytes, so that no two tokens share a key."""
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

    return {
        "tokens": [spell(token.id) for token, _ in tokens],
        "token_logprobs": [token.logprob and max(token.logprob, _FLOOR) for token, _ in tokens],
        "top_logprobs": [top(token) for token, _ in tokens],
        "text_offset": [offset for _, offset in tokens],
    }


def chat_logprobs(tokens: list[PlacedToken], tokenizer: Tokenizer) -> dict[str, Any]:
    def entry(token: Token | Candidate) -> dict[str, Any]:
        piece = tokenizer.bytes_of(token.id)
        logprob = token.logprob and max(token.logprob, _FLOOR)
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    return {
        "content": [
            entry(token) | {"top_logprobs": list(map(entry, token.alternatives))}
            for token, _ in tokens
        ]
    }


def prompt_logprobs(
    tokens: list[Token], alternatives: int, tokenizer: Tokenizer
) -> list[dict[int, Any] | None]:
    """The prompt's own token has a rank only if it is among the alternatives."""

    def entry(candidate: Candidate, rank: int | None) -> dict[str, Any]:
        text = tokenizer.bytes_of(candidate.id).decode(errors="replace")
        return {"logprob": max(candidate.logprob, _FLOOR), "rank": rank, "decoded_token": text}

    def entries(token: Token) -> dict[int, Any] | None:
        if token.logprob is None:
            return None
        ranked = enumerate(token.alternatives[:alternatives], start=1)
        own = {token.id: entry(Candidate(token.id, token.logprob), None)}
        return own | {candidate.id: entry(candidate, rank) for rank, candidate in ranked}

    return list(map(entries, tokens))
