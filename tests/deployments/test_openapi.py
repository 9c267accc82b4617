"""schemathesis sends what the document allows and what it forbids, beside a running stream."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import content_type_conformance, response_schema_conformance

from lockstep.deployments.console.routes import CONSOLE_FILES
from lockstep.deployments.frontend.catalog import Catalog
from lockstep.deployments.serve.gateway import all_routes
from support.servers import wait_until

LENGTHS = dict.fromkeys(
    ["completions", "messages", "responses", "generate", "generate_stream"], "max_tokens"
)
LENGTHS |= {"yuan": "tokens_to_generate"}
AMOUNTS = ["max_tokens", "max_completion_tokens", "tokens_to_generate", "n", "best_of"]
AMOUNTS += [
    "max_new_tokens",
    "max_output_tokens",
    "num_return_sequences",
    "beam_width",
    "num_beams",
]
BODILESS = (
    *("index", "ping", "pause", "resume", "reset_prefix_cache"),
    *("start_weight_update", "finish_weight_update"),
)


@pytest.fixture(scope="module")
def document(fast_server):
    return fast_server.http.get("/openapi.json").json()


def test_the_document_is_valid_and_describes_every_route(document):
    schemathesis.openapi.from_dict(document).validate()
    for route in (
        each
        for each in all_routes(Catalog(directory=None), responses=None)
        if each.path not in CONSOLE_FILES
    ):
        for method, operation in document["paths"][route.path_format].items():
            assert operation["summary"] != route.name
            assert ("requestBody" in operation) == (
                method not in ("get", "delete") and route.name not in BODILESS
            )


def make_brief(case):
    """A valid body may ask for hours of work."""
    if isinstance(body := case.body, dict):
        if length := LENGTHS.get(case.path.rpartition("/")[2]):
            body[length] = body.get(length) or 2
        for name in body.keys() & AMOUNTS:
            if isinstance(body[name], int | float) and body[name] > 2:
                body[name] = 2


def blamed_field(case, response):
    """Nearly every random body has some fault. Without it, the next try gets further."""
    if isinstance(case.body, dict) and (response.status_code != 200 or "errCode" in response.text):
        message = json.dumps(response.json())
        return next((name for name in case.body if f'"{name}' in message and name), None)
    return None


def test_no_request_is_the_server_s_fault_or_disturbs_a_stream(fast_server, document):
    def stream():
        return "".join(fast_server.pieces("Once", max_tokens=24, seed=1, ignore_eos=True))

    def keep_streaming():
        while not is_done.wait(0.2):  # the pause leaves the fuzzer its core
            assert stream() == alone

    def fuzz(operation, mode):
        @given(case=operation.as_strategy(generation_mode=mode))
        @settings(
            max_examples=12 if operation.body and "versions" not in operation.path else 1,
            derandomize=True,
            deadline=None,
            phases=[Phase.generate],
            suppress_health_check=list(HealthCheck),
        )
        def send(case):
            while True:
                make_brief(case)
                response = case.call(base_url=fast_server.url, timeout=120)
                checks = [not_a_server_error, content_type_conformance, response_schema_conformance]
                case.validate_response(response, checks=checks)
                assert '"errCode":2' not in response.text
                assert "its log has the cause" not in response.text
                if response.status_code == 200 and '"flag":false' not in response.text:
                    answered.add(case.path.rpartition("/")[2])
                if (field := blamed_field(case, response)) in (None, *LENGTHS.values()):
                    return
                if case.body.pop(field) != "Hi" and field == "text_input":  # it is required
                    case.body[field] = "Hi"

        send()

    alone, is_done, answered = stream(), threading.Event(), set()
    with ThreadPoolExecutor(1) as pool:
        streaming = pool.submit(keep_streaming)
        try:
            for result in schemathesis.openapi.from_dict(document).get_all_operations():
                operation = result.ok()
                for mode in GenerationMode if operation.body else [GenerationMode.POSITIVE]:
                    fuzz(operation, mode)
        finally:
            is_done.set()
    streaming.result()
    print(answered)
    assert answered >= {"completions", "generate", "generate_stream", "yuan", "tokenize"}
    wait_until(fast_server.is_idle)
