"""From a `ChatRequest` to what the engine runs: token ids, a grammar and stop settings.

A long conversation or a large schema takes seconds, so a server calls these on a thread.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from lockstep.engine.chat.format import ChatFormat, TextCheck
from lockstep.engine.chat.grammar import ReplyGrammar
from lockstep.engine.chat.output import OutputParser
from lockstep.engine.chat.reasoning import ReasoningStart
from lockstep.engine.chat.request import ChatRequest
from lockstep.engine.errors import RequestError
from lockstep.engine.request import Image, SamplingParams
from lockstep.engine.text.detokenizer import decode
from lockstep.engine.text.rules import grammar_from, grammar_of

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

    @property
    def images(self) -> tuple[Image, ...]:
        return self.request.images.place(self.token_ids) if self.request.images else ()

    def constrain(self, params: SamplingParams) -> SamplingParams:
        """`params`, with the grammar, the format's stop strings, and the markup left visible."""
        bars_grammar = params.min_tokens or params.ignore_eos or params.beam_width > 1
        is_dropped = (bars_grammar or params.grammar) and not self.request.needs_grammar
        settings = {
            "grammar": (not is_dropped and self.grammar) or params.grammar,
            "stop": params.stop + self.chat.stop_strings,
            "shown_control_ids": list(_controls(self.request, self.chat).values()),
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
    if request.image_urls and not request.images:
        raise RequestError("messages: this model takes only text, and no images", "messages")
    return chat.encode(
        [message.for_template() for message in request.messages],
        add_generation_prompt=request.add_generation_prompt is not False and not is_continued,
        continue_final_message=is_continued,
        add_special_tokens=request.add_special_tokens,
        variables=chat.variables(request.reasoning_effort) | request.chat_template_kwargs,
        tools=[tool.for_template() for tool in request.listed_tools],
        check=check_text,
        images=request.images,
    )


def prepare_chat(
    request: ChatRequest,
    chat: ChatFormat,
    check_text: TextCheck | None = None,
    *,
    compile_grammar: Callable[[str], object],
) -> ChatPrompt:
    """The prompt with its grammar, compiled so that a bad one is refused before any reply."""
    if not chat.reasons:
        request = replace(request, separate_reasoning=False, thinking_token_budget=None)
    token_ids = encode_chat(request, chat, check_text)
    start = _reasoning_start(request, chat, token_ids)
    try:
        grammar, unenforced = _grammar(request, chat, start, compile_grammar)
    except RequestError:
        if request.needs_grammar:
            raise
        grammar, unenforced = None, ["tools"]
    return ChatPrompt(request, chat, token_ids, start == "open", grammar, unenforced)


def _reasoning_start(request: ChatRequest, chat: ChatFormat, tokens: list[int]) -> ReasoningStart:
    """Whether the reply may reason, as the end of the rendered prompt shows."""
    is_structured = request.forces_call or request.structured_output
    if not request.needs_parsing or (is_structured and not request.separate_reasoning):
        return "never"
    ending = decode(chat.tokenizer, tokens[-_ENDING_TOKENS:], frozenset()).rstrip()
    if ending.endswith(chat.reasoning.start.rstrip()):
        return "open"
    is_over = ending.endswith(chat.reasoning.end) or request.continue_final_message
    return "never" if is_over and is_structured else "optional"


def _controls(request: ChatRequest, chat: ChatFormat) -> dict[str, int]:
    """The control tokens that the parsers must see."""
    markup = chat.tools.call_format.markup * bool(request.callable_tools)
    markup += chat.reasoning.markup * request.needs_parsing
    controls = chat.tokenizer.control_tokens.items() if markup else ()
    return {spelling: token for spelling, token in controls if spelling in markup}


def _grammar(
    request: ChatRequest,
    chat: ChatFormat,
    start: ReasoningStart,
    compile_grammar: Callable[[str], object],
) -> tuple[str | None, Sequence[str]]:
    """The reply's grammar, and the keywords that it leaves out."""
    content = request.structured_output.rule() if request.structured_output else None
    unenforced = content.unenforced if content and not request.forces_call else ()
    if not (request.callable_tools or request.needs_grammar):
        return None, ()
    if content:  # alone first, so that a fault in it is not blamed on the tools
        compile_grammar(grammar_of(content.text))
    call_format = chat.tools.call_format
    if content and call_format.is_bare and request.callable_tools and not request.forces_call:
        raise RequestError(
            "grammar cannot go with a tool_choice of auto: "
            "this model's calls cannot be told from a structured reply",
            "grammar",
        )
    if content and not request.needs_parsing:
        return grammar_of(content.text), unenforced
    reply = ReplyGrammar(request, call_format, chat.reasoning, _controls(request, chat))
    with grammar_from("tools" if request.callable_tools else "grammar"):
        compile_grammar(grammar := reply.text(content, start))
    return grammar, [*unenforced, *reply.unenforced]
