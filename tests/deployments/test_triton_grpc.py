"""KServe v2 over gRPC, through the real `tritonclient`, which shares this process with Lockstep."""

import random
from collections import defaultdict

import grpc
import numpy as np
import psutil
import pytest
import tritonclient.grpc as triton
from google.protobuf.json_format import MessageToDict, ParseDict
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.grpc.model_config_pb2 import ModelConfig
from tritonclient.utils import InferenceServerException

from lockstep.deployments.protocols.triton.grpc_messages import MESSAGES
from support.kserve import column, grpc_stream, grpc_tensors, text_tensors
from support.servers import wait_until

TEA = "Here is how to make tea:"
PARROTS = "鬱蒼🦜 " * 12


@pytest.fixture(scope="module")
def client(fast_server):
    with triton.InferenceServerClient(fast_server.grpc_address) as connected:
        yield connected


@pytest.fixture(scope="module")
def channel(fast_server):
    with grpc.insecure_channel(fast_server.grpc_address) as connected:
        yield connected


def text_of(result):
    return result.as_numpy("text_output")[0].decode()


def is_final(result):
    return result.get_response().parameters["triton_final_response"].bool_param


def until_closed(client, arrivals):
    client.stop_stream()  # half-closes, and waits for every answer
    return [arrivals.get() for _ in range(arrivals.qsize())]


