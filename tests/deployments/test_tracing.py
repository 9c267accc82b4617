"""The exporter of traces. `tests/cluster/test_together.py` traces a real server's failover."""

import time

import pytest

from lockstep.deployments.frontend.tracing import Tracer
from lockstep.deployments.routing.timeline import Timeline
from support.collector import collecting

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


@pytest.mark.parametrize("transport", ["grpc_url", "http_url"])
def test_a_call_joins_its_caller_s_trace_unless_that_is_not_sampled(transport, monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "zone=a")
    began, timeline = time.monotonic(), Timeline()
    for phase in "prefill", "decode", "decode":
        timeline.enter(phase, "group")
    timeline.finish()
    with collecting() as collector:
        (tracer := Tracer()).configure(getattr(collector, transport))
        joined, unsampled, fresh = (
            tracer.record({"traceparent": header}, began, {"error.type": error}, [timeline])
            for header, error in [
                (f"00-{TRACE}-{PARENT}-01", None),
                (f"00-{TRACE}-{PARENT}-00", None),
                ("nonsense", "GenerationError"),
            ]
        )
        tracer.close()

    assert (joined, unsampled, len(collector.spans)) == (TRACE, None, 8)
    call, *phases = collector.trace(TRACE)
    assert (call.parent, call.has_failed) == (PARENT, False)
    assert (call.attributes["service.name"], call.attributes["zone"]) == ("lockstep", "a")
    assert call.start <= phases[0].start <= phases[-1].end <= call.end <= time.time_ns()
    assert [(each.name, each.parent) for each in phases] == [
        (name, call.id) for name in ("queue", "prefill", "decode")
    ]
    root = collector.trace(fresh)[0]
    assert (root.parent, root.has_failed) == ("", True)
