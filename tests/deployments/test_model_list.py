"""What /v1/models says, on a simulated cluster."""

from importlib.metadata import version

import httpx
from starlette.applications import Starlette

from lockstep.deployments.http.access import Access
from lockstep.deployments.protocols.openai.routes import openai_routes
from support.loops import until
from support.simulation.clusters import Cluster, simulate


def test_the_context_is_still_known_after_a_live_change(tiny_model):
    async def scenario(clock):
        cluster = Cluster(clock, tiny_model)
        gateway, _ = await cluster.add_gateway(), cluster.add_group()
        await until(lambda: gateway.router.is_ready)
        routes = Starlette(routes=openai_routes())
        transport = httpx.ASGITransport(Access(routes, gateway.catalog))
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            before = (await client.get("/v1/models/m")).json()
            cluster.config = cluster.config.model_copy(update={"queue_timeout": 9})
            await cluster.configure(gateway)
            assert (await client.get("/v1/models")).json()["data"] == [before]
        assert before["max_model_len"] > 0

    simulate(scenario)


def test_vllm_s_small_routes(fast_server):
    get = fast_server.http.get
    assert get("/ping").is_success and fast_server.http.post("/ping").is_success
    assert get("/version").json() == {"version": version("lockstep-serve")}
    assert get("/load").json()["server_load"] >= 0
    info = get("/tokenizer_info").json()
    assert (info["eos_token"], "<|im_start|>" in info["chat_template"]) == ("<|im_end|>", True)
