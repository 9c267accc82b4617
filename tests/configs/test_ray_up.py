"""`ray up` over SSH, for real, with one group that spans both machines."""

import httpx
import pytest

from support.servers import wait_until

pytestmark = pytest.mark.cluster


def test_it_ends_once_a_group_across_both_machines_has_answered(launched):
    assert "has answered a request" in launched.output
    assert "Traceback" not in launched.output
    server = launched.gateways[0]
    (group,) = server.replicas()
    assert {rank["node"] for rank in group["ranks"]} == {host.address for host in launched.hosts}
    assert server.complete("The old", max_tokens=5, ignore_eos=True).usage.completion_tokens == 5


def test_each_machine_has_a_gateway_that_takes_calls_itself(launched):
    for host, gateway in zip(launched.hosts, launched.gateways, strict=True):
        assert (len(host.processes("lockstep:gateway")), host.processes("ProxyActor")) == (1, [])
        assert gateway.answers("/v1/models")


def test_settings_files_and_keys_reach_the_nodes_as_they_were_given(launched):
    server = launched.gateways[0]
    assert server.model == 'it\'s $(a) "name": `b` !c %s'
    rendered = server.complete("tea, shipped", max_tokens=1, add_special_tokens=False)
    assert server.chat("tea", max_tokens=1).usage.prompt_tokens == rendered.usage.prompt_tokens
    assert httpx.get(f"{server.url}/v1/models").status_code == 401
    assert server.key not in launched.file.read_text()


def test_every_node_asks_for_the_token_that_ray_up_made(launched):
    token = (launched.folder / ".ray" / "auth_token").read_text().strip()
    for host in launched.hosts:
        url = f"http://{host.address}:52365/logs/"
        assert httpx.get(url).status_code == 401
        assert httpx.get(url, headers={"authorization": f"Bearer {token}"}).is_success


@pytest.mark.timeout(1200)
def test_down_leaves_nothing_running_and_up_brings_back_the_same_answers(launched):
    def answer():
        return launched.gateways[0].text("The old", seed=1, max_tokens=20, ignore_eos=True)

    def leftovers():
        names = {process.name() for host in launched.hosts for process in host.processes()}
        return names - {"bash", "sshd"}

    before = answer()
    assert "raylet" in leftovers()
    launched.ray("down")
    wait_until(lambda: not leftovers(), 200)

    launched.ray("up")
    assert answer() == before
