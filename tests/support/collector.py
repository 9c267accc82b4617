"""An OTLP receiver on loopback, made of OpenTelemetry's own service and messages."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service


def _values(attributes):
    return {each.key: getattr(each.value, each.value.WhichOneof("value")) for each in attributes}


class Collector(service.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        self.spans += [
            SimpleNamespace(
                name=span.name,
                trace=span.trace_id.hex(),
                id=span.span_id.hex(),
                parent=span.parent_span_id.hex(),
                start=span.start_time_unix_nano,
                end=span.end_time_unix_nano,
                attributes=_values([*source.resource.attributes, *span.attributes]),
                has_failed=span.status.code == span.status.STATUS_CODE_ERROR,
            )
            for source in request.resource_spans
            for scope in source.scope_spans
            for span in scope.spans
        ]
        return messages.ExportTraceServiceResponse()

    def trace(self, trace_id):
        """Its spans by their start, once the call's own has come, which is sent last."""
        spans = sorted((it for it in self.spans if it.trace == trace_id), key=lambda it: it.start)
        return spans if any(span.name == "llm_request" for span in spans) else []


class _OverHttp(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            self.server.collector.Export(messages.ExportTraceServiceRequest.FromString(body), None)
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.end_headers()


@contextmanager
def collecting():
    collector, over_grpc = Collector(), grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(collector, over_grpc)
    collector.grpc_url = f"grpc://127.0.0.1:{over_grpc.add_insecure_port('127.0.0.1:0')}"
    over_grpc.start()
    with HTTPServer(("127.0.0.1", 0), _OverHttp) as over_http:
        over_http.collector = collector
        collector.http_url = f"http://127.0.0.1:{over_http.server_port}/v1/traces"
        threading.Thread(target=over_http.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield collector
        finally:
            over_http.shutdown()
            over_grpc.stop(0)
