"""Show a running server's models and replica groups. Exits with 1 if a model is unavailable."""

import argparse
import json
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from lockstep.cli.client.endpoint import Endpoint
from lockstep.deployments.frontend.keys import KEY_VARIABLE
from lockstep.engine.errors import LockstepError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "url",
        nargs="?",
        default="127.0.0.1:8000",
        metavar="URL",
        help="the server (default: %(default)s)",
    )
    add("--api-key", metavar="KEY", help=f"its key (default: the first in ${KEY_VARIABLE})")
    add("--json", action="store_true", help="print the answer of GET /cluster as it is")


def run(options: argparse.Namespace) -> None:
    cluster = Endpoint.at(options.url, options.api_key).get("/cluster", _checked)
    if options.json:
        print(json.dumps(cluster, indent=2))
    else:
        _show(cluster)
    if down := [model["name"] for model in cluster["models"] if model["state"] == "unavailable"]:
        raise LockstepError(f"no replica is ready for {', '.join(down)}")


def _checked(cluster: dict[str, Any]) -> dict[str, Any]:
    if not {"models", "replicas", "failovers"} <= set(cluster):
        raise ValueError("it is not a Lockstep server")
    return cluster


def _show(cluster: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    for model in cluster["models"]:
        facts = [model["state"], model["problem"], model["held"] and f"{model['held']} held"]
        console.print(Text(model["name"], "bold") + ": " + "; ".join(filter(None, facts)))
        table = Table("group", "state", "running", "waiting", "cache", "ranks (node/pid)", box=None)
        for group in cluster["replicas"]:
            if group["model"] == model["name"]:
                table.add_row(*map(str, _row(group)))
        if table.rows:
            console.print(table)
    console.print(f"Requests resumed after a failure: {cluster['failovers']}")


def _row(group: dict[str, Any]) -> list[Any]:
    size = group.get("kv_cache_tokens")
    cache = f"{group['kv_cache_tokens_held'] / size:.0%} of {size:,}" if size else ""
    ranks = " ".join(f"{rank['node']}/{rank['pid']}" for rank in group["ranks"])
    return [group["id"], group["state"], group["running"], group["waiting"], cache, ranks]
