"""The dashboard and the alert rules, on a real Prometheus that scrapes a real server."""

import json
import re
import subprocess
from types import SimpleNamespace

import httpx
import pynvml
import pytest
import torch
import yaml

from lockstep.engine.devices.usage import RESOURCE_METRICS, resource_usage
from support.hosts import require
from support.installs import ROOT
from support.servers import free_port, wait_until
from support.traffic import metric

DASHBOARD = json.loads((ROOT / "configs" / "grafana.json").read_text())
ALERTS = ROOT / "configs" / "alerts.yml"
(RULES,) = (group["rules"] for group in yaml.safe_load(ALERTS.read_text())["groups"])

UP = 'up{job="demo-lockstep"}'
# Series that set each alert off within the hour, in promtool's notation.
TROUBLES = {
    "Down": {UP: "1x10 stale"},
    "ModelUnavailable": {"lockstep:model_healthy": "0x60"},
    "ReplicasMissing": {"lockstep:replicas_ready": "1x60", "lockstep:replicas_wanted": "2x60"},
    "RefusingRequests": {"lockstep:requests_refused_total": "0+1x60"},
    "RepeatedFailovers": {"lockstep:recent_group_losses": "3x60"},
    "SlowFirstToken": {
        'vllm:time_to_first_token_seconds_bucket{le="10"}': "0+1x60",
        'vllm:time_to_first_token_seconds_bucket{le="25"}': "0+2x60",
        'vllm:time_to_first_token_seconds_bucket{le="+Inf"}': "0+2x60",
    },
    "CacheTooSmall": {'vllm:num_preemptions_total{engine="a"}': "0+60x60"},
    "GatewaysOverloaded": {"lockstep:event_loop_lag_seconds_sum": "0+40x60"},
    "GpuHot": {"lockstep:gpu_temperature_celsius": "90x60"},
}


@pytest.fixture(scope="module")
def prometheus(fast_server, tmp_path_factory):
    require("prometheus")
    folder, address = tmp_path_factory.mktemp("prometheus"), f"127.0.0.1:{free_port()}"
    target = {"targets": [fast_server.url.removeprefix("http://")]}
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [str(ALERTS)],
        "scrape_configs": [{"job_name": "lockstep", "static_configs": [target]}],
    }
    (folder / "prometheus.yml").write_text(yaml.dump(config))
    flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=.", "--log.level=error"]
    command = ["prometheus", f"--web.listen-address={address}", *flags]
    client = httpx.Client(
        base_url=f"http://{address}/api/v1", transport=httpx.HTTPTransport(retries=9)
    )

    def ask(route, **parameters):
        return client.get(route, params=parameters).raise_for_status().json()["data"]

    with subprocess.Popen(command, cwd=folder) as process:
        try:
            wait_until(lambda: client.get("/query?query=up").is_success)
            wait_until(
                lambda: ask("/query", query="rate(process_cpu_seconds_total{rank='0'}[1m])")[
                    "result"
                ]
            )
            yield ask
        finally:
            process.kill()


def test_every_query_of_the_dashboard_gives_series_with_its_legend_s_labels(
    fast_server, prometheus
):
    def series(target):
        query = target["expr"].replace("$__rate_interval", "1m").replace("$model", "org/fast")
        found = prometheus("/query", query=query)["result"]
        return [each["metric"] for each in found if each["value"][1] != "NaN"]

    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    on_cpus = [target for target in targets if "lockstep:gpu_" not in target["expr"]]
    fast_server.complete("Hi", max_tokens=4, ignore_eos=True)
    wait_until(lambda: all(map(series, on_cpus)), 30)
    for target in targets:
        legend = set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))
        assert all(legend <= labels.keys() for labels in series(target)), target

    variable = DASHBOARD["templating"]["list"][1]["query"]
    name, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable).groups()
    assert prometheus(f"/label/{label}/values", **{"match[]": name}) == ["org/fast"]


def test_the_rules_run_on_metrics_that_exist_and_a_sound_server_raises_none(prometheus):
    def rules():
        return prometheus("/rules")["groups"][0]["rules"]

    wait_until(lambda: {each["health"] for each in rules()} == {"ok"}, 30)
    assert "firing" not in {each["state"] for each in rules()}
    known = {*prometheus("/label/__name__/values"), *RESOURCE_METRICS}
    text = json.dumps([DASHBOARD["panels"], [rule["expr"] for rule in RULES]])
    assert set(re.findall(r"\b(?:vllm|lockstep):\w+", text)) <= known


def test_promtool_finds_that_each_trouble_fires_its_own_alert_alone(tmp_path):
    require("promtool")
    assert [rule["alert"].removeprefix("Lockstep") for rule in RULES] == list(TROUBLES)
    tests = [
        {
            "interval": "1m",
            "input_series": [
                {"series": name, "values": it} for name, it in ({UP: "1x60"} | series).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "1h",
                    "exp_samples": [{"labels": f'{{alertname="Lockstep{alert}"}}', "value": 1}],
                }
            ],
        }
        for alert, series in TROUBLES.items()
    ]
    file = tmp_path / "tests.yaml"
    file.write_text(yaml.dump({"rule_files": [str(ALERTS)], "tests": tests}))
    for command in ["check", "rules", ALERTS], ["test", "rules", file]:
        result = subprocess.run(["promtool", *command], capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr


def test_a_rank_s_and_a_gateway_s_processes_are_reported(fast_server):
    (rank,) = fast_server.replicas()[0]["ranks"]
    wait_until(lambda: metric(fast_server, "process_open_fds", pid=str(rank["pid"])))
    for labels in {"rank": "0"}, {"engine": "gateway"}:
        assert 2**25 < metric(fast_server, "process_resident_memory_bytes", **labels) < 2**32


def test_a_gpu_s_figures_are_in_base_units_and_one_that_nvml_lacks_is_left_out(monkeypatch):
    def unsupported(_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    readers = {
        "device_memory_used": {1: 2**30}.get,
        "get_device_properties": {1: SimpleNamespace(total_memory=2**32)}.get,
        "utilization": {1: 40}.get,
        "power_draw": {1: 250_000}.get,
        "temperature": unsupported,
    }
    for name, reader in readers.items():
        monkeypatch.setattr(torch.cuda, name, reader)
    usage = resource_usage(SimpleNamespace(torch=torch.device("cuda", 1)))
    assert [usage.get(name) for name in RESOURCE_METRICS][3:] == [2**30, 2**32, 0.4, None, 250]
