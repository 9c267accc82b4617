"""The deployment that holds clients' sockets and speaks the protocols."""

from starlette.applications import Starlette

from lockstep.deployments.config import ModelConfig
from lockstep.deployments.errors import ERROR_HANDLERS
from lockstep.deployments.openai.routes import openai_routes
from lockstep.deployments.served_model import ServedModel
from lockstep.deployments.status import status_routes
from lockstep.deployments.triton.routes import triton_routes
from lockstep.deployments.yuan import yuan_routes
from lockstep.engine.logs import log_to_stderr


class Gateway:
    def __init__(self, configs: list[ModelConfig], replicas: list[object]) -> None:
        """`replicas` only ties the groups' deployments into the application.

        Requests go straight to each group's leader: a stream through a Serve handle costs more
        CPU for each token than a small model does.
        """
        log_to_stderr()
        self._models = [ServedModel(config) for config in configs]

    def __serve_build_asgi_app__(self) -> Starlette:
        routes = [*openai_routes(self._models), *status_routes(self._models)]
        default_model = self._models[0]
        routes += [*triton_routes(default_model), *yuan_routes(default_model)]
        return Starlette(routes=routes, exception_handlers=ERROR_HANDLERS)
