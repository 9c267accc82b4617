"""The GPU benchmark's workloads and arithmetic. Its engines run here on the CPU's kernels."""

import json
import sys
from pathlib import Path

import pytest

from lockstep.cli.bench.gpu import figures
from lockstep.cli.bench.gpu.benchmark import Benchmark
from lockstep.cli.bench.gpu.card import Bench
from lockstep.cli.bench.gpu.contenders import LOCKSTEP, TRANSFORMERS, Contender
from lockstep.cli.bench.gpu.driver import drive
from lockstep.cli.bench.gpu.shapes import SHAPES
from lockstep.cli.bench.gpu.workloads import WORKLOADS, Workload
from lockstep.cli.main import main
from lockstep.engine.errors import LockstepError
from lockstep.engine.families.llama import Llama, Mixtral
from support.gpu_sizes import BENCHMARK, ENGINE, SMALL_WORKLOADS

LLAMA_8B = Llama(**SHAPES["8b"]).spec()
LAYERS_8B, HEAD_8B = 32 * 218_103_808, 128_256 * 4096  # parameters in matrices


def test_a_decode_step_reads_the_weights_and_the_cache_once():
    step = WORKLOADS["decode-1"].step(LLAMA_8B, [[0.5 + 0.006 * n for n in range(128)]])
    assert (step.seconds, step.tokens) == (pytest.approx(0.006), 1)
    assert step.read_bytes == 2 * (LAYERS_8B + HEAD_8B) + 192 * 131_072


def test_a_prefill_multiplies_each_token_by_the_layers_and_by_the_keys_before_it():
    step = WORKLOADS["prefill"].step(LLAMA_8B, [[0.1]])
    attention = 32 * 2 * 4096 * (4096 * 4097 // 2)
    assert (step.seconds, step.tokens) == (0.1, 4096)
    assert step.flops == 2 * (4096 * LAYERS_8B + HEAD_8B + attention)


def test_one_token_reads_only_its_own_experts_and_a_crowd_reads_all():
    spec, times = Mixtral(**SHAPES["moe-128"]).spec(), [[1.0, 2.0]]
    dense = Mixtral(**SHAPES["moe-128"] | {"num_local_experts": 1, "num_experts_per_tok": 1}).spec()
    for streams, experts in (1, 8), (256, 128):
        workload = Workload(streams, output_tokens=2)
        ours, theirs = (workload.step(each, times * streams).read_bytes for each in (spec, dense))
        assert ours - theirs == pytest.approx(2 * 12 * 3 * 2048 * 768 * (experts - 1))


def test_only_the_time_in_which_all_streams_run_is_counted():
    workload = Workload(streams=2, output_tokens=4, arriving_tokens=100)
    early, late = [1.0, 9.0, 11.0, 13.0], [9.0, 11.0, 13.0, 14.0]
    quiet, busy = (workload.step(LLAMA_8B, [early, late, [arrival]]) for arrival in (2.0, 11.0))
    assert quiet.seconds == busy.seconds == 2
    assert busy.flops - quiet.flops == pytest.approx(
        100 * LAYERS_8B, rel=0.01
    )  # in one step of two
    with pytest.raises(LockstepError, match="never ran together"):
        workload.step(LLAMA_8B, [early, [20.0, 21.0, 22.0, 23.0]])


def test_prompts_arrive_by_the_slowest_stream_s_progress():
    job, sent, running = Workload(2, 3, 12, arriving_tokens=5).job(99), [], {}

    def submit(due):
        sent.append((due, running.get(1)))
        running.update({number: job[number]["max_tokens"] for number in due})

    def wait():
        live = [number for number, left in running.items() if left]
        running.update({number: running[number] - 1 for number in live})
        return [(number, 1, not running[number]) for number in live]

    assert list(map(len, drive(job, submit, wait))) == [12, 12, 1, 1]
    assert sent == [([0, 1], None), ([2], 11), ([3], 7)]


@pytest.mark.cluster
def test_every_engine_gets_its_figures_and_one_that_cannot_start_hides_none(monkeypatch):
    monkeypatch.setattr(Bench, "card", lambda *_: figures.Card("a card", 1e9, 1e11))
    config = ENGINE.model_copy(update={"kernels": "auto", "dtype": "float32"})
    broken = Contender("broken", [sys.executable, "-c", "exit('no such engine')"])
    benchmark = Benchmark(config, workloads=SMALL_WORKLOADS, **BENCHMARK | {"kernel_rows": ()})
    findings = list(benchmark.run([LOCKSTEP, broken, TRANSFORMERS]))

    report = json.loads(json.dumps(figures.as_json(findings)))
    (failure,) = report["failures"]
    assert (failure["engine"], "no such engine" in failure["error"]) == ("broken", True)
    even = [name for name in WORKLOADS if name.startswith(("decode", "prefill", "top-p"))]
    timed = [(each["engine"], each["workload"]) for each in report["engines"]]
    assert timed == [
        *(("Lockstep", name) for name in WORKLOADS),
        *(("transformers", name) for name in even),
    ]

    ours, theirs = (each for each in report["engines"] if each["workload"] == "decode-1")
    weights = 64 * (128 + 64 + 3 * 64 + 320)
    for each in (ours, theirs):
        assert each["tokens_per_s"] == pytest.approx(1 / each["step_seconds"])
        read_bytes = each["share_of_bandwidth"] * 1e9 * each["step_seconds"]
        assert read_bytes == pytest.approx(2 * (weights + 64 * 6))
    (row,) = (
        line
        for line in figures.as_text(findings).splitlines()
        if "decode-1 " in line and "transf" in line
    )
    assert row.split()[-1] == f"{theirs['step_seconds'] / ours['step_seconds']:.2f}x"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "PyTorch sees none"),
        (["--transformers", "--tp", "2"], "needs --tp 1"),
        (["--vllm", str(Path(__file__).parent)], "not a virtual environment that holds vllm"),
    ],
)
def test_a_mistake_is_named_before_anything_runs(monkeypatch, flags, cause):
    monkeypatch.setattr("lockstep.cli.bench.gpu.command.count_gpus", lambda: 0)
    with pytest.raises(SystemExit, match=cause):
        main(["bench-gpu", *flags])
