"""The model repository: the models that KServe clients see, over HTTP and gRPC alike."""

from typing import Any

from lockstep.deployments.frontend.errors import UnknownModelError
from lockstep.deployments.protocols.triton.inputs import Inputs
from lockstep.deployments.protocols.triton.model import MAX_BATCH, Declared, TritonModel
from lockstep.deployments.protocols.triton.processing import POSTPROCESSING, PREPROCESSING
from lockstep.deployments.protocols.triton.text_model import ENSEMBLE

Json = dict[str, Any]

MODELS = {
    "ensemble": ENSEMBLE,
    "tensorrt_llm_bls": ENSEMBLE,
    "preprocessing": PREPROCESSING,
    "postprocessing": POSTPROCESSING,
}
SERVER_METADATA = {
    "name": "lockstep",
    "version": "2",
    "extensions": ["binary_tensor_data", "model_configuration"],
}
# Triton cannot say "one of these", so both spellings of `sequence_length` count as optional.
_REQUIRED = {
    *(name for name, field in Inputs.model_fields.items() if field.is_required()),
    *("QUERY", "REQUEST_OUTPUT_LEN", "TOKENS_BATCH"),
}


def find_model(name: str, version: str) -> TritonModel:
    """The model of this name. An empty version means the latest."""
    if name not in MODELS:
        raise UnknownModelError(name, list(MODELS))
    if version not in ("", "1"):
        raise UnknownModelError(f"{name}, version {version}")
    return MODELS[name]


def repository_index(is_ready: bool) -> list[Json]:
    state = "READY" if is_ready else "UNAVAILABLE"
    return [{"name": name, "version": "1", "state": state} for name in MODELS]


def model_metadata(name: str, version: str) -> Json:
    def describe(tensors: Declared) -> list[Json]:
        return [
            {"name": tensor, "datatype": kind, "shape": [-1, *shape]}
            for tensor, (kind, shape) in tensors.items()
        ]

    model = find_model(name, version)
    return {
        "name": name,
        "versions": ["1"],
        "platform": "lockstep",
        "inputs": describe(model.inputs),
        "outputs": describe(model.outputs),
    }


def model_config(name: str, version: str) -> Json:
    def describe(tensors: Declared) -> list[Json]:
        return [
            {"name": tensor, "data_type": f"TYPE_{kind.replace('BYTES', 'STRING')}", "dims": shape}
            for tensor, (kind, shape) in tensors.items()
        ]

    model = find_model(name, version)
    return {
        "name": name,
        "platform": "lockstep",
        "backend": "lockstep",
        "max_batch_size": MAX_BATCH,
        "model_transaction_policy": {"decoupled": model is ENSEMBLE},  # it alone streams
        "input": [
            each | {"optional": each["name"] not in _REQUIRED} for each in describe(model.inputs)
        ],
        "output": describe(model.outputs),
    }
