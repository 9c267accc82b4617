"""The models that KServe clients see."""

from lockstep.deployments.frontend.errors import UnknownModelError
from lockstep.deployments.protocols.triton.model import TritonModel
from lockstep.deployments.protocols.triton.processing import POSTPROCESSING, PREPROCESSING
from lockstep.deployments.protocols.triton.text_model import ENSEMBLE

MODELS = {
    "ensemble": ENSEMBLE,
    "tensorrt_llm_bls": ENSEMBLE,
    "preprocessing": PREPROCESSING,
    "postprocessing": POSTPROCESSING,
}


def find_model(name: str, version: str) -> TritonModel:
    """An empty version means the latest."""
    if name not in MODELS:
        raise UnknownModelError(name, list(MODELS))
    if version not in ("", "1"):
        raise UnknownModelError(f"{name}, version {version}")
    return MODELS[name]
