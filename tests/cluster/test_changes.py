"""Adapters and new weights reach every replica and gateway, and outlast them."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from safetensors.torch import load_file

from lockstep import LockstepError, WeightSender
from support.adapters import write_adapter
from support.clusters import ray_cluster
from support.engines import driving, request
from support.models import trained_copy
from support.servers import Server, wait_until
from support.traffic import listen

pytestmark = pytest.mark.cluster

KEYS = """keys:
  - {name: trainer, key: unused, admin: true}
  - {name: user, key: user}
  - {name: tenant, key: tenant, models: [first]}
"""
PROBE = {"prompt": [5, 6, 7] * 9, "seed": 1, "max_tokens": 8, "logprobs": 0, "ignore_eos": True}
LONG = PROBE | {"n": 8, "max_tokens": 990}


@pytest.fixture(scope="module")
def files(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for seed, name in enumerate(["first", "second", "third"]):
        write_adapter(tiny_model, folder / name, seed)
    (folder / "keys.yaml").write_text(KEYS)
    return folder


@pytest.fixture(scope="module")
def cluster(tiny, files):
    changeable = {"enable_weight_updates": True, "enable_lora": True, "max_loras": 1}
    model = (
        tiny | changeable | {"tp": 2, "replicas": 2, "lora_modules": [f"first={files / 'first'}"]}
    )
    with ray_cluster(2, 2) as running:
        running.deploy(model, gateways=2, api_keys_file=str(files / "keys.yaml"))
        yield running


def post(server, route, key="unused", **body):
    """On a connection of its own, which either gateway may take."""
    return httpx.post(
        server.url + route, json=body, headers={"authorization": f"Bearer {key}"}, timeout=120
    )


def change(server, route, **body):
    answer = post(server, route, **body)
    assert answer.status_code == 200, answer.text
    return answer.json()


def everywhere(server, model="tiny"):
    """The one answer that many calls at once get, on both groups."""

    def ask(number):
        reply = change(server, "/v1/completions", model=model, cache_salt=str(number), **PROBE)
        return tuple(reply["choices"][0]["logprobs"]["token_logprobs"]), reply["weight_version"]

    with ThreadPoolExecutor(8) as pool:
        (only,) = set(pool.map(ask, range(16)))
    return only


def fresh(folder):
    settings = {name: value for name, value in PROBE.items() if name != "prompt"}
    with driving(folder) as driver:
        return tuple(
            it.logprob for it in driver.run(request(PROBE["prompt"], **settings))[0].tokens
        )


def kill(groups):
    for group in groups:
        psutil.Process(group["ranks"][-1]["pid"]).kill()


def restart_all(server):
    kill(groups := server.replicas())
    old = {group["id"] for group in groups}
    wait_until(lambda: len({group["id"] for group in server.replicas()} - old) == 2, 300)


def names(server):
    return [card.id for card in server.client.models.list().data]


def test_adapters_come_and_go_on_every_replica_at_once(server, files):
    load = {"lora_name": "new", "lora_path": str(files / "first")}
    change(server, "/v1/load_lora_adapter", **load)
    assert names(server) == ["tiny", "first", "new"]
    assert everywhere(server, "new") == everywhere(server, "first") != everywhere(server)

    load |= {"lora_path": str(files / "second")}
    assert "load_inplace" in post(server, "/v1/load_lora_adapter", **load).text
    change(server, "/v1/load_lora_adapter", **load, load_inplace=True)
    assert everywhere(server, "new") != everywhere(server, "first")

    change(server, "/v1/unload_lora_adapter", lora_name="new")
    assert {
        post(server, "/v1/completions", model="new", **PROBE).status_code for _ in range(8)
    } == {404}
    assert post(server, "/v1/unload_lora_adapter", lora_name="new").status_code == 404
    assert (
        "another model's"
        in post(server, "/v1/load_lora_adapter", **load | {"lora_name": "tiny"}).text
    )


def test_a_request_goes_to_the_replica_that_holds_its_adapter(server, files):
    def slots():
        return sorted(group["adapters"] for group in server.replicas())

    change(server, "/v1/load_lora_adapter", lora_name="other", lora_path=str(files / "second"))
    try:
        # From here on, one connection: a gateway learns of the other's calls a heartbeat late.
        wait_until(lambda: everywhere(server, "other") and slots() == [["other"], ["other"]])
        wait_until(server.is_idle)
        for number in range(6):
            body = {"model": "first", "prompt": [number + 5]}
            server.http.post("/v1/completions", json=body).raise_for_status()
        assert slots() == [["first"], ["other"]]
    finally:
        change(server, "/v1/unload_lora_adapter", lora_name="other")


def test_wrong_files_are_refused_and_the_server_goes_on(server, files, tiny_model, tmp_path):
    before = everywhere(server)
    cut = shutil.copytree(files / "first", tmp_path / "cut") / "adapter_model.safetensors"
    cut.write_bytes(cut.read_bytes()[:5000])
    refusal = post(server, "/v1/load_lora_adapter", lora_name="cut", lora_path=str(cut.parent))
    assert (refusal.status_code, "the adapter cut" in refusal.text) == (400, True)
    bad = trained_copy(
        tiny_model, tmp_path / "bad", lambda it: it | {"lm_head.weight": it["lm_head.weight"] / 0}
    )
    refusal = post(server, "/update_weights_from_disk", model_path=str(bad))
    assert (refusal.status_code, "lm_head.weight holds a NaN" in refusal.text) == (400, True)
    assert (everywhere(server), names(server)) == (before, ["tiny", "first"])


def test_only_an_admin_changes_a_model_and_a_key_may_have_one_adapter(server):
    routes = [
        *("/v1/load_lora_adapter", "/v1/unload_lora_adapter", "/update_weights_from_disk"),
        *("/pause", "/resume", "/reset_prefix_cache", "/init_weight_transfer_engine"),
        *("/start_weight_update", "/update_weights", "/finish_weight_update"),
    ]
    assert {post(server, route, "user").status_code for route in routes} == {403}
    assert {post(server, route, "wrong").status_code for route in routes} == {401}
    asked = [
        post(server, "/v1/completions", "tenant", model=name, **PROBE) for name in ("first", "tiny")
    ]
    assert [each.status_code for each in asked] == [200, 403]
    assert names(Server(None, server.url, None, key="tenant")) == ["first"]


def test_an_update_waits_for_replies_and_holds_new_ones(server, tiny_model, tmp_path):
    expected, trained = listen(server.http, LONG), trained_copy(tiny_model, tmp_path / "model")
    with ThreadPoolExecutor() as pool:
        updates = []

        def update():
            updates.append(
                pool.submit(change, server, "/update_weights_from_disk", model_path=str(trained))
            )

        assert listen(server.http, LONG, on_first_event=update) == expected
        version = updates[0].result()["weight_version"]
    assert everywhere(server) == (fresh(trained), version)


def test_a_pause_holds_requests_and_a_kept_reply_names_both_versions(server, tiny_model, tmp_path):
    (_, first), trained = everywhere(server), trained_copy(tiny_model, tmp_path / "model", seed=1)
    with ThreadPoolExecutor() as pool:
        kept = pool.submit(change, server, "/v1/completions", **LONG | {"n": 64})
        wait_until(lambda: server.gauge("running") > 16)  # the gauges may still count the probes
        change(server, "/pause?mode=keep&clear_cache=false")
        held = pool.submit(change, server, "/v1/completions", **PROBE)
        second = change(server, "/update_weights_from_disk", model_path=str(trained))[
            "weight_version"
        ]
        assert server.http.get("/is_paused").json() == {"is_paused": True}
        assert not (kept.done() or held.done())
        change(server, "/resume")
        assert [each.result()["weight_version"] for each in (kept, held)] == [
            f"{first},{second}",
            second,
        ]


def test_a_stream_on_an_adapter_survives_its_group_though_it_was_unloaded(server, files):
    change(server, "/v1/load_lora_adapter", lora_name="brief", lora_path=str(files / "third"))
    expected = listen(server.http, body := LONG | {"model": "brief", "n": 32})

    wait_until(server.is_idle)

    def unload_and_kill():
        change(server, "/v1/unload_lora_adapter", lora_name="brief")
        wait_until(lambda: server.gauge("running"))
        kill([max(server.replicas(), key=lambda group: group["running"])])

    assert listen(server.http, body, on_first_event=unload_and_kill) == expected
    wait_until(lambda: server.http.get("/cluster").json()["failovers"], 10)


def test_broadcast_weights_and_an_adapter_outlast_every_replica_and_their_files(
    cluster, server, files, tiny_model, tmp_path
):
    trained = trained_copy(tiny_model, tmp_path / "model", seed=2)
    with pytest.raises(LockstepError, match="403"):
        WeightSender(server.url, api_key="user")
    with WeightSender(server.url, api_key=server.key) as sender:
        with pytest.raises(LockstepError, match="no place for"):
            sender.send([("stranger", load_file(trained / "model.safetensors")["lm_head.weight"])])
        version = sender.send(load_file(trained / "model.safetensors").items())
    adapter = shutil.copytree(files / "second", tmp_path / "adapter")
    change(server, "/v1/load_lora_adapter", lora_name="lasting", lora_path=str(adapter))
    shutil.rmtree(adapter)
    expected = (fresh(trained), version), everywhere(server, "lasting")
    assert everywhere(server) == expected[0]

    restart_all(server)
    assert (everywhere(server), everywhere(server, "lasting")) == expected
    assert "no replica is connected" in post(server, "/start_weight_update").text

    # These nodes share a disk, so a copy from one to another must be asked for.
    (copy := tmp_path / "copy").mkdir()
    cluster.drive(
        "from pathlib import Path\n"
        "from lockstep.cluster.replica import snapshot_transfer\n"
        "snapshot_transfer._PIECE_BYTES = 2**17\n"
        f"snapshot_transfer.fetch_snapshot('tiny', {version!r}, Path({str(copy)!r}))"
    )
    (received,) = copy.iterdir()
    assert load_file(received)["lm_head.weight"].equal(
        load_file(trained / "model.safetensors")["lm_head.weight"]
    )
