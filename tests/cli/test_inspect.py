import pytest

from lockstep.cli.bench.gpu.shapes import SHAPES, write_shape
from lockstep.cli.main import main
from support.families import WRITERS


def test_it_describes_a_checkpoint_whose_weights_are_absent(tmp_path, capsys):
    (folder := tmp_path / "internlm2-chat").mkdir()
    WRITERS["internlm2"](folder)
    (folder / "model.safetensors").unlink()
    main(["inspect", str(folder), "--tp", "4"])
    facts = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    assert [facts[name].strip() for name in ("family", "format", "chat format", "end tokens")] == [
        "InternLM2",
        "Hugging Face",
        "chatml",
        "2 '</s>', 4 '<|im_end|>'",
    ]
    assert "model.safetensors is missing" in facts["weights"]
    assert [facts[f"rank {rank}"].split()[0] for rank in range(4)] == ["2", "1", "2", "1"]


def test_it_sizes_quantised_weights_and_an_int8_cache(real_model, capsys):
    main(["inspect", str(real_model), "--quantization", "int8"])
    # 134.5 million weights at 8.25 bits; 30 layers of 3 keys and 3 values, at 64 + 4 bytes
    assert "133 MiB of int8 weights" in (line := capsys.readouterr().out.splitlines()[-1])
    assert "12.0 in 8 bits" in line


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return str(write_shape(SHAPES["70b"], tmp_path_factory.mktemp("70b")))


@pytest.mark.parametrize(
    ("flags", "layout"),
    [
        ("--gpus 8x80", "--tp 3 --replicas 2"),
        ("--gpus 2X8X141GiB", "--tp 2 --replicas 8"),
        ("--gpus 4x4x22", "--tp 4 --pp 3 --replicas 1"),
        ("--gpus 2x4x22", "--tp 4 --pp 2 --replicas 1"),
        ("--gpus 2x8x80 --tp 4 --pp 2", "--tp 4 --pp 2 --replicas 2"),
    ],
)
def test_a_layout_is_proposed(large, capsys, flags, layout):
    main(["inspect", large, *flags.split()])
    assert f"layout:      {layout}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--gpus 4x24", "the least that holds the model is --tp 4 --pp 2, on 2 such node"),
        ("--gpus 8x80 --tp 1", "the smallest size that fits is --tp 2"),
        ("--gpus 4x80 --prefill-tp 4", "--prefill-tp 4 does not fit 1 node"),
        ("--gpus many", "--gpus must be like 8x80"),
        ("--pp 81", "at most --pp 80 would fit"),
    ],
)
def test_an_impossible_layout_is_told_what_would_fit(large, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        main(["inspect", large, *flags.split()])
