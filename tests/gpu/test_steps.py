"""What a step launches, copies and sends, traced at real sizes on meta tensors."""

from array import array
from dataclasses import replace

import pytest
from torch.utils._python_dispatch import TorchDispatchMode

from lockstep.engine.distributed import torch_group as distributed
from lockstep.engine.distributed.channel import Channel
from lockstep.engine.scheduling.step import Chunk, Draft, Span, Step
from lockstep.engine.text.grammars import regex_grammar
from lockstep.engine.worker.commands import ExecuteModel
from lockstep.engine.worker.executor import Executor
from support.engines import request
from support.tracing import A, Trace, TracedEngine

pytestmark = pytest.mark.triton

VOCABULARY = 128_256


@pytest.fixture(scope="module")
def engine():
    return TracedEngine("8b", layers=2, prompt_lookup=True)


def chunk(slot, past, count=1, admitted=False, **settings):
    """`count` tokens after `past`, of a request whose prompt ends with its first step."""
    known = past + count if admitted else past
    asked = request([A] * known, **settings)
    tokens = array("i", asked.prompt) if admitted else None
    return Chunk(asked, Span(slot, past, past + count), tokens, range(0), samples=True)


def mixed(sequences, prompt=0):
    decoding = [chunk(slot, 8000 if slot == 0 else 100) for slot in range(sequences)]
    return decoding + [chunk(sequences, 0, prompt)] * bool(prompt)


def attention_launches(trace):
    """Whether each splits."""
    attends = [each for each in trace.launches if each.kernel.__name__ == "attend"]
    return [each.arguments[each.kernel.arg_names.index("partials")] is not None for each in attends]


def test_a_decode_step_of_8b_is_one_graph_and_five_launches():
    trace = TracedEngine("8b").launch(mixed(1))
    assert (trace.graphs, len(trace.launches)) == (1, 296)
    eager = [launch.kernel.__name__ for launch in trace.eager_launches]
    assert eager == ["matmul", "_scan", "_race", "_race", "_race"]


@pytest.mark.parametrize("limit", [8192, 32_768, 131_072])
def test_every_step_splits_its_decoding_and_all_but_the_longest_are_graphs(limit):
    engine = TracedEngine("8b", layers=1, max_model_len=limit)
    for sequences in (1, 48, 49, 64, 193, 255):
        for prompt in (0, 2, 65, 512, 1790):
            trace = engine.launch(mixed(sequences, prompt))
            assert (trace.graphs, len(trace.eager_launches)) == (1, 5)
            # Prefill's kernel is left out only if the workspace could hold any decoding at all.
            may_overflow = sequences > {8192: 256, 32_768: 192, 131_072: 48}[limit]
            assert attention_launches(trace) == [True] + [False] * bool(prompt or may_overflow)


def test_a_step_too_long_for_a_graph_still_splits_and_ends_with_only_the_rows_that_sample(engine):
    trace = engine.launch(mixed(8, 4000))
    assert trace.graphs == 0
    assert attention_launches(trace) == [True, False, True]
    assert [each.grid[0] for each in trace.launches if each.kernel.__name__ == "_norm"] == [
        4008
    ] * 3 + [9] * 2


def test_sampling_one_row_takes_many_programs(engine):
    trace = engine.launch([chunk(0, 0, 3, admitted=True, top_p=0.9, top_k=50, logprobs=1)])
    names = ("_scan", "_race", "_log_sum_exp")
    assert {each.grid for each in trace.launches if each.kernel.__name__ in names} == {(32, 1)}


