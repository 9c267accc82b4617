"""A bare SentencePiece `tokenizer.model`, read by SentencePiece itself.

transformers would convert it. That fails unless protobuf is as new as SentencePiece's generated
code, and its Llama class ranks the merges wrongly, which changes the ids of indented text.
"""

from collections.abc import Collection, Sequence

from sentencepiece import SentencePieceProcessor

from lockstep.engine.text.conventions import TURN_ENDS, TURN_STARTS, Conventions
from lockstep.engine.text.tokenizer_config import TokenizerConfig
from lockstep.engine.text.vocabularies.vocabulary import Part, Vocabulary, sentencepiece_bytes

# A protobuf message merges with what follows it: `normalizer_spec { add_dummy_prefix: false }`.
_NO_FIRST_SPACE = b"\x1a\x02\x18\x00"


class SentencePieceVocabulary(Vocabulary):
    def __init__(self, model: bytes, config: TokenizerConfig, conventions: Conventions) -> None:
        spaceless = model + _NO_FIRST_SPACE
        self._processor = processor = SentencePieceProcessor(
            model_proto=spaceless if config.add_prefix_space is False else model
        )
        self._spaceless = (
            SentencePieceProcessor(model_proto=spaceless) if config.legacy is False else None
        )
        stated = config.added_tokens_decoder
        self._strips_before = {token for token, added in stated.items() if added.lstrip}
        self._strips_after = {token for token, added in stated.items() if added.rstrip}
        everything = range(len(processor))
        self._pieces: list[str] = [*processor.id_to_piece(list(everything)), *conventions.appended]
        for token, added in stated.items():  # these rename pieces, or follow them
            self._pieces += [""] * (token + 1 - len(self._pieces))
            self._pieces[token] = added.content
        known = set(self._pieces)
        self._pieces += (each for each in dict.fromkeys(config.special_tokens) if each not in known)
        self._id_of = {piece: token for token, piece in enumerate(self._pieces) if piece}
        self.size = len(self._pieces)

        markers = (*conventions.appended, *conventions.controls, *TURN_STARTS, *TURN_ENDS)
        self.special = {
            token
            for token in everything
            if processor.is_control(token) or processor.is_unknown(token)
        }
        self.special |= {self._id_of[marker] for marker in markers if marker in self._id_of}
        self.special |= {self._id_of[spelling] for spelling in config.special_tokens}
        self.special |= {token for token, added in stated.items() if added.special}
        self.special |= {token for token in conventions.named_ids.values() if token < self.size}
        self.added = {
            self._pieces[token]: token
            for token in self.special | stated.keys()
            if self._pieces[token] not in conventions.never_matched
        }

        self.beginning = self._id_of.get(config.bos_token or "", processor.bos_id())
        self.end = self._id_of.get(config.eos_token or "", processor.eos_id())
        if conventions.prefix is not None:
            self.prefix = [self._id_of[spelling] for spelling in conventions.prefix]
        else:
            self.prefix = [self.beginning] if config.add_bos_token and self.beginning >= 0 else []
            self.suffix = [self.end] if config.add_eos_token and self.end >= 0 else []
        self.drops_first_space = processor.encode("a", out_type=str)[0].startswith("▁")

    def id_of(self, spelling: str) -> int | None:
        return self._id_of.get(spelling)

    def token_bytes(self) -> list[bytes]:
        return list(map(sentencepiece_bytes, self._pieces))

    def encode_parts(self, parts: Sequence[Part], guarded: Collection[str]) -> list[int]:
        banned = {self.added[spelling] for spelling in guarded} - {self._processor.unk_id()}
        parts = self._split_at_added(parts, guarded)
        tokens: list[int] = []
        for before, part, after in zip([None, *parts], parts, [*parts[1:], None], strict=False):
            if isinstance(part, int):
                tokens.append(part)
                continue
            part = part.lstrip() if before in self._strips_after else part
            part = part.rstrip() if after in self._strips_before else part
            for token in self._encode(part, is_first=before is None):
                tokens += self._letter_by_letter(token) if token in banned else [token]
        return tokens

    def _encode(self, text: str, is_first: bool) -> list[int]:
        """Encode one text, with a first space, as the models' own code does.

        If `legacy` is false, only the first text gets one, if it has none. The call for a batch
        releases the GIL.
        """
        needs_space = is_first and not text.startswith((" ", "▁"))
        processor = self._processor if self._spaceless is None or needs_space else self._spaceless
        return list(processor.encode([text], num_threads=1)[0])

    def _letter_by_letter(self, token: int) -> list[int]:
        """Spell out a user-defined piece, which SentencePiece cannot be told not to match."""
        tokens = []
        for letter in self._processor.id_to_piece(token):
            pieces = (
                [letter]
                if letter in self._id_of
                else [f"<0x{byte:02X}>" for byte in letter.encode()]
            )
            tokens += self._processor.piece_to_id(pieces)
        return tokens
