"""A chat's reply as it streams: reasoning, content and tool calls."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from lockstep.engine.chat.format import ChatFormat
from lockstep.engine.chat.reasoning import HeaderFilter, ReasoningParser
from lockstep.engine.chat.request import ChatRequest
from lockstep.engine.chat.tools.parser import ToolCallDelta, ToolParser
from lockstep.engine.request import FinishReason
from lockstep.engine.text.reply import Delta

ChatFinishReason = FinishReason | Literal["tool_calls"]


class ChatDelta(NamedTuple):
    """What a reply has gained. It ends with `tool_calls` if it stops after a whole call."""

    reasoning: str
    content: str
    tool_calls: Sequence[ToolCallDelta]
    finish_reason: ChatFinishReason | None


class OutputParser:
    """Parses one reply. Joined, its deltas are the same however the reply's text was cut.

    Calls are looked for only after the reasoning, so one that is drafted there is no call. With
    neither tools nor `separate_reasoning`, text passes straight through, and none is held back.
    """

    def __init__(self, request: ChatRequest, chat: ChatFormat, is_reasoning_open: bool) -> None:
        self.reasoning_tokens = 0  # with its tags
        self._request = request
        self._unsure = 0  # tokens that may prove to be part of the start tag
        self._reasoning: ReasoningParser | None = None
        self._tools: ToolParser | None = None
        self._headers: HeaderFilter | None = None
        if tools := request.callable_tools:
            schemas = {name: tool.parameters or {} for name, tool in tools.items()}
            self._tools = ToolParser(chat.tools.call_format, schemas)
        if request.needs_parsing:
            self._headers = HeaderFilter(chat.reasoning) if chat.reasoning.headers else None
            keeps_tags = not request.separate_reasoning
            self._reasoning = ReasoningParser(chat.reasoning, is_reasoning_open, keeps_tags)

    def add(self, delta: Delta) -> ChatDelta:
        reasoning, content, is_last = "", delta.text, delta.finish_reason is not None
        calls: Sequence[ToolCallDelta] = ()
        finish_reason: ChatFinishReason | None = delta.finish_reason
        if self._reasoning:
            reasoning, content = self._reasoning.add(content, is_last)
            self._count(delta.tokens.offsets, self._reasoning.extent)
        if self._tools:
            is_cut = finish_reason != "stop" or isinstance(delta.stop_reason, str)
            content, calls = self._tools.add(content, is_last, is_cut)
            if not self._request.parallel_tool_calls:  # with no grammar, a model may write more
                calls = [call for call in calls if call.index == 0]
            if finish_reason == "stop" and self._tools.has_whole_calls:
                finish_reason = "tool_calls"
        if self._headers:
            content = self._headers.add(content, is_last)
        if not self._request.separate_reasoning:
            reasoning, content = "", reasoning + content
        if self._request.forces_call:
            content = ""  # it can only be the markup of a call that was cut short
        return ChatDelta(reasoning, content, calls, finish_reason)

    def _count(self, offsets: Iterable[int], extent: float | None) -> None:
        if extent is None:
            self._unsure += sum(1 for _ in offsets)
        elif extent and self._request.separate_reasoning:
            self.reasoning_tokens += self._unsure + sum(offset < extent for offset in offsets)
            self._unsure = 0
