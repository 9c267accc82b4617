"""One request's outputs, as the text that its caller sees."""

from dataclasses import dataclass, field

from lockstep.engine.request import (
    FinishReason,
    Output,
    Request,
    SamplingParams,
    Token,
    joined_versions,
)
from lockstep.engine.text.detokenizer import Detokenizer
from lockstep.engine.text.placed_tokens import PlacedTokens
from lockstep.engine.text.stops import StopFinder
from lockstep.engine.text.tokenizer import Tokenizer


@dataclass
class Delta:
    """What a reply has gained: its text, and the tokens behind that."""

    text: str = ""
    tokens: PlacedTokens = field(default_factory=PlacedTokens)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None  # the stop string or stop id, unless an end token

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.tokens.extend(later.tokens)
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason


class Reply:
    """Detokenises one request's outputs. If a stop string ends it, the caller cancels the rest."""

    def __init__(self, tokenizer: Tokenizer, request: Request) -> None:
        self.request = request
        self.prompt_tokens = PlacedTokens()  # the first, and those that have been scored
        self.generated: list[int] = []
        self.cached_tokens = 0
        self.vector = b""
        self.weight_versions: tuple[str, ...] = ()
        self.logprob = 0.0  # of the generated tokens, if asked for
        params = request.params
        self._tokenizer = tokenizer
        hidden = tokenizer.control_ids if params.skip_special_tokens else frozenset()
        self._skipped = hidden.difference(params.shown_control_ids)
        self._detokenizer = Detokenizer(tokenizer, self._skipped, request.prompt)
        self._stops = StopFinder(params.stop, params.include_stop_str_in_output)
        self._characters = 0

    def add(self, output: Output) -> Delta:
        params = self.request.params
        if output.error and not output.tokens:  # its prompt may be what is wrong
            raise output.error
        if not self.prompt_tokens:
            self.prompt_tokens.append(Token(self.request.prompt[0]))
        for token in output.prompt_tokens:
            self.prompt_tokens.append(token)
        self.cached_tokens, self.vector = output.cached_tokens, output.vector
        self.weight_versions = joined_versions(self.weight_versions, output.weight_versions)
        delta = Delta()
        for count, token in enumerate(output.tokens, start=1):
            self.generated.append(token.id)
            self.logprob += token.logprob or 0
            delta.tokens.append(token, self._characters)
            if output.finish_reason == "stop" and count == len(output.tokens):
                delta.stop_reason = self._stop_reason(token.id)
                if delta.stop_reason is None or not params.include_stop_str_in_output:
                    break
            text = self._detokenizer.add(token.id)
            self._characters += len(text)
            delta.text += self._stops.add(text, may_stop=len(self.generated) > params.min_tokens)
            if self._stops.found:
                delta.finish_reason, delta.stop_reason = "stop", self._stops.found
                return delta
        if output.error:  # only now, since a stop string may have ended the reply before it
            raise output.error
        if output.finish_reason:
            delta.text += self._stops.finish() + self._detokenizer.finish()
            delta.finish_reason = output.finish_reason
        return delta

    def echo(self, typed: str | None) -> Delta:
        """The prompt as text. One that was `typed` shows the control tokens typed in it."""
        skipped = self._skipped
        if typed is not None:
            controls = self._tokenizer.control_tokens.items()
            skipped = frozenset(token for spelling, token in controls if spelling not in typed)
        prompt = self.request.prompt
        scored = len(self.prompt_tokens) == len(prompt)
        detokenizer = Detokenizer(self._tokenizer, skipped)
        pieces, placed, characters = [], PlacedTokens(), 0
        for token in (each for each, _ in self.prompt_tokens) if scored else map(Token, prompt):
            placed.append(token, characters)
            pieces.append(detokenizer.add(token.id))
            characters += len(pieces[-1])
        return Delta("".join(pieces), placed)

    def _stop_reason(self, token: int) -> str | int | None:
        spelling = self._tokenizer.bytes_of(token).decode(errors="replace")
        if spelling in self.request.params.stop:
            return spelling
        return token if token in self.request.params.stop_token_ids else None


def with_control_stops(params: SamplingParams, tokenizer: Tokenizer) -> SamplingParams:
    """`params`, stopping also on each control token that a stop string spells: it has no text."""
    ids = [
        tokenizer.control_tokens[stop] for stop in params.stop if stop in tokenizer.control_tokens
    ]
    return params.model_copy(update={"stop_token_ids": params.stop_token_ids + ids})
