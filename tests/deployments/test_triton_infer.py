"""KServe v2 over HTTP, through the real `tritonclient`."""

import gzip
import json
import random
import zlib

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from support.kserve import column

PROMPTS = ["Here is how to make tea:", "鬱蒼"]


@pytest.fixture(scope="module")
def client(fast_server):
    with triton.InferenceServerClient(fast_server.url.removeprefix("http://")) as connected:
        yield connected


def tensors(binary=True, **arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array, binary
        )
        for name, array in arrays.items()
    ]


def test_health_metadata_and_config(client):
    assert (
        client.is_server_live()
        and client.is_server_ready()
        and client.is_model_ready("ensemble", "1")
    )
    assert not client.is_model_ready("other")
    assert "binary_tensor_data" in client.get_server_metadata()["extensions"]
    assert {
        "name": "text_input",
        "datatype": "BYTES",
        "shape": [-1, 1],
    } in client.get_model_metadata("ensemble")["inputs"]
    assert client.get_model_config("postprocessing")["output"][0]["data_type"] == "TYPE_STRING"
    assert len(client.get_model_repository_index()) == 4


@pytest.mark.parametrize(
    ("binary", "compression"), [(True, None), (False, "gzip"), (True, "deflate")]
)
def test_a_batch_generates_what_completions_does(fast_server, client, binary, compression):
    inputs = tensors(
        binary,
        text_input=column(PROMPTS),
        max_tokens=column([9, 4], np.uint32),
        top_k=column([40, 40], np.int32),
        random_seed=column([1, 2**63], np.uint64),
        return_log_probs=column([True, True], bool),
    )
    result = client.infer(
        "tensorrt_llm_bls", inputs, request_id="7", request_compression_algorithm=compression
    )
    expected = [
        prompt + fast_server.text(prompt, max_tokens=count, top_k=40, seed=seed)
        for prompt, count, seed in zip(PROMPTS, (9, 4), (1, 2**63), strict=True)
    ]
    assert [text.decode() for text in result.as_numpy("text_output")] == expected
    assert result.as_numpy("output_log_probs").shape == (2, 1, 9)
    assert result.get_response()["id"] == "7"


@pytest.mark.parametrize(
    ("integer", "length_name"), [(np.uint32, "sequence_length"), (np.int32, "SEQUENCE_LENGTH")]
)
def test_preprocessing_and_postprocessing_return_the_prompt(client, integer, length_name):
    words = np.array([[" the water", " tea"], ["", ""]], object)
    inputs = tensors(
        QUERY=column(PROMPTS), REQUEST_OUTPUT_LEN=column([5, 5], integer), STOP_WORDS_DICT=words
    )
    encoded = client.infer("preprocessing", inputs)
    tokens, stops = encoded.as_numpy("INPUT_ID"), encoded.as_numpy("STOP_WORDS_IDS")
    assert tokens.dtype == integer
    assert stops[:, 1].tolist() == [[2, 3, -1], [-1, -1, -1]]
    assert encoded.as_numpy("BAD_WORDS_IDS").shape == (2, 2, 0)

    inputs = tensors(
        TOKENS_BATCH=tokens[:, None], **{length_name: encoded.as_numpy("REQUEST_INPUT_LEN")}
    )
    wanted = [triton.InferRequestedOutput("OUTPUT", binary_data=False)]
    assert (
        client.infer("postprocessing", inputs, outputs=wanted).as_numpy("OUTPUT").tolist()
        == PROMPTS
    )


def test_naming_an_output_is_enough_to_get_it(client):
    inputs = tensors(text_input=column(PROMPTS, object), max_tokens=column([3, 3], np.uint32))
    result = client.infer(
        "ensemble", inputs, outputs=[triton.InferRequestedOutput("cum_log_probs")]
    )
    assert (result.as_numpy("cum_log_probs") < 0).tolist() == [[True], [True]]


def test_inputs_are_declared_with_tensorrt_llm_s_types(client):
    inputs = client.get_model_metadata("ensemble")["inputs"]
    declared = {each["name"]: (each["datatype"], each["shape"][1]) for each in inputs}
    assert (
        declared.items()
        >= {
            "text_input": ("BYTES", 1),
            "stop_words": ("BYTES", -1),
            "embedding_bias_weights": ("FP32", -1),
            "length_penalty": ("FP32", 1),
            "min_length": ("INT32", 1),
            "random_seed": ("UINT64", 1),
            "stream": ("BOOL", 1),
            "guided_decoding_guide_type": ("BYTES", 1),
        }.items()
    )


