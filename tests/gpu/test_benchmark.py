from lockstep.cli.bench import gpu_command, workloads
from lockstep.cli.bench.shapes import SHAPES
from lockstep.engine.config import EngineConfig
from lockstep.kernels.layout import Heads


def test_every_figure_is_reported(target, monkeypatch):
    small = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    shape = SHAPES["8b"] | small | {"num_attention_heads": 2, "num_key_value_heads": 1}
    monkeypatch.setattr(workloads, "_PROMPT_IDS", range(64))
    monkeypatch.setattr(gpu_command, "_DECODING", [workloads.Workload("", n, 2, 2) for n in (1, 2)])
    monkeypatch.setattr(gpu_command, "_PREFILL_TOKENS", 20)
    monkeypatch.setattr(gpu_command, "_PREFILL_HEADS", Heads(2, 1, 64, 2))
    monkeypatch.setattr(gpu_command, "_COPY_BYTES", 2**20)

    config = EngineConfig(model="unset", load_format="dummy", **target.settings)
    report = "\n".join(gpu_command.report(config, {"tiny": shape}))
    for figure in ("GB/s", "of the rate of PyTorch's", "of the copy bandwidth", "tiny, batch 2"):
        assert figure in report
