import json

from lockstep.cli.bench.workloads import WORKLOADS, Measurement, Timing, Workload
from lockstep.cli.main import main


def test_figures_follow_from_the_clock_readings():
    timings = [Timing(0, 1, 3), Timing(0, 2, 4), Timing(0, 3, 10)]
    writing = Workload("", clients=3, prompt_tokens=100, output_tokens=5)
    assert Measurement.of(writing, timings) == Measurement(2000, 500, 1.5)
    assert Measurement.of(WORKLOADS["prefill"], [Timing(1, 3, 3)]) == Measurement(2000, None, 512)


def test_a_server_and_transformers_are_measured_in_one_run(server, real_model, capsys, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "batch", Workload("batch", 3, 8, 5))
    before = server.gauge("generated_tokens")
    flags = ["--workload", "batch", "--rounds", "2", "--transformers", str(real_model), "--json"]
    main(["bench", f"{server.url}/v1", *flags])
    results = json.loads(capsys.readouterr().out)["batch"]
    assert list(results) == [server.url, "transformers"]
    assert all(figure > 0 for result in results.values() for figure in result.values())
    assert server.gauge("generated_tokens") - before == 3 * (4 + 2 * 5)
