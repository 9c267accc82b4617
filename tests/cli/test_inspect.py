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
    # 134.5 million weights at 8.5 bits; 30 layers of 3 keys and 3 values, at 64 + 4 bytes
    assert "136 MiB of int8 weights" in (line := capsys.readouterr().out.splitlines()[-1])
    assert "12.0 in 8 bits" in line
