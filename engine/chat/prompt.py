"""From a `ChatRequest` to what the engine runs: token ids, a grammar and stop settings.

A long conversation or a large schema takes seconds, so a server calls these on a thread.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from lockstep.engine.chat.format import ChatFormat, TextCheck
from lockstep.engine.chat.output import OutputParser
from lockstep.engine.chat.request import ChatRequest
from lockstep.engine.chat.tools.grammar import CallGrammar, argument_rules
from lockstep.engine.errors import RequestError
from lockstep.engine.request import SamplingParams
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.rules import Rule, grammar_from, grammar_of

_ENDING_TOKENS = 16  # enough to hold a start tag and the white space after it


@dataclass(frozen=True)
class ChatPrompt:
    """A chat request, made ready for one model."""

    request: ChatRequest
    chat: ChatFormat
    token_ids: list[int]
    is_reasoning_open: bool  # whether the reply goes on with reasoning that the prompt began
    grammar: str | None
    unenforced: Sequence[str]  # the paths of the schemas' keywords that the grammar leaves out

    def constrain(self, params: SamplingParams) -> SamplingParams:
        """`params`, with the grammar, the format's stop strings, and the markup left visible."""
        markup = ""
        if self.request.callable_tools:
            markup += self.chat.tools.call_format.marker + self.chat.tools.call_format.closing
        if self.request.separate_reasoning:
            markup += self.chat.reasoning.start + self.chat.reasoning.end
        controls = self.chat.tokenizer.control_tokens.items() if markup else ()
        settings = {
            "grammar": self.grammar or params.grammar,
            "stop": params.stop + self.chat.stop_strings,
            "shown_control_ids": [token for spelling, token in controls if spelling in markup],
        }
        return params.model_copy(update=settings)

    def parser(self) -> OutputParser:
        """A parser for one reply."""
        return OutputParser(self.request, self.chat, self.is_reasoning_open)


def encode_chat(
    request: ChatRequest, chat: ChatFormat, check_text: TextCheck | None = None
) -> list[int]:
    """The prompt's token ids alone. No schema is read."""
    is_continued = request.continue_final_message
    return chat.encode(
        [message.for_template() for message in request.messages],
        add_generation_prompt=request.add_generation_prompt is not False and not is_continued,
        continue_final_message=is_continued,
        add_special_tokens=request.add_special_tokens,
        variables=request.chat_template_kwargs,
        tools=[tool.for_template() for tool in request.listed_tools],
        check=check_text,
    )


def prepare_chat(
    request: ChatRequest,
    chat: ChatFormat,
    check_text: TextCheck | None = None,
    *,
    compile_grammar: Callable[[str], object],
) -> ChatPrompt:
    """The prompt with its grammar, compiled so that a bad one is refused before any reply."""
    token_ids = encode_chat(request, chat, check_text)
    is_reasoning_open = request.needs_parsing and _opens_reasoning(request, chat, token_ids)

    grammar: str | None = None
    unenforced: Sequence[str] = ()
    if content := request.structured_output.rule() if request.structured_output else None:
        grammar, unenforced = grammar_of(content.text), content.unenforced
        compile_grammar(grammar)
    if request.callable_tools:
        grammar, unenforced = _tool_grammar(request, chat, content, is_reasoning_open)
        if grammar:
            with grammar_from("tools"):
                compile_grammar(grammar)
    return ChatPrompt(request, chat, token_ids, is_reasoning_open, grammar, unenforced)


def _opens_reasoning(request: ChatRequest, chat: ChatFormat, token_ids: list[int]) -> bool:
    """Whether the template ended on the start tag, and the reply is free to go on from there."""
    if request.forces_call or request.structured_output:  # the grammar holds from the first token
        return False
    ending = decode(chat.tokenizer, token_ids[-_ENDING_TOKENS:], frozenset())
    return ending.rstrip().endswith(chat.reasoning.start)


def _tool_grammar(
    request: ChatRequest, chat: ChatFormat, content: Rule | None, is_reasoning_open: bool
) -> tuple[str | None, Sequence[str]]:
    """The grammar of a reply that may hold calls, and the keywords that it leaves out."""
    tools = request.callable_tools.values()
    with grammar_from("tools"):
        rules = argument_rules(tools, request.forces_call)
    unenforced = [path for rule in rules.values() for path in rule.unenforced]
    calls = CallGrammar(
        chat.tools.call_format,
        chat.tokenizer.control_tokens,
        {name: rule.text for name, rule in rules.items()},
        request.allows_parallel_calls,
    )
    if request.forces_call:
        return calls.only_calls(), unenforced
    if content and chat.tools.call_format.is_bare:
        raise RequestError(
            "grammar cannot go with a tool_choice of auto: "
            "this model's calls cannot be told from a structured reply",
            "grammar",
        )
    if content:
        return calls.calls_or(content.text), [*content.unenforced, *unenforced]
    if any(tool.strict for tool in tools):
        return calls.text_then_calls(chat.reasoning, is_reasoning_open), unenforced
    return None, ()
