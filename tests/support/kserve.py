"""Calls a server through the real `tritonclient`."""

from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import numpy as np
import tritonclient.grpc as triton
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype

_SERVICE = service_pb2.DESCRIPTOR.services_by_name["GRPCInferenceService"]
GRPC_PROBES = {"ServerLive", "ServerReady"}


def column(values, dtype=object):
    return np.array(values, dtype)[:, None]


def grpc_tensors(**arrays):
    return [
        triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(
            array
        )
        for name, array in arrays.items()
    ]


def text_tensors(prompt, max_tokens, **more):
    """One row. Python's integers become INT32, and its floats FP32."""
    types = {str: object, int: np.int32, float: np.float32, bool: bool}
    values = {"text_input": prompt, "max_tokens": max_tokens} | more
    return grpc_tensors(
        **{name: column([each], types[type(each)]) for name, each in values.items()}
    )


@contextmanager
def grpc_stream(server, **headers):
    """Yields a client with its stream open, and a queue of each result or error."""
    arrivals = SimpleQueue()
    with triton.InferenceServerClient(server.grpc_address) as client:
        client.start_stream(lambda result, error: arrivals.put(error or result), headers=headers)
        try:
            yield client, arrivals
        finally:
            client.stop_stream(cancel_requests=True)


def grpc_refusals(server, key=None):
    """Sends an empty message to every call of Triton's that is served: which refuse the key?"""
    metadata = [("authorization", f"Bearer {key}")] if key else []
    codes = {}
    with grpc.insecure_channel(server.grpc_address) as channel:
        for method in _SERVICE.methods:
            call = channel.stream_stream(f"/{_SERVICE.full_name}/{method.name}")
            responses = call(iter([b""]), metadata=metadata, timeout=60)
            codes[method.name] = _final_code(responses)
    return {
        name: code == grpc.StatusCode.UNAUTHENTICATED
        for name, code in codes.items()
        if code != grpc.StatusCode.UNIMPLEMENTED
    }


def _final_code(responses):
    try:
        list(responses)
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK
