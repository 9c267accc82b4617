"""Copies a snapshot of weights or of an adapter from whichever node has it."""

from collections import deque
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from lockstep.cluster.replica.state_store import model_key
from lockstep.engine.checkpoint.snapshots import find_snapshot
from lockstep.engine.errors import StartupError

_PIECE_BYTES = 32 * 2**20
_PIECES_AT_ONCE = 2
_TIMEOUT_S = 60


def snapshot_root(model: str) -> Path:
    """On this node. It lies with Ray's other files of the session, and goes with them."""
    context = ray.get_runtime_context()
    return Path(context.get_temp_dir(), context.get_session_name(), "lockstep", model_key(model))


def fetch_snapshot(model: str, digest: str, folder: Path) -> None:
    here = ray.get_runtime_context().get_node_id()
    for node in (it["NodeID"] for it in ray.nodes() if it["Alive"] and it["NodeID"] != here):
        try:
            if files := ray.get(_on(node, _list, model, digest), timeout=_TIMEOUT_S):
                for path, size in files.items():
                    _copy(node, path, size, folder / Path(path).name)
                return
        except RayError:
            continue
    raise StartupError("no other node has it")


def _copy(node: str, path: str, size: int, target: Path) -> None:
    pieces: deque[Any] = deque()
    with target.open("wb") as file:
        for start in range(0, size, _PIECE_BYTES):
            pieces.append(_on(node, _read, path, start))
            while len(pieces) >= _PIECES_AT_ONCE or (pieces and start + _PIECE_BYTES >= size):
                file.write(ray.get(pieces.popleft(), timeout=_TIMEOUT_S))


def _on(node: str, task: Any, *arguments: Any) -> Any:
    place = NodeAffinitySchedulingStrategy(node, soft=False)
    return task.options(scheduling_strategy=place, num_cpus=0).remote(*arguments)


@ray.remote
def _list(model: str, digest: str) -> dict[str, int]:
    folder = find_snapshot(snapshot_root(model), digest)
    return {str(path): path.stat().st_size for path in folder.iterdir()} if folder else {}


@ray.remote
def _read(path: str, start: int) -> bytes:
    with Path(path).open("rb") as file:
        file.seek(start)
        return file.read(_PIECE_BYTES)