def test_errors_reach_the_client_with_their_cause(client):
    with pytest.raises(InferenceServerException, match="max_tokens: field required"):
        client.infer("ensemble", tensors(text_input=column(["Hi"])))
    with pytest.raises(InferenceServerException, match="lora_weights"):
        client.infer("ensemble", tensors(lora_weights=column([1], np.float16)))


def test_bad_bodies_are_refused_beside_a_stream_that_stays_intact(fast_server):
    one = tensors(text_input=column(["Hi"]), max_tokens=column([1], np.int32))
    body, size = triton.InferenceServerClient.generate_request_body(one)
    packed = gzip.compress(body)

    def status(content, encoding="gzip", length=size):
        headers = {"content-encoding": encoding, "inference-header-content-length": str(length)}
        url = "/v2/models/ensemble/infer"
        return fast_server.http.post(url, content=content, headers=headers).status_code

    fields = {"max_tokens": 300, "temperature": 0}
    running = fast_server.complete(PROMPTS[0], stream=True, **fields)
    assert [status(packed), status(zlib.compress(body), "DEFLATE")] == [200, 200]
    assert [status(gzip.compress(b" " * 2**27)), status(body, "br")] == [413, 415]
    assert {status(packed[:cut]) for cut in (0, 1, 10, 50, -9, -1)} == {400}
    assert {status(body), status(packed + b"more"), status(packed, "identity")} == {400}
    lengths = ["", "-1", "1e3", "9" * 5000, 0, size - 1, size + 1, len(body) + 1]
    assert {status(packed, length=length) for length in lengths} == {400}
    claims_4_gib = body[:size] + b"\xff" * 4 + body[size + 4 :]
    assert {status(each, "identity") for each in (claims_4_gib, body[:-1], body + b"0")} == {400}
    assert "".join(each.choices[0].text for each in running) == fast_server.text(
        PROMPTS[0], **fields
    )


@pytest.mark.parametrize("model", ["ensemble", "preprocessing", "postprocessing"])
def test_mangled_tensors_are_never_the_server_s_fault(fast_server, model):
    one = column([1], np.int32)
    arrays = {
        "ensemble": {"text_input": column(["Hi"]), "max_tokens": one, "stop_words": column(["a"])},
        "preprocessing": {
            "QUERY": column(["Hi"]),
            "REQUEST_OUTPUT_LEN": one,
            "BAD_WORDS_DICT": column(["a"]),
        },
        "postprocessing": {"TOKENS_BATCH": one, "sequence_length": one},
    }[model]
    oddities = {
        "shape": [[], [0], [1], [1, 0], [1, 1, 1], [2**20] * 2, [-1], [2**20, 0]],
        "datatype": ["BYTES", "BOOL", "FP32", "UINT8", "INT64", "BF16"],
        "data": [None, [], [[1], 2], ["a"], [None], [{}], [-1], [1e99], [10**30], [1.5]],
        "parameters": [{}, {"binary_data_size": 0}, {"binary_data_size": 10**30}],
    }
    rng, statuses = random.Random(0), set()
    for _ in range(150):
        body, size = triton.InferenceServerClient.generate_request_body(
            tensors(rng.random() < 0.3, **arrays)
        )
        header, binary = json.loads(body[:size]), bytearray(body[size:] if size else b"")
        for field in rng.sample(sorted(oddities), rng.randint(0, 2)):
            rng.choice(header["inputs"])[field] = rng.choice(oddities[field])
        if binary and model != "ensemble":
            binary[rng.randrange(len(binary))] = rng.randrange(256)
        prefix = json.dumps(header).encode()
        headers = {"inference-header-content-length": str(len(prefix))}
        response = fast_server.http.post(
            f"/v2/models/{model}/infer", content=prefix + binary, headers=headers
        )
        assert response.status_code < 500, header
        statuses.add(response.status_code)
    assert statuses == {200, 400}