def test_our_messages_are_a_subset_of_triton_s():
    def compare(ours, theirs):
        for field in ours.fields:
            twin = theirs.fields_by_name.get(field.name)
            if twin is None:  # one message of ours describes every kind of tensor
                assert (theirs.name, field.name) == ("TensorMetadata", "contents")
                continue
            assert (field.number, field.type) == (twin.number, twin.type), field.full_name
            assert field.is_repeated == twin.is_repeated
            if field.message_type:
                compare(field.message_type, twin.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert twin.enum_type.values_by_name[value.name].number == value.number

    calls = [name for name in MESSAGES if name.endswith(("Request", "Response"))]
    assert len(calls) == 17
    for name in calls:
        compare(MESSAGES[name].DESCRIPTOR, getattr(service_pb2, name).DESCRIPTOR)


def test_it_listens_only_on_the_host_that_was_asked_for(fast_server):
    port = int(fast_server.grpc_address.rpartition(":")[2])
    addresses = {
        connection.laddr.ip.removeprefix("::ffff:")
        for process in psutil.Process(fast_server.process.pid).children(recursive=True)
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port
    }
    assert addresses == {"127.0.0.1"}


def test_health_metadata_and_config_are_those_of_http(fast_server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("ensemble") and not client.is_model_ready("ensemble", "2")
    assert client.get_server_metadata(as_json=True) == fast_server.http.get("/v2").json()
    assert len(client.get_model_repository_index().models) == 4

    def comparable(tensors):  # protobuf's JSON quotes 64-bit integers
        return [{key: str(value).replace("'", "") for key, value in t.items()} for t in tensors]

    for model in ("ensemble", "preprocessing"):
        metadata = client.get_model_metadata(model, as_json=True)
        config = MessageToDict(client.get_model_config(model).config, False, True)
        for ours, route, key in ((metadata, "", "inputs"), (config, "/config", "output")):
            theirs = fast_server.http.get(f"/v2/models/{model}{route}").json()
            assert comparable(ours[key]) == comparable(theirs[key])


@pytest.mark.parametrize(
    ("model", "required", "is_decoupled"),
    [
        ("ensemble", {"text_input", "max_tokens"}, True),
        ("tensorrt_llm_bls", {"text_input", "max_tokens"}, True),
        ("preprocessing", {"QUERY", "REQUEST_OUTPUT_LEN"}, False),
        ("postprocessing", {"TOKENS_BATCH"}, False),
    ],
)
def test_a_config_says_what_is_optional_and_what_streams(
    fast_server, client, model, required, is_decoupled
):
    over_http = ParseDict(fast_server.http.get(f"/v2/models/{model}/config").json(), ModelConfig())
    assert client.get_model_config(model).config == over_http
    assert {each.name for each in over_http.input if not each.optional} == required
    assert over_http.model_transaction_policy.decoupled == is_decoupled


def test_infer_generates_what_completions_does(fast_server, client):
    inputs = grpc_tensors(
        text_input=column([TEA, PARROTS]),
        max_tokens=column([9, 4], np.int32),
        top_p=column([0.9, 0.9], np.float32),
        seed=column([1, 2**63], np.uint64),
        return_log_probs=column([True, True], bool),
        return_context_logits=column([False, False], bool),
    )
    result = client.infer("ensemble", inputs, request_id="7", compression_algorithm="gzip")
    assert [text.decode() for text in result.as_numpy("text_output")] == [
        TEA + fast_server.text(TEA, max_tokens=9, top_p=0.9, seed=1),
        PARROTS + fast_server.text(PARROTS, max_tokens=4, top_p=0.9, seed=2**63),
    ]
    assert result.as_numpy("output_log_probs").shape == (2, 1, 9)
    assert result.get_response().id == "7"
    assert result.get_response().parameters["weight_version"].string_param


def test_values_may_come_in_typed_lists(channel):
    request = service_pb2.ModelInferRequest(model_name="preprocessing")
    query = request.inputs.add(name="QUERY", datatype="BYTES", shape=[1, 1])
    query.contents.bytes_contents.append(TEA.encode())
    length = request.inputs.add(name="REQUEST_OUTPUT_LEN", datatype="UINT32", shape=[1, 1])
    length.contents.uint_contents.append(5)
    request.outputs.add(name="REQUEST_INPUT_LEN")
    response = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(request)
    assert response.raw_output_contents == [(7).to_bytes(4, "little")]


def test_requests_share_a_stream_and_a_bad_one_fails_alone(server):
    tea = server.text(TEA, max_tokens=16, temperature=0)
    stop = tea[20:31]
    with grpc_stream(server) as (client, arrivals):
        for name, inputs in {
            "pieces": text_tensors(TEA, 16, stream=True, stop_words=stop),
            "bad": text_tensors(TEA, 9000),
            "whole": text_tensors(TEA, 16, stream=False),
            **{f"cut {n}": text_tensors(PARROTS, n, stream=True) for n in range(1, 7)},
        }.items():
            client.async_stream_infer("ensemble", inputs, request_id=name)
        results = defaultdict(list)
        for each in until_closed(client, arrivals):
            results["bad" if isinstance(each, Exception) else each.get_response().id].append(each)

    assert "8192 tokens" in str(*results.pop("bad"))
    assert {name: "".join(map(text_of, pieces)) for name, pieces in results.items()} == {
        "pieces": tea[:31],
        "whole": TEA + tea,
        **{f"cut {n}": server.text(PARROTS, max_tokens=n, temperature=0) for n in range(1, 7)},
    }
    assert len(results["pieces"]) > len(results["whole"]) == 1
    for pieces in results.values():
        assert list(map(is_final, pieces)) == [False] * (len(pieces) - 1) + [True]


def test_each_sequence_of_a_batch_says_which_it_is(fast_server):
    inputs = grpc_tensors(
        text_input=column([TEA, "Hi"]),
        max_tokens=column([5, 5], np.int32),
        top_k=column([40, 40], np.int32),
        seed=column([3, 3], np.uint64),
        num_return_sequences=column([2, 2], np.int32),
    )
    with grpc_stream(fast_server) as (client, arrivals):
        client.async_stream_infer("tensorrt_llm_bls", inputs, enable_empty_final_response=True)
        *results, closing = until_closed(client, arrivals)
    assert is_final(closing) and not closing.get_response().outputs
    assert not any(map(is_final, results))
    assert {
        (each.as_numpy("batch_index")[0][0], each.as_numpy("sequence_index")[0][0]): text_of(each)
        for each in results
    } == {
        (row, choice.index): prompt + choice.text
        for row, prompt in enumerate([TEA, "Hi"])
        for choice in fast_server.complete(prompt, max_tokens=5, top_k=40, seed=3, n=2).choices
    }


def test_a_row_s_beams_come_together_even_if_the_row_is_repeated(fast_server):
    twice = {"max_tokens": 4, "beam_width": 2, "num_return_sequences": 1, "seed": 0}
    inputs = grpc_tensors(
        text_input=column([TEA, TEA]),
        **{name: column([value] * 2, np.int32) for name, value in twice.items()},
    )
    with grpc_stream(fast_server) as (client, arrivals):
        client.async_stream_infer("ensemble", inputs)
        results = until_closed(client, arrivals)
    found = fast_server.complete(TEA, max_tokens=4, n=2, use_beam_search=True, length_penalty=0)
    beams = [(TEA + choice.text).encode() for choice in found.choices]
    assert [each.as_numpy("text_output").tolist() for each in results] == [beams, beams]


def test_cancelling_stops_the_work(server):
    endless = {"prompt": TEA, "max_tokens": 8000, "end_id": -1}
    with (
        grpc_stream(server) as (streaming, _),
        triton.InferenceServerClient(server.grpc_address) as client,
    ):
        for stream in (True, False):
            streaming.async_stream_infer("ensemble", text_tensors(**endless, stream=stream))
        call = client.async_infer("ensemble", text_tensors(**endless), lambda result, error: None)
        wait_until(lambda: server.gauge("running") == 3)
        call.cancel()
        wait_until(lambda: server.gauge("running") == 2, seconds=30)
    wait_until(server.is_idle, seconds=30)
    assert "Traceback" not in server.log


@pytest.mark.parametrize(
    ("model", "inputs", "code", "cause"),
    [
        ("other", text_tensors("Hi", 1), "NOT_FOUND", "no model 'other'"),
        ("鬱" * 9000, text_tensors("Hi", 1), "NOT_FOUND", "no model"),
        ("ensemble", text_tensors("Hi", 1, top_p=2.0), "INVALID_ARGUMENT", "top_p"),
        ("ensemble", text_tensors("Hi", 1, stream=True), "INVALID_ARGUMENT", "ModelStreamInfer"),
        ("ensemble", text_tensors("Hi", 1, lora_task_id=1), "INVALID_ARGUMENT", "lora_task_id"),
        ("ensemble", text_tensors("Hi", 1) * 2, "INVALID_ARGUMENT", "twice"),
        ("ensemble", text_tensors("a" * 2**23, 1), "RESOURCE_EXHAUSTED", "larger than max"),
    ],
    ids=range(7),
)
def test_an_error_has_its_status_and_cause(client, model, inputs, code, cause):
    with pytest.raises(InferenceServerException, match=cause) as caught:
        client.infer(model, inputs)
    assert caught.value.status() == f"StatusCode.{code}"


def test_a_stream_can_ask_for_errors_as_its_status(fast_server):
    with grpc_stream(fast_server, triton_grpc_error="true") as (client, arrivals):
        client.async_stream_infer("ensemble", text_tensors("Hi", -1))
        assert arrivals.get(timeout=60).status() == "StatusCode.INVALID_ARGUMENT"


def test_mangled_and_inflating_messages_leave_a_running_stream_intact(fast_server, client, channel):
    good = service_pb2.ModelInferRequest(model_name="preprocessing")
    good.inputs.add(name="QUERY", datatype="BYTES", shape=[1, 1])
    good.inputs.add(name="REQUEST_OUTPUT_LEN", datatype="INT32", shape=[1, 1])
    good.raw_input_contents.extend([b"\x02\0\0\0Hi", b"\x01\0\0\0"])
    infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")

    def code(content, **options):
        return infer.future(bytes(content), timeout=60, **options).code().name

    rng, codes = random.Random(0), set()
    with grpc_stream(fast_server) as (streaming, arrivals):
        streaming.async_stream_infer("ensemble", text_tensors(TEA, 300, stream=True))
        for _ in range(400):
            content = bytearray(good.SerializeToString())
            for _ in range(rng.randint(1, 2)):
                content[rng.randrange(len(content))] = rng.choice([0, 1, 255, rng.randrange(256)])
            codes.add(code(content))
        assert code(bytes(2**26), compression=grpc.Compression.Gzip) == "RESOURCE_EXHAUSTED"
        streamed = "".join(map(text_of, until_closed(streaming, arrivals)))
    assert codes == {"OK", "INVALID_ARGUMENT", "NOT_FOUND"}
    assert streamed == fast_server.text(TEA, max_tokens=300, temperature=0)
    assert "Traceback" not in fast_server.log
