"""What a deploy keeps, where gateways go, and when a new one is ready, decided without Ray."""

from types import SimpleNamespace

import pytest

from lockstep.deployments.application import serve_config
from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.serve.readiness import can_serve
from lockstep.deployments.serve.rollout import merged
from lockstep.engine.errors import StartupError

KEY = "0" * 64


def server(*models, **settings):
    return ServerConfig(version=2, models=list(models), **settings)


def test_a_model_joins_the_running_ones_and_only_the_given_settings_change():
    first, second = {"model": "a", "generation_config": "none"}, {"model": "b"}
    kept = {"host": "0.0.0.0", "port": 9000, "api_key_sha256": [KEY]}
    running = server(first, second, gateways=2, **kept)

    added = merged(running, server({"model": "c"}, gateways=1))
    assert added == server(first, second, {"model": "c"}, **kept)
    changed = merged(running, server({"model": "a", "replicas": 2}))
    assert changed == server({"model": "a", "replicas": 2}, second, gateways=2, **kept)
    assert merged(running, server(first, api_key_sha256=[])).stored()["api_key_sha256"] == []


def test_a_model_that_cannot_join_the_running_ones_is_refused():
    with pytest.raises(StartupError, match="a/b and a-b need served_model_names"):
        merged(server({"model": "a/b"}), server({"model": "a-b"}))
    with pytest.raises(StartupError, match="replace them with --config"):
        merged(None, server({"model": "a"}))


@pytest.mark.parametrize(
    ("host", "gateways", "expected"),
    [
        ("0.0.0.0", 1, {"gateway": 1}),
        ("0.0.0.0", 3, {"gateway": 1, "gateway-spread": 2}),
        ("::", 2, {"gateway": 1, "gateway-spread": 1}),
        ("127.0.0.1", 3, {"gateway": 3}),
        ("10.0.0.1", 2, {"gateway": 2}),
    ],
)
def test_gateways_leave_the_head_only_for_where_callers_could_reach_them(host, gateways, expected):
    config = serve_config(server({"model": "a"}, host=host, gateways=gateways))
    application = config["applications"][0]
    assert {each["name"]: each["num_replicas"] for each in application["deployments"]} == expected
    assert bool(application["args"]) == ("gateway-spread" in expected)
    assert config["proxy_location"] == "Disabled"


def router(name, state):
    elastic = {"min_replicas": 0, "max_replicas": 1} if state.endswith("asleep") else {}
    return SimpleNamespace(
        config=ModelConfig(model=name, **elastic),
        is_ready=state == "linked",
        replicas=SimpleNamespace(problem="a cause" if "broken" in state else None),
    )


@pytest.mark.parametrize(
    ("states", "expected"),
    [
        (["linked"], True),
        (["asleep"], True),
        (["broken"], True),
        (["loading"], False),
        (["loaded"], False),
        (["loaded, but broken for this gateway"], True),
        (["loaded, and may fall asleep"], False),
        (["linked", "loaded"], False),
        (["linked", "loading"], True),
        (["asleep", "loading"], True),
        (["broken", "loading"], False),
    ],
)
def test_a_new_gateway_waits_only_for_what_it_could_serve(states, expected):
    routers = [router(str(number), state) for number, state in enumerate(states)]
    loaded = [f"lockstep-{number}" for number, state in enumerate(states) if "loaded" in state]
    assert can_serve(routers, loaded) == expected
