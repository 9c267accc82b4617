"""The file of named keys, and the rates and shares of its keys on a simulated cluster."""

import asyncio
import codecs
import re

import pytest

from lockstep.deployments.config import ServerConfig
from lockstep.deployments.frontend import keyring
from lockstep.deployments.frontend.key_file import read_key_file
from lockstep.deployments.frontend.keys import KeyRefusedError, Rights, digest_of
from lockstep.deployments.frontend.rate_limits import RateLimitError
from lockstep.engine.errors import OverloadedError, StartupError
from support.loops import until
from support.simulation.calls import Call
from support.simulation.clusters import Cluster, simulate
from support.simulation.engines import WORDS

TEAM = f"""keys:
  - name: search
    key: [0123, s3cret]
    models: m
    requests_per_minute: 6
  - name: ops
    sha256: {digest_of("ops").upper()}
    tokens_per_minute: 1_200
    admin: yes
  - {{name: flood, key: flood}}
  - {{name: quiet, key: quiet}}
"""


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "keys.yaml").write_text(TEAM)
    return path


@pytest.mark.parametrize(
    "saved",
    [
        TEAM.encode(),
        codecs.BOM_UTF8 + TEAM.replace("\n", "\r\n\r\n").encode(),
        TEAM.replace("name:", "Name:").replace("_per_", "-per-").encode("utf-16"),
    ],
)
def test_a_file_is_read_however_it_was_saved(file, saved):
    file.write_bytes(saved)
    keys = read_key_file(file)
    search = Rights("search", frozenset("m"), 6, None, False)
    assert keys[digest_of("0123")] == keys[digest_of("s3cret")] == search
    assert keys[digest_of("ops")] == Rights("ops", None, None, 1200, True)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{name: ops, key: s3cret2}", "the name ops is given twice"),
        ("{name: new, key: s3cret}", "search and new have the same key"),
        ("{name: new}", "new needs a key"),
        (f"{{name: new, sha256: {digest_of('')}}}", "new needs a key"),
        ("{name: new, key: s3cret 2}", "keys[4].key[0]: a key must be printable"),
        ("{name: new, key: '${s3cret}'}", "keys[4].key[0]: this is a placeholder"),
        ("{name: new, key: other, s3cret2}", "keys[4]: it has a field other than name, key,"),
        ("{name: new, key: *s3cret}", "line 12: found undefined alias"),
        ("{name: new, key: !s3cret }", "is a key not in quotes?"),
        ("{name: new, key: s3cret2, models: 'a, b'}", "list models as [a, b]"),
        ("{name: new, key: s3cret2, tokens_per_minute: 200.000}", "digits alone"),
        ("{name: new, key: s3cret2, models: }", "keys[4].models: give a value"),
        ("{name: new, key: s3cret2, tokens_per_minute: 0}", "greater than or equal to 1"),
        ("{name: new, key: s3cret2, key: s3cret3}", "line 12: key is set twice"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_quoted(file, entry, cause):
    file.write_text(f"{TEAM}  - {entry}\n")
    with pytest.raises(StartupError, match=re.escape(cause)) as refusal:
        read_key_file(file)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("text", ["", "keys:", "keys: []", re.sub("(?m)^", "# ", TEAM)])
def test_a_file_with_no_entries_revokes_every_key(file, text):
    file.write_text(text)
    assert read_key_file(file) == {}


def test_the_keys_of_one_name_are_one_tenant(file):
    keys = keyring.Keyring()
    keys.configure(ServerConfig(models=[{"model": "m"}], api_keys_file=file))
    old, new, other = (keys.identify([f"Bearer {key}"])[0] for key in ("0123", "s3cret", "ops"))
    assert old == new != other


def test_a_changed_file_takes_effect_and_a_bad_one_neither_opens_nor_closes(file, monkeypatch):
    monkeypatch.setattr(keyring, "_POLL_S", 0.005)
    keys = keyring.Keyring()

    def name_of(key):
        try:
            return keys.identify([f"Bearer {key}"])[1].name
        except KeyRefusedError:
            return None

    async def scenario():
        file.unlink()
        keys.configure(ServerConfig(models=[{"model": "m"}], api_keys_file=file))
        assert keys.lacks_file and name_of("") is None
        watching = asyncio.create_task(keys.watch())
        file.write_text(TEAM)
        await until(lambda: name_of("s3cret") == "search")
        file.write_text("keys: [")
        await until(lambda: keys.is_stale)
        assert name_of("s3cret") == "search"
        file.write_text("keys:")
        await until(lambda: not keys.is_stale)
        assert name_of("s3cret") is name_of("") is None
        watching.cancel()

    asyncio.run(scenario())


@pytest.fixture
def on_a_cluster(tiny_model, file):
    """Runs `test(cluster, send)` on two gateways and one group."""

    def run(test, **settings):
        async def scenario(clock):
            cluster = Cluster(clock, tiny_model, **settings)
            cluster.key_file = file
            gateways = [await cluster.add_gateway() for _ in range(2)]
            cluster.add_group()
            await until(lambda: all(each.router.is_ready for each in gateways))
            await asyncio.sleep(5)

            def send(key, gateway=0, max_tokens=1):
                name = f"call-{next(cluster.numbers)}"
                call = Call.of(name, WORDS[:4], max_tokens=max_tokens, ignore_eos=True)
                call.key = key
                return call.start(gateways[gateway])

            await test(cluster, send)

        simulate(scenario)

    return run


def test_a_rate_of_requests_holds_over_all_gateways_and_says_when_to_retry(on_a_cluster):
    async def test(cluster, send):
        calls = [await send(key).ended() for key in ["0123", "s3cret"] * 4]
        assert [call.error is None for call in calls] == [True] * 6 + [False] * 2
        assert calls[-1].error.retry_after_s == 10
        await asyncio.sleep(5)
        elsewhere = (await send("s3cret", gateway=1).ended()).error
        assert isinstance(elsewhere, RateLimitError)
        assert (await send("ops").ended()).error is None
        await asyncio.sleep(elsewhere.retry_after_s)
        assert (await send("s3cret", gateway=1).ended()).error is None

    on_a_cluster(test)


def test_replies_outrun_a_rate_of_tokens_whole_and_later_calls_pay_for_it(on_a_cluster):
    async def test(cluster, send):
        calls = [send("ops", max_tokens=146) for _ in range(16)]
        assert [len((await call.ended()).replies[0][1]) for call in calls] == [146] * 16
        refusal = (await send("ops").ended()).error
        assert "1200 tokens a minute" in str(refusal)
        assert 45 < refusal.retry_after_s <= 60  # of 2,400 tokens, less what came back meanwhile
        await asyncio.sleep(refusal.retry_after_s)
        assert (await send("ops").ended()).error is None

    on_a_cluster(test)


def test_a_key_that_fills_the_queue_neither_shuts_out_another_nor_holds_it_up(on_a_cluster):
    async def test(cluster, send):
        flood = [send("flood", max_tokens=50) for _ in range(30)]
        await asyncio.sleep(0.2)
        refused = [call for call in flood if call.error]
        assert len(refused) == 8
        assert {type(call.error) for call in refused} == {OverloadedError}
        quiet = [send("quiet", gateway, max_tokens=50) for gateway in (0, 0, 1)]
        late = send("flood")
        assert [(await call.ended()).error for call in quiet] == [None] * 3
        assert isinstance(late.error, OverloadedError)
        assert sum(call.replies is not None for call in flood) <= 6
        assert all([(await call.ended()).replies for call in flood if call not in refused])

    on_a_cluster(test, max_num_seqs=2, max_queued_requests=20)
