"""What /health says of models and of background tasks."""

import asyncio
import logging

import httpx
from starlette.applications import Starlette

from lockstep.deployments.config import ServerConfig
from lockstep.deployments.http.errors import ERROR_HANDLERS
from lockstep.deployments.monitoring.status import status_routes
from support.simulation.clusters import Cluster, Gateway, simulate


class TwoModels(Cluster):
    """Only `m` has groups."""

    async def find_groups(self, config):
        return await super().find_groups(config) if config.name == "m" else set()


async def health(gateway, query=""):
    app = Starlette(routes=status_routes(gateway.catalog), exception_handlers=ERROR_HANDLERS)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        answer = await client.get(f"http://localhost/health{query}")
    return answer.json() if answer.is_success else answer.status_code


def test_a_model_that_fails_does_not_take_the_others_out_of_service(tiny_model):
    async def scenario(clock):
        cluster = TwoModels(clock, tiny_model)
        gateway, group = Gateway(cluster), cluster.add_group()
        other = cluster.config.model_copy(update={"served_model_name": "other"})
        gateway.catalog.configure(ServerConfig(models=[cluster.config, other]))
        await asyncio.sleep(5)
        assert await health(gateway) == 503  # the other is loading for the first time
        cluster.fail_to_start(is_final=True)
        await asyncio.sleep(5)
        assert await health(gateway) == {"status": "degraded"}
        assert await health(gateway, "?all=true") == 503
        cluster.problem = None
        await asyncio.sleep(5)
        assert await health(gateway) == {"status": "degraded"}
        group.kill()
        await asyncio.sleep(1)
        assert await health(gateway) == 503

    simulate(scenario)


def test_a_task_that_dies_is_logged_restarted_and_shown(tiny_model, caplog, monkeypatch):
    logger = logging.getLogger("lockstep.deployments.background")
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(logger, "handlers", [caplog.handler])

    async def scenario(clock):
        cluster = Cluster(clock, tiny_model)
        find_groups, failures = cluster.find_groups, [1]

        async def failing(config):
            if failures:
                raise KeyError(failures.pop())
            return await find_groups(config)

        cluster.find_groups = failing
        cluster.add_group()
        gateway = await cluster.add_gateway()
        await asyncio.sleep(1)
        assert await health(gateway) == {"status": "ok", "restarted_tasks": {"discovery": 1}}
        failures += range(20)
        await asyncio.sleep(4)
        assert await health(gateway) == 503
        await asyncio.sleep(10)
        assert await health(gateway) == {"status": "ok", "restarted_tasks": {"discovery": 21}}

    simulate(scenario)
    assert "'discovery' failed" in caplog.text and "KeyError" in caplog.text
