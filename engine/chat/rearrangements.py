"""Other ways to put a conversation, for a chat template that refuses it or leaves a part out.

OpenAI takes messages in any order. Each function here keeps every text, in its order.
"""

import re
from collections.abc import Collection
from itertools import groupby

from lockstep.engine.chat.messages import IMAGE_MARK, Message


def with_runs_joined(messages: list[Message]) -> list[Message]:
    """One message for each run of a speaker's. Calls and their results stay apart."""
    joined: list[Message] = []
    for role, run in groupby(messages, lambda each: not each.get("tool_calls") and each["role"]):
        if role in ("system", "user", "assistant"):
            turns = list(run)
            texts = (turn["content"] for turn in turns if turn["content"])
            joined.append(turns[-1] | {"content": "\n\n".join(texts)})
        else:
            joined += run
    return joined


def without_empty_replies(messages: list[Message]) -> list[Message]:
    """The last message stays, since it may be the one to continue."""
    spoken = [
        each
        for each in messages[:-1]
        if each["role"] != "assistant" or each["content"] or each.get("tool_calls")
    ]
    return with_runs_joined([*spoken, messages[-1]])


def with_one_system_message(messages: list[Message]) -> list[Message]:
    """Only the first message may be the system's. The user says what a later one did."""
    return messages[:1] + without_system_messages(messages[1:])


def without_system_messages(messages: list[Message]) -> list[Message]:
    return with_runs_joined(
        [each | {"role": "user"} if each["role"] == "system" else each for each in messages]
    )


def with_blank_turns(messages: list[Message]) -> list[Message]:
    """The user speaks before the assistant first does, and the assistant answers each result."""
    filled: list[Message] = []
    for message in messages:
        before = filled[-1]["role"] if filled else "system"
        if (before, message["role"]) == ("system", "assistant"):
            filled.append({"role": "user", "content": ""})
        elif (before, message["role"]) == ("tool", "user"):
            filled.append({"role": "assistant", "content": ""})
        filled.append(message)
    return filled


def with_text_before_calls(messages: list[Message]) -> list[Message]:
    """Many templates print a message's calls or its text, but not both."""
    apart: list[Message] = []
    for message in messages:
        if message.get("tool_calls") and message["content"]:
            apart.append({"role": message["role"], "content": message["content"]})
            message = message | {"content": ""}
        apart.append(message)
    return apart


def with_parts(messages: list[Message], roles: Collection[str]) -> list[Message]:
    """The content of these roles' messages, and any that has a picture, as a list of parts."""
    return [
        each | {"content": _parts(each["content"])}
        if each["role"] in roles or IMAGE_MARK in each["content"]
        else each
        for each in messages
    ]


def _parts(content: str) -> list[dict[str, str]]:
    pieces = filter(None, re.split(f"({IMAGE_MARK})", content)) if content else [""]
    return [
        {"type": "image"} if it == IMAGE_MARK else {"type": "text", "text": it} for it in pieces
    ]


# From the least change to the greatest. Each is made on top of those before it.
REARRANGEMENTS = (
    with_runs_joined,
    without_empty_replies,
    with_one_system_message,
    with_blank_turns,
    with_text_before_calls,
    without_system_messages,
)
