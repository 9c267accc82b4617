"""One server from a config file: two models, two keys and a file of more, and a short queue."""

import json
import os
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import httpx
import openai
import pytest
import yaml

from lockstep.deployments.frontend.catalog import Catalog
from lockstep.deployments.http.access import OPEN_PATHS
from support.browser import browsing
from support.clusters import stopping_cleanly
from support.kserve import GRPC_PROBES, grpc_refusals
from support.servers import LOCKSTEP, serving, wait_until
from support.traffic import metric

pytestmark = pytest.mark.cluster

KEYS = ["old-s3cret", "new-s3cret"]
ENDLESS = {"model": "narrow", "prompt": "The", "max_tokens": 1000, "ignore_eos": True}


@pytest.fixture(scope="module")
def key_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text("keys: []")
    return path


@pytest.fixture(scope="module")
def guarded(tiny, key_file, tmp_path_factory):
    narrow = {"served_model_name": "narrow", "max_num_seqs": 2, "max_queued_requests": 4}
    fixed = {"override_generation_config": {"top_k": 1}}
    config = tmp_path_factory.mktemp("guarded") / "config.yaml"
    config.write_text(yaml.dump({"default_model": "tiny", "models": [tiny | narrow, tiny | fixed]}))
    under = ["env", f"LOCKSTEP_API_KEY={KEYS[0]}"]
    flags = ["--api-keys-file", key_file, "--api-key", KEYS[1]]
    with serving(f"--config={config}", *flags, under=under) as server:
        yield replace(server, key=KEYS[0])


def every_route():
    from lockstep.deployments.serve.gateway import all_routes

    for route in all_routes(Catalog(directory=None), responses=None):
        path = re.sub(r"\{version[^}]*\}", "1", route.path)
        yield min(route.methods), re.sub(r"\{[^}]*\}", "ensemble", path)


def test_every_route_but_the_probes_needs_a_key(guarded):
    def status(method, path, authorization):
        headers = {"authorization": authorization} if authorization else {}
        return httpx.request(method, guarded.url + path, headers=headers).status_code

    wrong = [None, "Bearer", "Bearer old-s3cre", f"Bearer {','.join(KEYS)}", f"Basic {KEYS[0]}"]
    for method, path in [*every_route(), ("GET", "/a/route/of/next/year"), ("GET", "/health/")]:
        assert {status(method, path, each) == 401 for each in wrong} == {path not in OPEN_PATHS}
        assert 401 not in {status(method, path, f"bearer {key}") for key in KEYS}
    for key, expected in (KEYS[0], 200), ("wrong", 401):
        assert (
            httpx.get(f"{guarded.url}/v1/models", headers={"x-api-key": key}).status_code
            == expected
        )
    with pytest.raises(openai.AuthenticationError):
        replace(guarded, key="wrong").client.models.list()


def test_every_grpc_call_but_the_probes_needs_a_key(guarded):
    for wrong in (None, "old-s3cre"):
        refusals = grpc_refusals(guarded, wrong)
        assert {name for name, is_refused in refusals.items() if not is_refused} == GRPC_PROBES
    assert list(grpc_refusals(guarded, KEYS[1]).values()) == [False] * 9


def test_the_console_asks_for_the_key_until_it_is_right(guarded):
    with browsing(guarded.url) as page:
        page.wait_for("#key-dialog[open]")
        page.press("wrong\n")
        page.wait_for("#key-dialog[open] #key-refused:not([hidden])")
        page.press(f" {KEYS[1]}\n")
        page.wait_for("#health.ready")
        page.driver.refresh()
        page.wait_for("#health.ready")
        page.fill(max_tokens=2, prompt="The\n")
        page.wait_for(".reply[aria-busy=false] .token")
        page.find(".turn .copy").click()
        page.wait_for("#curl-dialog[open]")
        assert "Bearer $LOCKSTEP_API_KEY" in page.text("#command")
        assert "s3cret" not in page.driver.page_source + page.driver.current_url


def test_keys_and_salts_share_no_cached_prefix(guarded):
    def cached(key, **salt):
        usage = replace(guarded, key=key).complete([300] * 65, max_tokens=1, **salt).usage
        return usage.prompt_tokens_details.cached_tokens

    assert [cached(key) for key in KEYS * 2] == [0, 0, 64, 64]
    assert [cached(KEYS[0], cache_salt=salt) for salt in "abab"] == [0, 0, 64, 64]


def test_a_call_that_names_no_model_gets_the_default_with_its_operator_s_settings(guarded):
    replies = [guarded.http.post("/v1/completions", json={"prompt": "The"}).json() for _ in "ab"]
    assert [reply["model"] for reply in replies] == ["tiny", "tiny"]
    assert replies[0]["choices"] == replies[1]["choices"]
    assert [model.id for model in guarded.client.models.list()] == ["narrow", "tiny"]


