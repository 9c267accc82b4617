"""The Grafana dashboard asks only for what /metrics gives."""

import json
import re
from pathlib import Path

import promql_parser
from prometheus_client.parser import text_string_to_metric_families

from lockstep.deployments.routing.metrics import ModelMetrics

DASHBOARD = json.loads((Path(__file__).parents[2] / "configs" / "grafana.json").read_text())


def test_every_query_parses_and_uses_real_names_and_labels(fast_server):
    fast_server.complete("Hi", max_tokens=2)
    (refusals := ModelMetrics(fast_server.model)).refusals.labels(
        reason="any"
    ).inc()  # this server has had none
    served = list(text_string_to_metric_families(fast_server.http.get("/metrics").text))
    unsampled = {family.name for family in served if not family.samples}
    families = served + [family for family in refusals.families() if family.name in unsampled]
    labels = {each.name: set(each.labels) for family in families for each in family.samples}

    targets = [target for panel in DASHBOARD["panels"] for target in panel["targets"]]
    assert len(targets) >= len(DASHBOARD["panels"]) > 0
    for target in targets:
        names, used = set(), set(re.findall(r"\{\{(\w+)\}\}", target["legendFormat"]))

        def visit(node, names=names, used=used):
            if isinstance(node, promql_parser.MatrixSelector):
                node = node.vector_selector
            if isinstance(node, promql_parser.VectorSelector):
                names.add(node.name)
                used.update(matcher.name for matcher in node.matchers.matchers)
            if isinstance(node, promql_parser.AggregateExpr):
                used.update(node.modifier.labels)

        query = promql_parser.parse(target["expr"].replace("$__rate_interval", "1m"))
        promql_parser.walk(query, pre_visit=visit)
        assert names and all(used <= labels[name] for name in names), target["expr"]

    variable = DASHBOARD["templating"]["list"][1]["query"]
    name, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable).groups()
    assert label in labels[name]
