"""The grammar of a chat's reply: free reasoning, and then text, a structure or calls."""

from collections.abc import Mapping

from lockstep.engine.chat.markup import ANY_TEXT, GrammarWriter
from lockstep.engine.chat.reasoning import ReasoningFormat, ReasoningStart
from lockstep.engine.chat.request import ChatRequest, Tool
from lockstep.engine.chat.tools.arguments import arguments_rule
from lockstep.engine.chat.tools.formats import ToolCallFormat
from lockstep.engine.errors import RequestError
from lockstep.engine.text.rules import (
    Rule,
    grammar_from,
    regex_rule,
    require_within_limit,
    text_rule,
)

_ANY_ARGUMENTS = {"additionalProperties": True}
_NEWLINES = r"/\n{1,2}/?"


class ReplyGrammar:
    """Writes one request's grammar, in the markup that the model was trained on."""

    def __init__(
        self,
        request: ChatRequest,
        call_format: ToolCallFormat,
        reasoning: ReasoningFormat,
        controls: Mapping[str, int],
    ) -> None:
        self.unenforced: list[str] = []  # the paths of the schemas' keywords that it leaves out
        self._request, self._format, self._reasoning = request, call_format, reasoning
        self._writer = GrammarWriter(controls)
        self._arguments: dict[str, str] = {}
        with grammar_from("tools"):
            for name, tool in request.callable_tools.items():
                self._arguments[name], unenforced = self._arguments_of(tool)
                self.unenforced += unenforced
                require_within_limit(self._writer.characters)

    def text(self, content: Rule | None, start: ReasoningStart) -> str:
        """The grammar. `content` is the structure of a reply that is not a call."""
        writer, tags = self._writer, self._reasoning
        if start == "never":
            return writer.grammar(self._answer(content, ANY_TEXT))
        is_free = not (content or self._request.forces_call)
        gap = writer.markup(tags.next_message) or ("" if is_free else _NEWLINES)
        reasoned = f"{self._thought()} {gap} {writer.rule(self._answer(content, ANY_TEXT))}"
        if start == "open":
            return writer.grammar(reasoned)
        begin, text = writer.markup(tags.start), ANY_TEXT
        if not writer.has_control(tags.start):
            begin = regex_rule(tags.start_pattern)
            text = f"{ANY_TEXT} & ~({begin} {ANY_TEXT})"
        return writer.grammar(f"{begin} {reasoned} | {self._answer(content, text)}")

    def _arguments_of(self, tool: Tool) -> Rule:
        """A schema that no grammar can follow is refused only if the caller relies on it."""
        try:
            return arguments_rule(tool, self._format.key_values, self._writer)
        except RequestError:
            if tool.strict or self._request.forces_call:
                raise
        loose = tool.model_copy(update={"parameters": _ANY_ARGUMENTS})
        rule = arguments_rule(loose, self._format.key_values, self._writer)
        return rule._replace(unenforced=(f"{tool.name}#",))

    def _thought(self) -> str:
        """Reasoning and its end tag. Past the budget, the tag is all that may come."""
        writer, end = self._writer, self._reasoning.end
        if (budget := self._request.thinking_token_budget) is None:
            return writer.until(end)
        if writer.has_control(end):
            return writer.until(end, options=f"max_tokens={max(budget, 1)}")
        # At its limit a lexeme counts as whole, unless another goes on. So `cut` outlasts `ended`.
        ended = writer.until(end, options=f"max_tokens={max(budget - 1, 1)}")
        unended = writer.terminal(f"{ANY_TEXT} & ~({ANY_TEXT} {text_rule(end)} {ANY_TEXT})")
        cut = writer.rule(unended, f"[max_tokens={max(budget, 2)}]")
        return f"({ended} | {cut} {text_rule(end)})"

    def _answer(self, content: Rule | None, text: str) -> str:
        """What follows any reasoning. `text` is a terminal for a reply that is free."""
        writer, call_format = self._writer, self._format
        header = writer.markup(self._reasoning.answer_header)
        if self._request.forces_call:
            return self._calls(call_format.opening)
        if content:
            structured = f"{header} {writer.rule(content.text)}"
            return (
                f"{structured} | {self._calls(call_format.opening)}"
                if self._arguments
                else structured
            )
        if not self._arguments:
            return f"{header} {writer.terminal(text)}"
        if header:  # a call is a message of its own
            return f"{header} {writer.terminal(text)} | {self._calls(call_format.opening)}"
        if call_format.is_bare:
            calls = self._calls(call_format.opening)
            marker = call_format.marker
            announced = f"{writer.markup(marker)}? " if writer.has_control(marker) else ""
            free = writer.terminal(f"{text} & ~({self._bare_start()} {ANY_TEXT})")
            return f"{free} | {_NEWLINES} {announced}{calls}"
        calls = self._calls(call_format.opening.removeprefix(call_format.marker))
        return f"{writer.terminal(text)} | {writer.until(call_format.marker, text)} {calls}"

    def _bare_start(self) -> str:
        """How text cannot begin. For a strict tool, that is all that might be read as a call."""
        heads = [self._format.opening + self._format.head_of(name) for name in self._arguments]
        if any(tool.strict for tool in self._request.callable_tools.values()):
            heads = [heads[0][0]]
        return rf"/\s*/ ({' | '.join(map(text_rule, heads))})"

    def _calls(self, opening: str) -> str:
        writer, call_format = self._writer, self._format

        def call_after(markup: str) -> str:
            heads = (writer.markup(markup + call_format.head_of(name)) for name in self._arguments)
            calls = " | ".join(map("{} {}".format, heads, self._arguments.values()))
            return f"{writer.rule(calls)} {writer.markup(call_format.tail)}"

        is_parallel = call_format.is_parallel and self._request.allows_parallel_calls
        more = f"({call_after(call_format.separator)})*" if is_parallel else ""
        return f"{call_after(opening)} {more} {writer.markup(call_format.closing)}"
