import json
import re
import sys
from dataclasses import replace

import psutil
import pytest

from lockstep.cli.bench.model import Model
from lockstep.cli.bench.report import Report
from lockstep.cli.bench.roofline import Machine
from lockstep.cli.bench.rounds import ENGINE, LOCKSTEP, Contender, measure
from lockstep.cli.bench.server import time_server
from lockstep.cli.bench.workloads import WORKLOADS, Measurement, Timing, Workload, streams
from lockstep.cli.client.targets import connect
from lockstep.cli.main import main
from lockstep.engine.families.llama import Mistral
from support.fake_server import fake_server
from support.models import write_tiny_llama
from support.servers import wait_until


def test_figures_follow_from_the_clock_readings():
    timings = [Timing(0, 1, 3), Timing(0, 2, 4), Timing(0, 3, 10)]
    writing = Workload("", clients=3, prompt_tokens=100, output_tokens=5)
    assert Measurement.of(writing, timings) == Measurement(2000, 500, 1.5)
    assert Measurement.of(WORKLOADS["prefill"], [Timing(1, 3, 3)]) == Measurement(2000, None, 512)
    assert Measurement.of(WORKLOADS["long"], [Timing(0, 3, 4)]).tokens_per_s == 2000


def test_contenders_alternate_and_only_one_is_awake(monkeypatch):
    monkeypatch.setattr("lockstep.cli.bench.rounds._SETTLE_S", 0)
    events = []

    class Process:
        def __init__(self, name):
            self.resume = lambda: events.append(f"+{name}")
            self.suspend = lambda: events.append(f"-{name}")

    def contender(name, seconds):
        def run(workload):
            events.append(workload.output_tokens)
            return [Timing(0, 0, next(seconds) if workload.output_tokens == 128 else 99)]

        return Contender(name, run, child=Process(name))

    contenders = [contender("a", iter([1, 64, 2])), contender("b", iter([8, 4, 1]))]
    results = measure(WORKLOADS["single"], contenders, rounds=3)
    assert events == 3 * ["+a", 4, 128, "-a", "+b", 4, 128, "-b"]
    assert [result.tokens_per_s for result in results.values()] == [64, 32]


def test_the_ceiling_is_the_slower_of_reading_and_multiplying(real_model):
    model = Model.open(str(real_model), {"device": "cpu"}, [])
    spec, weights, head = model.checkpoint.spec, 134_515_008, 49_152 * 576
    assert model.weight_bits == 12

    slow_memory, slow_sums = Machine(2, 1e10, 1e20, "", 1e20), Machine(2, 1e20, 1e11, "", 3e11)
    cache_bytes = 2 * 30 * 2 * 192 * (32 + 159) / 2
    for bits in (8, 16):
        expected = 1e10 / (weights * bits / 8 + cache_bytes)
        assert slow_memory.ceiling(spec, bits, WORKLOADS["single"]) == pytest.approx(expected)
    products = (1024 * (weights - head) + head) / 3 + 30 * 2 * 576 * 1024 * 1025 / 2
    expected = 1024 * 1e11 / (2 * products)
    assert slow_sums.ceiling(spec, 16, WORKLOADS["prefill"]) == pytest.approx(expected)
    config = json.loads((real_model / "config.json").read_text())
    windowed = Mistral(**config, sliding_window=64).spec()
    assert slow_sums.ceiling(windowed, 16, WORKLOADS["prefill"]) > expected


def test_the_report_holds_lockstep_against_the_best_peer_and_its_own_engine():
    rates = {LOCKSTEP: 90, ENGINE: 100, "slow": 10, "[fast]": 60}
    sweep = [streams(1), streams(8)]
    results = {
        each.name: {
            name: Measurement(120 - rate, 1000 / rate + each.clients, rate * each.clients)
            for name, rate in rates.items()
        }
        for each in sweep
    }
    contenders = [Contender(name, None, "1.0", startup_s=12.0) for name in rates]
    ceilings = {"streams-1": 200, "streams-8": 900}
    text = Report(
        results, contenders, Machine(2, 3e10, 1e11, "int8", 3e11), ceilings, sweep
    ).as_text()
    assert re.search(r"streams-1 +\[fast\] +60 +17.7 +60.0 +1.50x +30%", text)
    assert "streams-8: lockstep has 1.50x the rate of the best other, [fast]" in text
    assert "streams-1: serving costs 10.0% of the rate and 10 ms of first token" in text
    assert "slow (1.0) started in 12.0 s" in text
    plotted = "".join(line.partition("|")[2] for line in text.splitlines() if "| " in line)
    assert [plotted.count(marker) for marker in "+*"] == [2, 2]


