import codecs

import pytest
import torch

from lockstep.cli.main import main
from support.models import CORPUS, library_tokenizer_in, oracle_logprobs

TEXT = "\n".join(CORPUS[:3])


def measure(capsys, model, path, *flags):
    main(["perplexity", str(model), "--text", str(path), "--device", "cpu", *flags])
    return capsys.readouterr().out


def test_it_agrees_with_transformers_however_the_file_is_saved(tiny_model, tmp_path, capsys):
    (path := tmp_path / "text").write_text(TEXT)
    line = measure(capsys, tiny_model, path, "--window", "21")
    beginning, *tokens = library_tokenizer_in(tiny_model).encode(TEXT).ids
    windows = [tokens[start : start + 20] for start in range(0, len(tokens), 20)]
    logprobs = torch.cat(
        [
            oracle_logprobs(tiny_model, [beginning, *each])[range(len(each)), each]
            for each in windows
        ]
    )
    assert float(line.split()[1]) == pytest.approx(float((-logprobs.mean()).exp()), rel=1e-4)
    assert f"over {len(tokens)} tokens" in line

    path.write_bytes(codecs.BOM_UTF8 + f"{TEXT}\n\n".replace("\n", "\r\n").encode())
    assert measure(capsys, tiny_model, path, "--window", "21") == line


@pytest.mark.parametrize(
    ("content", "flags", "cause"),
    [
        (b"\n", [], "too short"),
        (b"\xff\xfe", [], "cannot read"),
        (b"tea", ["--window", "1"], "--window must be more than 1"),
        (b"tea", ["--tp", "0"], "--tensor-parallel-size"),
        (b"tea " * 99, ["--max-model-len", "16"], "context length is 16"),
    ],
)
def test_a_mistake_is_one_line(tiny_model, tmp_path, capsys, content, flags, cause):
    (path := tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        measure(capsys, tiny_model, path, *flags)
