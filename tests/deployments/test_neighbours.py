"""One costly request does not stop the others' streams."""

import json

import pytest

from lockstep.cli.bench.workloads import NEIGHBOURS, neighbour_body
from lockstep.cli.main import main
from support.servers import hanging_request, wait_until

TEA = "Here is how to make tea:"


@pytest.mark.parametrize("neighbour", NEIGHBOURS)
def test_a_stream_keeps_flowing_with_the_same_text(server, neighbour):
    fields = {"max_tokens": 24, "temperature": 0}
    alone = server.text(TEA, **fields)
    with hanging_request(server, **neighbour_body(neighbour, max_tokens=4000)):
        wait_until(lambda: server.gauge("running") > 0)
        pieces = server.pieces(TEA, **fields)
        wait_until(lambda: server.gauge("running") > 0, seconds=5)  # the neighbour, still at work
    assert "".join(pieces) == alone
    assert len(pieces) > 3
    wait_until(server.is_idle)


def test_the_benchmark_times_a_workload_alone_and_beside_each(server, capsys):
    before = server.gauge("generated_tokens")
    flags = ["--workload", "2:4:6", "--beside", "grammar", "--beside", "beams", "--rounds", "1"]
    main(["bench", server.url, *flags, "--json"])
    results = json.loads(capsys.readouterr().out)
    names = ["2:4:6", "2:4:6 beside grammar", "2:4:6 beside beams"]
    assert list(results) == [*names, "setup"]
    assert all(results[name][server.url]["inter_token_ms"] > 0 for name in names)
    wait_until(server.is_idle)
    assert server.gauge("generated_tokens") - before > 3 * 2 * (4 + 6)  # the neighbours wrote too


def test_the_benchmark_reports_the_pauses_beside_large_requests(server, capsys):
    main(["bench", server.url, "--json", "--stalls", "arrays", "tokenize"])
    results = json.loads(capsys.readouterr().out)
    assert list(results) == ["alone", "arrays", "tokenize"]
    assert all(each["gateway_ms"] > 0 < each["stream_ms"] for each in results.values())
    assert results["tokenize"]["reply_bytes"] > results["tokenize"]["request_bytes"] > 100_000
    wait_until(server.is_idle)
