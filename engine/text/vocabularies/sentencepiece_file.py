"""A bare SentencePiece `tokenizer.model`."""

from collections.abc import Collection, Sequence

from sentencepiece import SentencePieceProcessor

from lockstep.engine.text.conventions import TURN_ENDS, TURN_STARTS, Conventions
from lockstep.engine.text.tokenizer_config import TokenizerConfig
from lockstep.engine.text.vocabularies.vocabulary import Part, Vocabulary, sentencepiece_bytes


class SentencePieceVocabulary(Vocabulary):
    def __init__(self, model: bytes, config: TokenizerConfig, conventions: Conventions) -> None:
        self._processor = processor = SentencePieceProcessor(model_proto=model)
        everything = range(len(processor))
        self._pieces: list[str] = [*processor.id_to_piece(list(everything)), *conventions.appended]
        for (
            token,
            added,
        ) in config.added_tokens_decoder.items():  # these rename pieces, or follow them
            self._pieces += [""] * (token + 1 - len(self._pieces))
            self._pieces[token] = added.content
        self._id_of = {piece: token for token, piece in enumerate(self._pieces) if piece}
        self.size = len(self._pieces)

        markers = (*conventions.appended, *conventions.controls, *TURN_STARTS, *TURN_ENDS)
        self.special = {
            token
            for token in everything
            if processor.is_control(token) or processor.is_unknown(token)
        }
        self.special |= {self._id_of[marker] for marker in markers if marker in self._id_of}
        self.special |= {
            token for token, added in config.added_tokens_decoder.items() if added.special
        }
        self.special |= {token for token in conventions.named_ids.values() if token < self.size}
        self.added = {
            self._pieces[token]: token
            for token in self.special | config.added_tokens_decoder.keys()
            if self._pieces[token] not in conventions.never_matched
        }

        self.beginning, self.end = processor.bos_id(), processor.eos_id()
        if conventions.prefix is not None:
            self.prefix = [self._id_of[spelling] for spelling in conventions.prefix]
        else:
            self.prefix = [self.beginning] if config.add_bos_token and self.beginning >= 0 else []
        self.drops_first_space = processor.encode("a", out_type=str)[0].startswith("▁")

    def id_of(self, spelling: str) -> int | None:
        return self._id_of.get(spelling)

    def token_bytes(self) -> list[bytes]:
        return list(map(sentencepiece_bytes, self._pieces))

    def encode_parts(self, parts: Sequence[Part], guarded: Collection[str]) -> list[int]:
        """Each text is encoded by itself, first space and all, as the models' own code does."""
        banned = {self.added[spelling] for spelling in guarded} - {self._processor.unk_id()}
        tokens: list[int] = []
        for part in parts:
            if isinstance(part, int):
                tokens.append(part)
                continue
            for token in self._processor.encode(part):
                tokens += self._letter_by_letter(token) if token in banned else [token]
        return tokens

    def _letter_by_letter(self, token: int) -> list[int]:
        """SentencePiece always matches a user-defined piece, and cannot be told not to."""
        tokens = []
        for letter in self._processor.id_to_piece(token):
            pieces = (
                [letter]
                if letter in self._id_of
                else [f"<0x{byte:02X}>" for byte in letter.encode()]
            )
            tokens += self._processor.piece_to_id(pieces)
        return tokens
