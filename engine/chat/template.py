"""A Jinja chat template, and the form in which it takes a conversation without losing a message."""

import re
import secrets
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any

import jinja2
from transformers.utils.chat_template_utils import render_jinja_template

from lockstep.engine.chat.messages import Message
from lockstep.engine.chat.rearrangements import REARRANGEMENTS, with_parts
from lockstep.engine.chat.reasoning import EFFORTS, ReasoningEffort
from lockstep.engine.chat.tools.prompting import SAMPLE_TURNS, Json, ToolPrompting, completed
from lockstep.engine.errors import RequestError

_RENDERER_ARGUMENTS = {"conversations", "messages", "chat_template", "return_assistant_tokens_mask"}
_TEMPLATE_ERRORS = (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError)

# A tag is digits, which no filter or escape changes.
_TAG_EDGE = str(10**11 + secrets.randbelow(10**11))
_TAG = re.compile(f"{_TAG_EDGE}[0-9]{{8}}")

_QUESTION = {"role": "user", "content": "a"}
_SAMPLE_BY_ROLE: dict[str, list[Message]] = {
    "user": [_QUESTION],
    "system": [{"role": "system", "content": "a"}, _QUESTION],
    "assistant": [_QUESTION, {"role": "assistant", "content": "a"}, _QUESTION],
    "tool": SAMPLE_TURNS,
}


class ChatTemplate:
    """One template, probed with samples to learn which roles it reads as lists of parts."""

    def __init__(
        self, source: str, constants: Json, tool_call_parser: str, is_for_tools: bool = False
    ) -> None:
        """`constants` are variables that no caller may set, such as `bos_token`."""
        self.source = source
        self._constants = constants
        self._roles_with_parts: set[str] = set()
        for role, sample in _SAMPLE_BY_ROLE.items():
            if not self._shows(role, sample):
                self._roles_with_parts.add(role)
                if not self._shows(role, sample):
                    self._roles_with_parts.remove(role)
        self.tools = ToolPrompting(self.sample, tool_call_parser, is_for_tools)
        self.effort_variables = cache(self._effort_variables)

    def sample(self, messages: list[Message], tools: list[Json] | None = None) -> str:
        """What the template makes of these very messages, or nothing if it refuses them."""
        with suppress(RequestError):
            return self._render(messages, tools=tools, add_generation_prompt=True)
        return ""

    def render(
        self,
        messages: list[Message],
        tools: list[Json],
        variables: Json,
        escape: Callable[[Any], Any],
        **switches: bool,
    ) -> str:
        """The conversation in the first form that the template takes whole.

        All that the caller wrote goes through `escape`. A trial, with a tag at the end of each text
        and of each call's name, shows what the template leaves out.
        """
        ours = {"tools", *self._constants, *switches, *_RENDERER_ARGUMENTS}
        if taken := sorted(variables.keys() & ours):
            raise RequestError(
                f"chat_template_kwargs cannot set {taken[0]}", "chat_template_kwargs"
            )
        variables, refusals = escape(variables), []
        for form in self._forms(messages, tools):
            turns, listed = map(escape, form)
            render = partial(self._render, tools=listed or None, **switches, **variables)
            try:
                if lost := _first_lost(turns, render):
                    raise RequestError(
                        f"the chat template leaves out a message whose role is {lost['role']}",
                        "messages",
                    )
                return render(turns)
            except RequestError as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _effort_variables(
        self, effort: ReasoningEffort, levels: tuple[ReasoningEffort, ...]
    ) -> Json:
        """With the nearest of `levels` that the template takes, or of two, the higher."""
        switches = dict.fromkeys(["enable_thinking", "thinking"], effort != "none")
        asked = EFFORTS.index(effort) + 0.1
        fitting = (level for level in levels if level != "none" or effort == "none")
        for level in sorted(fitting, key=lambda it: abs(EFFORTS.index(it) - asked)):
            with suppress(RequestError):
                self._render([_QUESTION], reasoning_effort=level, **switches)
                return switches | {"reasoning_effort": level}
        return switches

    def _forms(
        self, messages: list[Message], tools: list[Json]
    ) -> Iterator[tuple[list[Message], list[Json]]]:
        """From the conversation as it was sent, to one with calls and results as plain text."""
        tried = []
        for history in (messages, self.tools.as_plain_turns(messages)):
            turns, listed = self.tools.arrange(history, tools)
            if turns in tried:
                return
            tried.append(turns)
            yield turns, listed
            if (filled := list(map(completed, listed))) != listed:
                yield turns, filled
            for rearrange in REARRANGEMENTS:
                if (changed := rearrange(turns)) != turns:
                    yield (turns := changed), filled

    def _render(self, messages: list[Message], /, **variables: Any) -> str:
        try:
            rendered: Any = render_jinja_template(
                [
                    with_parts(
                        list(map(_with_every_reasoning_key, messages)), self._roles_with_parts
                    )
                ],
                chat_template=self.source,
                **self._constants,
                **variables,
            )
        except _TEMPLATE_ERRORS as error:
            raise RequestError(
                f"the chat template refused the messages: {error}", "messages"
            ) from error
        return str(rendered[0][0])

    def _shows(self, role: str, sample: list[Message]) -> bool:
        tagged = [each | {"content": _tag(0)} if each["role"] == role else each for each in sample]
        return _tag(0) in self.sample(tagged)


def _with_every_reasoning_key(message: Message) -> Message:
    if not (reasoning := message.get("reasoning_content")):
        return message
    return message | {"reasoning": reasoning, "thinking": reasoning}


def _first_lost(messages: list[Message], render: Callable[[list[Message]], str]) -> Message | None:
    """The first message whose text or call the rendered prompt would not show."""
    owners: dict[str, Message] = {}

    def tagged(text: str, owner: Message) -> str:
        owners[tag := _tag(len(owners))] = owner
        return text + tag

    trial = []
    for message in messages:
        copy = dict(message)
        if message["content"].strip():
            copy["content"] = tagged(message["content"], message)
        if calls := message.get("tool_calls"):
            copy["tool_calls"] = [
                call
                | {
                    "function": call["function"]
                    | {"name": tagged(call["function"]["name"], message)}
                }
                for call in calls
            ]
        trial.append(copy)
    shown = set(_TAG.findall(render(trial)))
    return next((owner for tag, owner in owners.items() if tag not in shown), None)


def _tag(number: int) -> str:
    return f"{_TAG_EDGE}{number:08}"