def test_a_server_and_transformers_are_measured_in_one_run(server, fast_model, capsys):
    before = server.gauge("generated_tokens")
    flags = ["--workload", "3:8:5", "--rounds", "2", "--transformers", str(fast_model), "--json"]
    main(["bench", f"{server.url}/v1", *flags])
    results = json.loads(capsys.readouterr().out)["3:8:5"]
    assert list(results) == [server.url, "transformers"]
    assert all(figure > 0 for figure in results[server.url].values())
    assert results["transformers"]["tokens_per_s"] > 0
    assert server.gauge("generated_tokens") - before == 2 * 3 * (4 + 5)


def test_agents_call_tools_turn_by_turn_on_a_shared_prefix(server):
    before = server.gauge("generated_tokens")
    agents = replace(WORKLOADS["agent"], clients=2, prompt_tokens=32, output_tokens=12, turns=3)
    timings = time_server(connect(server.url, None, None), agents)
    assert len(timings) == 6
    assert Measurement.of(agents, timings).first_token_ms > 0
    wait_until(
        lambda: server.gauge("generated_tokens") - before == sum(it.tokens for it in timings), 10
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("MODEL other/model", "one MODEL at most"),
        ("MODEL --workload long", "needs a context of 8,032 tokens"),
        ("MODEL --tp 0", "--tensor-parallel-size: input should be greater"),
        ("MODEL --api-key k", "--api-key is for a running server"),
        ("MODEL --sweep 1 --vllm MODEL", "is not a virtual environment that holds vllm"),
        ("MODEL --sweep 1 --llama-cpp MODEL", "--llama-cpp and --gguf go together"),
        ("MODEL --sweep 1 --llama-cpp MODEL --gguf absent", "there is no file absent"),
        ("MODEL --sweep 1 --openvino MODEL --openvino-model MODEL", "holds no openvino_model.xml"),
        ("URL --workload agent --transformers MODEL", "the agent workload needs servers"),
        ("URL --rounds 0", "--rounds: must be at least 1"),
        ("URL --tp 2", "--tensor-parallel-size is for starting a MODEL"),
        ("URL --engine", "--engine needs a MODEL"),
        ("URL --sweep 1,,2", "such as 1,8,64"),
        ("URL --workload 2000:1:1", "at most 1,024 clients"),
    ],
)
def test_a_mistake_is_found_before_anything_starts(arguments, cause, tiny_model, capsys):
    with fake_server() as unused, pytest.raises(SystemExit) as exit:
        meanings = {"MODEL": str(tiny_model), "URL": unused.url}
        main(["bench", *(meanings.get(word, word) for word in arguments.split())])
    assert cause in f"{exit.value} {capsys.readouterr().err}"


@pytest.mark.cluster
def test_a_model_is_started_and_held_against_its_engine_and_the_machine(tmp_path, capsys):
    model, before = write_tiny_llama(tmp_path, vocab_size=10_000), set(psutil.Process().children())
    flags = ["--device=cpu", "--tp=2", "--engine", "--sweep=1,4", "--rounds=2", "--json"]
    main(["bench", str(model), *flags])
    report = json.loads(capsys.readouterr().out)
    assert list(report) == ["streams-1", "streams-4", "setup"]
    assert list(report["streams-4"]) == list(report["setup"]["contenders"]) == [LOCKSTEP, ENGINE]
    assert report["setup"]["contenders"][LOCKSTEP]["startup_s"] > 0
    assert report["setup"]["ceiling_tokens_per_s"].keys() == {"streams-1", "streams-4"}
    assert set(psutil.Process().children()) <= before


def test_openai_s_key_is_sent_to_no_server(monkeypatch):
    monkeypatch.delenv("LOCKSTEP_API_KEY", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "for-openai")
    with fake_server(key="for-openai") as fake, pytest.raises(SystemExit, match="answered 401"):
        main(["bench", fake.url])


@pytest.mark.cluster
def test_an_embedder_is_timed_beside_sentence_transformers(capsys):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    main(["bench-embed", model, "--device=cpu", "--texts=6", "--rounds=1", f"--peers={sys.prefix}"])
    ours, peer = capsys.readouterr().out.strip().splitlines()[-2:]
    assert LOCKSTEP in ours and "sentence-transformers" in peer
    assert float(peer.split()[-3]) < 1e-4  # the largest difference
