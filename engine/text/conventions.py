"""What a family's own code knows about its tokens, and its files do not say."""

from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class Conventions:
    """A family's token rules, by spelling. A `tokenizer.json` already holds the first group."""

    prefix: tuple[str, ...] | None = None  # starts every prompt; None is the beginning token
    appended: tuple[str, ...] = ()  # control tokens whose ids follow the vocabulary's
    controls: tuple[str, ...] = ()  # ordinary pieces that act as control tokens
    never_matched: tuple[str, ...] = ()  # control tokens that are also words
    named_ids: dict[str, int] = field(default_factory=dict)  # control tokens, for the chat format
    shown_as: dict[str, str] = field(default_factory=dict)

    ends: tuple[str, ...] = ()
    chat_format: str | None = None  # for a checkpoint with no template; None goes by its tokens
    overrides_template: bool = False  # the checkpoint's template does not give the trained ids


TURN_STARTS = ("<|im_start|>", "<start_of_turn>")
TURN_ENDS = ("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<eoa>", "<|EOT|>")
