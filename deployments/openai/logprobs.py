"""Log-probabilities in the two shapes that OpenAI gives them."""

from typing import Any

from lockstep.engine.request import Candidate, Token
from lockstep.engine.text.reply import PlacedToken
from lockstep.engine.text.tokenizer import Tokenizer

_FLOOR = -9999.0  # JSON has no infinity


def completion_logprobs(tokens: list[PlacedToken], tokenizer: Tokenizer) -> dict[str, Any]:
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
        for candidate in (*token.alternatives, Candidate(token.id, token.logprob)):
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
