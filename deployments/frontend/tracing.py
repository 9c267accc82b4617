"""Sends calls' traces to an OpenTelemetry collector.

A call's spans are made once it has ended, from its timelines, so a token costs nothing more.
"""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from lockstep.deployments.routing.timeline import Timeline

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

TRACE_HEADERS = ("traceparent", "tracestate")
_OTLP_HTTP_PORT = 4318


class Tracer:
    """A gateway's exporter. It imports OpenTelemetry only once it has an endpoint."""

    def __init__(self) -> None:
        self._endpoint: str | None = None
        self._provider: TracerProvider | None = None

    def configure(self, endpoint: str | None) -> None:
        if endpoint != self._endpoint:
            if self._provider:  # it may wait for a collector that has gone
                threading.Thread(target=self._provider.shutdown, daemon=True).start()
            self._endpoint, self._provider = endpoint, _provider(endpoint) if endpoint else None

    def close(self) -> None:
        """Sends what is left. It blocks."""
        if self._provider:
            self._provider.shutdown()

    def record(
        self,
        headers: Mapping[str, str],
        start: float,
        attributes: Mapping[str, Any],
        timelines: Sequence[Timeline],
    ) -> str | None:
        """Exports a call that has just ended, and returns its trace's id if it was sampled."""
        if not self._provider:
            return None
        from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        tracer = self._provider.get_tracer("lockstep")
        offset_ns = time.time_ns() - time.monotonic_ns()

        def unix_ns(monotonic_s: float) -> int:
            return offset_ns + int(monotonic_s * 1e9)

        known = {name: value for name, value in attributes.items() if value not in (None, "")}
        parent = TraceContextTextMapPropagator().extract(headers)
        call = tracer.start_span(
            "llm_request", parent, SpanKind.SERVER, known, start_time=unix_ns(start)
        )
        if not call.is_recording():
            return None
        within = set_span_in_context(call)
        for choice, timeline in enumerate(timelines):
            for name, group, began, ended in timeline:
                labels = {"lockstep.choice": choice} | ({"lockstep.group": group} if group else {})
                span = tracer.start_span(name, within, attributes=labels, start_time=unix_ns(began))
                span.end(unix_ns(ended))
        if "error.type" in known:
            call.set_status(StatusCode.ERROR)
        call.end()
        return format_trace_id(call.get_span_context().trace_id)


def _provider(endpoint: str) -> "TracerProvider":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create({"service.name": "lockstep"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    return provider


def _exporter(endpoint: str) -> "SpanExporter":
    """OTLP over HTTP for a URL with a path or with HTTP's usual port, and otherwise over gRPC."""
    url = urlsplit(endpoint)
    has_path = bool(url.path.strip("/"))
    if has_path or (url.scheme != "grpc" and url.netloc.endswith(f":{_OTLP_HTTP_PORT}")):
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        path = url.path if has_path else "/v1/traces"
        return over_http.OTLPSpanExporter(url._replace(path=path).geturl())
    from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

    return over_grpc.OTLPSpanExporter(url.netloc, insecure=url.scheme != "https")
