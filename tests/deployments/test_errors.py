"""What a caller and an operator are told of a call that is refused."""

import re

import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException

from lockstep.engine.request import fresh_id
from support.servers import wait_until
from support.traffic import metric


@pytest.mark.parametrize(
    ("call", "status", "nearest"),
    [
        ("POST /chat/completions", 404, "POST /v1/chat/completions"),
        ("POST /v1/v1/completions", 404, "POST /v1/completions"),
        ("POST /V1/Chat/Completion", 404, "POST /v1/chat/completions"),
        ("GET /models", 404, "GET /v1/models"),
        ("POST /v1/tokenize", 404, "POST /tokenize"),
        ("POST /v2/models/ensemble/generat", 404, "POST /v2/models/{name}/generate"),
        ("GET /v1/completions", 405, "POST /v1/completions"),
        ("GET /v2/models/ensemble/infer", 405, "POST /v2/models/{name}/infer"),
        ("POST /yuan", 405, "PUT /yuan"),
    ],
)
def test_a_wrong_route_is_answered_with_the_nearest(fast_server, call, status, nearest):
    response = fast_server.http.request(*call.split())
    error = response.json()["error"]
    message = error if "/v2" in call else error["message"]
    assert response.status_code == status
    assert message == f"there is no route {call}: the nearest is {nearest}"


@pytest.mark.parametrize("path", ["/v1/audio/speech", "/v1/batches", "/favicon"])
def test_a_route_that_is_like_none_is_answered_with_the_list(fast_server, path):
    message = fast_server.http.post(path).json()["error"]["message"]
    assert message == f"there is no route POST {path}: /openapi.json lists them"


def refusals(server, status):
    return metric(server, "lockstep:client_errors_total", status=str(status))


@pytest.mark.parametrize(
    ("route", "body", "status", "ending"),
    [
        ("/v1/completions", {"top_p": 2}, 400, ' field="top_p"'),
        ("/v1/completions", {"model": "absent"}, 404, ' field="model"'),
        ("/v2/models/ensemble/generate", {"max_tokens": 1}, 400, ' field="text_input"'),
        ("/v1/completions", {"logit_bias": {"a private matter": 1}}, 400, ' field="logit_bias"'),
        ("/v1/models", {}, 405, ""),
    ],
)
def test_a_refusal_is_counted_and_logged_without_its_prompt(
    fast_server, route, body, status, ending
):
    before, request_id = refusals(fast_server, status), fresh_id()
    headers = {"x-request-id": request_id}
    fast_server.http.post(route, json={"prompt": "a private matter"} | body, headers=headers)
    assert refusals(fast_server, status) == before + 1
    line = (
        f'Request refused request_id="{request_id}"( model="org/fast")? status={status}{ending}\n'
    )
    wait_until(lambda: re.search(line, fast_server.log))
    assert "a private matter" not in fast_server.log


def test_a_refusal_over_grpc_is_counted(fast_server):
    before = refusals(fast_server, 404)
    with (
        triton.InferenceServerClient(fast_server.grpc_address) as client,
        pytest.raises(InferenceServerException, match="no model"),
    ):
        client.get_model_config("absent")
    assert refusals(fast_server, 404) == before + 1
