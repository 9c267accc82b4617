"""Features in combination, on one server: an adapter on a quantised expert model over two stages,
with tools, a schema, JSON logs and traces, and a console that watches it lose processes.
"""

import json
import re
import shutil
from contextlib import suppress

import httpx
import psutil
import pytest
from transformers import AutoModelForCausalLM

from support.adapters import write_adapter
from support.browser import browsing
from support.clusters import find
from support.collector import collecting
from support.lines import random_line
from support.servers import serving, wait_until
from support.traffic import metric

pytestmark = pytest.mark.cluster

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
WORDS = {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{9}$"}}
SCHEMA = {
    "type": "object",
    "properties": {"words": WORDS | {"minItems": 100, "maxItems": 100}},
    "required": ["words"],
    "additionalProperties": False,
}
ASKED = {
    "input": "A private matter",
    "tools": [{"type": "function", "name": "note", "parameters": SCHEMA, "strict": True}],
    "text": {"format": {"type": "json_schema", "name": "words", "schema": SCHEMA}},
    "max_output_tokens": 3000,
    "extra_body": {"seed": 1},
}


@pytest.fixture(scope="module")
def collector():
    with collecting() as running:
        yield running


@pytest.fixture(scope="module")
def server(real_model, collector, tmp_path_factory):
    model, adapter = map(tmp_path_factory.mktemp, ["experts", "adapter"])
    sizes = {"vocab_size": 49152, "max_position_embeddings": 8192}
    random_line("qwen3_moe", **sizes).bfloat16().save_pretrained(model)
    for name in "tokenizer", "tokenizer_config", "special_tokens_map":
        shutil.copyfile(real_model / f"{name}.json", model / f"{name}.json")
    targets = {"target_modules": ["q_proj", "o_proj"], "target_parameters": ["experts.down_proj"]}
    write_adapter(AutoModelForCausalLM.from_pretrained(model).float(), adapter, **targets)
    flags = ["--served-model-name=base", "--pp=2", "--quantization=int8", "--threads=1"]
    flags += ["--enable-lora", f"--lora-modules=tuned={adapter}", "--kv-cache-tokens=16384"]
    flags += [
        "--log-format=json",
        "--trust-remote-code",
        f"--otlp-traces-endpoint={collector.grpc_url}",
    ]
    with serving(model, *flags, under=["env", "OTEL_BSP_SCHEDULE_DELAY=100"]) as running:
        yield running


def written(server, model, on_first_delta=lambda: None, **more):
    deltas = []
    with server.client.responses.stream(model=model, **ASKED, **more) as events:
        for event in events:
            if event.type.endswith(".delta"):
                on_first_delta() if not deltas else None
                deltas.append(event.delta)
        assert events.get_final_response().status == "completed"
    return "".join(deltas)


def first_stage(server):
    wait_until(server.replicas)
    (group,) = server.replicas()
    return group["id"], psutil.Process(group["ranks"][-1]["pid"])


def test_a_killed_stage_changes_no_text_and_shows_in_the_trace_and_the_log(server, collector):
    undisturbed = written(server, "tuned")
    assert len(json.loads(undisturbed)["words"]) == 100
    assert written(server, "base") != undisturbed
    lost, stage = first_stage(server)
    headers = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01", "x-request-id": "disturbed"}
    assert written(server, "tuned", stage.kill, extra_headers=headers) == undisturbed

    wait_until(lambda: collector.trace(TRACE) and TRACE in server.log)
    call, *phases = collector.trace(TRACE)
    assert [(each.name, each.attributes.get("lockstep.group")) for each in phases] == [
        *(("queue", None), ("prefill", lost), ("decode", lost), ("failover", lost)),
        ("decode", first_stage(server)[0]),
    ]
    assert not [line for line in server.log.splitlines() if not line.startswith("{")]
    lines = [json.loads(line) for line in server.log.splitlines()]
    (line,) = (each for each in lines if each.get("request_id") == "disturbed")
    assert (line["model"], line["failovers"], line["trace_id"]) == ("tuned", 1, TRACE)
    assert 0 <= line["queue_s"] <= line["first_token_s"] < line["total_s"]
    assert line["generated_tokens"] == call.attributes["gen_ai.usage.completion_tokens"]
    assert "private" not in server.log + repr(collector.spans)


def test_a_refused_call_has_a_span_too(server, collector):
    headers = {"traceparent": f"00-{TRACE[::-1]}-00f067aa0ba902b7-01"}
    server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 10**5}, headers=headers)
    wait_until(lambda: collector.trace(TRACE[::-1]))
    (span,) = collector.trace(TRACE[::-1])
    assert (span.has_failed, span.attributes["http.response.status_code"]) == (True, 400)


def test_the_console_shows_adapters_and_stages_and_the_loss_of_an_idle_group(server):
    group, stage = first_stage(server)
    with browsing(server.url) as page:
        page.wait_for("#health.ready")
        page.find("[name=model]").send_keys("tuned")
        page.send("Hi", max_tokens=2)
        assert page.text(".facts .model") == "tuned"
        page.find(".turn .copy").click()
        page.choose("triton")
        wait_until(lambda: "reaches base, and not tuned" in page.text("#caveats"))
        wait_until(lambda: page.texts("#groups td")[3:6] == ["decode", "2 in 2 stages", "tuned"])
        assert re.search(r"stage 0, layers 0 to \d", page.text("#nodes"))

        stage.kill()
        page.wait_for("#health.unavailable")
        assert page.text("#models .error").endswith(f"the last to be lost was {group}")
        assert page.texts("#failovers td")[1:3] == [group, "0"]
    assert metric(server, "lockstep:recent_group_losses") >= 1


def test_no_counter_is_seen_to_fall_when_the_gateway_is_replaced(server):
    def totals():
        with suppress(httpx.TransportError):
            text = server.http.get("/metrics").text
            return re.findall(r"^vllm:generation_tokens_total\S+ (\S+)", text, re.MULTILINE)

    server.complete("Hi", max_tokens=5, ignore_eos=True)
    before = totals()
    find(server, "lockstep:gateway").kill()
    while not (first := totals()):  # with no pause, to catch the new one before it has heard
        assert server.process.poll() is None
    assert first == before != ["0.0"]
