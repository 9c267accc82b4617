"""A trainer's side of a weight update, for trainers that have no vLLM client or no GPU."""

import json
import socket
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from contextlib import suppress
from threading import Thread
from typing import Any, Self, TypeVar
from urllib.error import HTTPError, URLError
from urllib.parse import urlencode, urlsplit
from urllib.request import Request, urlopen

import torch
from torch import Tensor

from lockstep.engine.devices.device import Device, Gpu
from lockstep.engine.distributed.trainer_group import join_trainer_group
from lockstep.engine.distributed.world import address_towards
from lockstep.engine.errors import LockstepError
from lockstep.engine.weight_transfer import InitInfo, UpdateInfo

_Result = TypeVar("_Result")

_BUFFER_BYTES = 2**28


class WeightSender:
    """Broadcasts weights to every rank of a server that has `--enable-weight-updates`.

    It uses NCCL from the current GPU if the server has GPUs, and otherwise Gloo.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        *,
        model: str | None = None,
        api_key: str | None = None,
        port: int = 0,
        timeout_s: float = 300,
    ) -> None:
        """The ranks connect to this machine at `port`. By default, that is any free one."""
        self._url, self._query = (
            url.rstrip("/").removesuffix("/v1"),
            {"model": model} if model else {},
        )
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        transfer = self._call("/server_info")["vllm_config"]["weight_transfer_config"]
        if transfer is None:
            raise LockstepError(f"{self._url} needs --enable-weight-updates")
        on_gpu = transfer["backend"] == "nccl"
        self._device = Gpu(torch.cuda.current_device(), timeout_s) if on_gpu else Device()
        address = address_towards(urlsplit(self._url).hostname or "")
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        listener = socket.create_server((address, port), family=family)
        self._init = InitInfo(
            master_address=address,
            master_port=listener.getsockname()[1],
            world_size=self._call("/get_world_size")["world_size"] + 1,
            packed=True,
            packed_buffer_size_bytes=_BUFFER_BYTES,
        )
        self._group = self._beside(
            "/init_weight_transfer_engine",
            {"init_info": self._init.model_dump()},
            lambda: join_trainer_group(self._init, 0, self._device, timeout_s, listener),
        )

    def send(self, named_tensors: Iterable[tuple[str, Tensor]]) -> str:
        """Has the server take these weights, and keep any others. Returns their version."""
        tensors = dict(named_tensors)
        update = UpdateInfo(
            names=list(tensors),
            dtype_names=[str(each.dtype).removeprefix("torch.") for each in tensors.values()],
            shapes=[list(each.shape) for each in tensors.values()],
        )

        def broadcast() -> None:
            for some in update.broadcasts(self._init):
                flat = (tensors[each.name].detach().contiguous().view(-1) for each in some)
                self._group.broadcast(
                    torch.cat([it.view(torch.uint8).to(self._device.torch) for it in flat])
                )

        self._call("/start_weight_update", {})
        self._beside("/update_weights", {"update_info": update.model_dump()}, broadcast)
        return str(self._call("/finish_weight_update", {})["weight_version"])

    def close(self) -> None:
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _beside(self, route: str, body: dict[str, Any], work: Callable[[], _Result]) -> _Result:
        """Does the trainer's part while the server does its own. A refusal ends the wait."""
        answer, result = _in_background(lambda: self._call(route, body)), _in_background(work)
        calls: list[Future[Any]] = [answer, result]
        done, _ = wait(calls, return_when=FIRST_EXCEPTION)
        if answer in done:
            answer.result()
        try:
            return result.result()
        except RuntimeError as error:  # Gloo's own words are of no help
            raise LockstepError("a replica was lost: make a new WeightSender") from error

    def _call(self, route: str, body: dict[str, Any] | None = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        headers = self._headers | {"content-type": "application/json"}
        try:
            with urlopen(
                Request(f"{self._url}{route}?{urlencode(self._query)}", content, headers)
            ) as answer:
                return json.load(answer)
        except HTTPError as error:
            cause = error.read().decode(errors="replace")
            with suppress(ValueError, LookupError, TypeError):
                cause = json.loads(cause)["error"]["message"]
            raise LockstepError(f"{route} answered {error.code}: {cause}") from error
        except URLError as error:
            raise LockstepError(f"{self._url} did not answer: {error.reason}") from error


def _in_background(work: Callable[[], _Result]) -> Future[_Result]:
    """On a daemon thread, since a collective that the server has refused never returns."""

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    result = Future[_Result]()
    Thread(target=run, daemon=True).start()
    return result