def test_the_excess_over_the_queue_is_told_to_retry_and_the_rest_finish(guarded):
    with ThreadPoolExecutor(30) as pool:
        answers = list(
            pool.map(lambda _: guarded.http.post("/v1/completions", json=ENDLESS), range(30))
        )
    refused = [answer for answer in answers if answer.status_code == 429]
    served = [
        answer.json()["usage"]["completion_tokens"] for answer in answers if answer.is_success
    ]
    assert len(served) >= 6
    assert served == [1000] * (30 - len(refused))
    assert {answer.headers["retry-after"] for answer in refused} == {"1"}
    assert metric(guarded, "lockstep:requests_refused_total", reason="overloaded") == len(refused)


def test_a_named_key_comes_and_goes_with_its_models_its_rate_and_its_usage(guarded, key_file):
    team = replace(guarded, key="team-s3cret")
    entry = {"name": "team", "key": team.key, "models": ["narrow"], "requests_per_minute": 2}
    key_file.write_text(yaml.dump({"keys": [entry]}))
    wait_until(lambda: team.answers("/v1/models"), 10)
    assert [model.id for model in team.client.models.list()] == ["narrow"]
    assert {group["model"] for group in team.replicas()} == {"narrow"}

    body = {"prompt": [300] * 5, "max_tokens": 3, "ignore_eos": True, "n": 2}
    for field, value in ("model", "tiny"), ("priority", -1):
        with pytest.raises(openai.PermissionDeniedError) as refusal:
            team.client.post("/completions", body=body | {field: value}, cast_to=object)
        assert refusal.value.param == field

    answers = [team.http.post("/v1/completions", json=body) for _ in range(3)]
    assert [answer.json().get("model") for answer in answers] == ["narrow", "narrow", None]
    assert (answers[2].status_code, answers[2].json()["error"]["code"]) == (
        429,
        "rate_limit_exceeded",
    )
    assert 1 < int(answers[2].headers["retry-after"]) <= 30
    used = {"requests": 2, "prompt_tokens": 10, "generation_tokens": 12, "refusals": 1}
    assert {it: metric(guarded, f"lockstep:key_{it}_total", key_name="team") for it in used} == used
    name = "lockstep:key_requests_total"
    assert metric(team, name) == 2 < metric(guarded, name, model_name="narrow")

    key_file.write_text("keys:")
    wait_until(lambda: team.http.get("/v1/models").status_code == 401, 10)


def test_metrics_count_what_was_served_under_vllm_s_names(guarded):
    def read():
        return {name: metric(guarded, f"vllm:{name}", model_name="tiny") for name in expected}

    latencies = ["time_to_first_token", "e2e_request_latency"]
    latencies += [f"request_{phase}_time" for phase in ("queue", "prefill", "decode")]
    expected = {
        **{f"{name}_seconds_count": 2 for name in latencies},
        "inter_token_latency_seconds_count": 18,
        "prompt_tokens_total": 80,
        "request_prompt_tokens_sum": 80,
        "generation_tokens_total": 20,
        "request_generation_tokens_sum": 20,
        "prefix_cache_queries_total": 80,
        "prefix_cache_hits_total": 32,
        "request_success_total": 2,
    }
    before = read()
    for _ in range(2):
        body = {"prompt": [301] * 40, "max_tokens": 10, "ignore_eos": True}
        guarded.http.post("/v1/completions", json=body)
    assert {name: value - before[name] for name, value in read().items()} == expected
    assert metric(guarded, "vllm:cache_config_info", block_size="16", num_gpu_blocks="2048") == 2


def test_an_idle_group_is_never_taken_for_frozen(guarded):
    before = [group["id"] for group in guarded.replicas()]
    wait_until(lambda: time.time() - guarded.log_path.stat().st_mtime > 16)
    assert [group["id"] for group in guarded.replicas()] == before


def test_the_log_has_a_request_s_id_but_neither_its_key_nor_its_prompt(guarded):
    body, headers = {"prompt": "a private matter"}, {"x-request-id": "trace-7"}
    for mistake in ({}, {"top_k": "many"}):
        answer = guarded.http.post("/v1/completions", json=body | mistake, headers=headers)
        assert answer.headers["x-request-id"] == "trace-7"
    wait_until(lambda: 'Request finished request_id="trace-7" model="tiny"' in guarded.log)
    logs = guarded.log + "".join(file.read_text(errors="replace") for file in guarded.ray_logs())
    assert "trace-7" in logs
    assert not re.search("s3cret|private matter", logs)


def test_the_status_command(guarded):
    def status(*flags, **environment):
        command = [LOCKSTEP, "status", guarded.url, *flags]
        return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)

    assert re.search("answered 401: .*give --api-key", status().stderr)
    table = status(LOCKSTEP_API_KEY=",".join(KEYS)).stdout
    replicas = json.loads(status("--json", "--api-key", KEYS[1]).stdout)["replicas"]
    assert len(replicas) == 2
    assert all(f"/{group['ranks'][0]['pid']}" in table for group in replicas)


def test_a_second_server_is_refused_the_port(guarded, tiny):
    port = httpx.URL(guarded.url).port
    command = [LOCKSTEP, "serve", tiny["model"], f"--port={port}"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert f"lockstep: cannot listen on port {port} of 127.0.0.1" in result.stderr


def test_a_command_that_is_killed_leaves_no_process_and_no_folder(guarded):
    """This one is last."""
    with stopping_cleanly(guarded, status=-signal.SIGKILL):
        guarded.process.kill()