@pytest.mark.parametrize(("sequences", "row_tiles"), [(1, 10), (8, 80), (256, 160 + 511)])
def test_512_experts_are_sorted_once_a_layer_and_launch_only_tiles_that_may_be_occupied(
    sequences, row_tiles
):
    trace = TracedEngine("moe-512", layers=1).launch(mixed(sequences))
    assert trace.counts["_group_rows"] == 1
    up, down = (each for each in trace.launches[:-5][-5:] if each.kernel.__name__ == "matmul")
    assert (up.grid[0], down.grid[0]) == (row_tiles * 1024 // 64, row_tiles * 2048 // 64)
    assert up.constants["TILE_ROWS"] == 16
    assert up.grid[1] == (4 if sequences == 1 else 1)  # split-K


def test_a_plain_step_moves_a_few_bytes_for_each_row(engine):
    trace = engine.launch(mixed(256))
    assert (trace.uploaded_bytes, trace.downloaded_bytes, trace.waits) == (256 * 16, 256 * 8, [])


def test_grammars_travel_as_bits_and_wait_only_for_the_step_before(engine):
    settings = {"grammar": regex_grammar("[a-z ]+"), "bad_words": ["abc"]}
    first = [chunk(slot, 0, 5, admitted=True, **settings) for slot in range(64)]
    assert engine.launch(first).waits == []

    ahead = [replace(each, span=Span(each.span.slot, 5, 6), initial_tokens=None) for each in first]
    trace = engine.launch(ahead)
    assert trace.counts["_apply_bitmask"] == 1
    assert trace.uploaded_bytes <= 64 * (VOCABULARY // 8 + 32)
    assert trace.waits == [0]  # for what was queued before this step's first launch


def test_beams_and_speculation_read_nothing_back_and_upload_little(engine):
    beams = [chunk(slot, 0, 5, admitted=True, beam_width=4, min_tokens=2) for slot in range(4)]
    drafted = replace(chunk(4, 0, 9, admitted=True), draft=Draft(4, [A] * 4))
    trace = engine.launch([*beams, drafted])
    assert (len(engine.flight.rankings), len(engine.flight.draws)) == (4, 5)
    assert (trace.graphs, trace.waits) == (1, [])
    assert trace.uploaded_bytes <= 4 * VOCABULARY // 8 + 1024


def test_a_draft_model_reads_nothing_back(engine):
    draft_runner = TracedEngine("1b", engine.kernels, layers=1).runner
    executor = Executor(
        engine.runner, engine.sampler, Channel(), draft_runner, isolates_failures=False
    )
    drafted = replace(chunk(0, 0, 9, admitted=True), draft=Draft(3, unread=Span(0, 0, 6)))
    engine.kernels.trace = trace = Trace()
    executor.launch(Step([drafted]))
    assert (trace.counts["_scan"], trace.waits) == (3 + 1, [])


class Recorder(TorchDispatchMode):
    """Stands in for `torch.distributed`, and notes each call's bytes and the copies between."""

    def __init__(self):
        super().__init__()
        self.calls, self.copies = [], []

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **keywords or {})
        if operation.__name__.partition(".")[0] in ("copy_", "cat", "clone", "_to_copy"):
            self.copies += [result.nbytes] if result.is_floating_point() else []
        return result

    def all_gather(self, whole, mine, group):
        assert whole.is_contiguous() and mine.is_contiguous()
        assert mine._base is whole._base  # in place
        self.calls.append(("all_gather", whole.nbytes))

    def gather(self, mine, parts, dst, group):
        assert mine.is_contiguous() and dst == 0
        self.calls.append(("gather", mine.nbytes))

    def all_reduce(self, buffer, group):
        self.calls.append(("all_reduce", buffer.nbytes))

    def broadcast(self, vector, src, group):
        self.calls.append(("broadcast", vector.nbytes))


def collectives(monkeypatch, rank, size, rows, shape="8b", **settings):
    recorder, group = Recorder(), distributed.DistributedGroup(range(size), rank, "NCCL")
    monkeypatch.setattr(distributed, "dist", recorder)
    monkeypatch.setattr(distributed, "_all_gather", recorder.all_gather)
    engine = TracedEngine(shape, None, rank, group, layers=2, tensor_parallel_size=size, **settings)
    work = ExecuteModel([Span(slot, 9, 10) for slot in range(rows)], [list(range(rows))])
    with recorder:
        list(engine.runner.run(work, history=None))
    return recorder


@pytest.mark.parametrize("rows", [1, 256])
def test_exact_8b_gathers_53_248_bytes_a_token_in_each_layer(monkeypatch, rows):
    layer = [("all_gather", 2 * rows * width) for width in (4096, 4096, 14_336, 4096)]
    assert sum(size for _, size in layer) == rows * 53_248
    assert collectives(monkeypatch, 1, 8, rows).calls == [
        ("broadcast", 4 * rows),
        ("all_reduce", 2 * rows * 4096),
        *layer * 2,
        ("gather", 4 * rows * VOCABULARY // 8),
    ]


@pytest.mark.parametrize(("shape", "size"), [("8b", 2), ("8b", 3), ("8b", 8), ("moe-128", 3)])
def test_all_ranks_call_alike_and_only_the_leader_s_logits_are_copied(monkeypatch, shape, size):
    leader, *followers = (
        collectives(monkeypatch, rank, size, 64, shape) for rank in (0, 1, size - 1)
    )
    assert leader.copies == [4 * 64 * VOCABULARY]
    for follower in followers:
        assert (follower.calls, follower.copies) == (leader.calls, [])


def test_heads_that_divide_irregularly_are_copied_and_nothing_else_is(monkeypatch):
    first, last = (collectives(monkeypatch, rank, 7, 64) for rank in (1, 6))
    assert first.calls == last.calls
    assert first.copies == [2 * 64 * 5 * 128, 2 * 64 * 4096] * 2


def test_without_exactness_a_layer_takes_two_all_reduces(monkeypatch):
    calls = collectives(monkeypatch, 1, 8, 64, exact=False).calls
    assert [kind for kind, _ in calls] == ["broadcast", *["all_reduce"] * 5, "gather"]
