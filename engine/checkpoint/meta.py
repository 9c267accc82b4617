"""Meta's original layout: params.json, and a `consolidated.NN.pth` for each training rank."""

from pathlib import Path
from typing import TYPE_CHECKING

from lockstep.engine.checkpoint.format import Format, parse
from lockstep.engine.checkpoint.locate import locate_tokenizer
from lockstep.engine.checkpoint.weight_names import META_SHARDS
from lockstep.engine.errors import StartupError
from lockstep.engine.families.family import Family
from lockstep.engine.families.meta import MetaLlama
from lockstep.engine.files import read_json, require_file
from lockstep.engine.text.conventions import Conventions
from lockstep.engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from lockstep.engine.checkpoint.tensors import Pieces


class Meta(Format):
    name = "Meta"

    @property
    def tokenizer_folders(self) -> list[Path]:
        return [self.folder, self.folder.parent]

    def family(self, tokenizer: str | None) -> Family:
        params = read_json(path := self.folder / "params.json")
        if params.get("vocab_size", -1) == -1:
            file = locate_tokenizer(tokenizer, self.tokenizer_folders)
            params["vocab_size"] = Tokenizer.load(file, Conventions()).token_count
        return parse(MetaLlama, params, path)

    def weight_files(self) -> list[Path]:
        count = max(1, len(list(self.folder.glob(META_SHARDS))))
        return [require_file(self.folder / f"consolidated.{n:02}.pth") for n in range(count)]

    def tensors(self) -> "dict[str, Pieces]":
        from lockstep.engine.checkpoint.pickles import load_pickle, tensors_in
        from lockstep.engine.checkpoint.tensors import Pieces

        shards = {path: tensors_in(load_pickle(path)) for path in self.weight_files()}
        hidden_size = read_json(self.folder / "params.json")["dim"]
        tensors = {}
        for name in next(iter(shards.values())):
            if lacking := [path for path, shard in shards.items() if name not in shard]:
                raise StartupError(f"{lacking[0]} lacks the tensor {name}")
            pieces = [shard[name] for shard in shards.values()]
            # Llama 2 cuts its embedding by columns, and Llama 3 by rows.
            is_narrow = name == "tok_embeddings.weight" and pieces[0].shape[1] != hidden_size
            by_columns = is_narrow or name.endswith((".wo.weight", ".w2.weight"))
            pieces = pieces[:1] if pieces[0].dim() == 1 else pieces  # every shard has the vectors
            tensors[name] = Pieces(self.folder, pieces.copy, axis=int(by_columns))
        return tensors
