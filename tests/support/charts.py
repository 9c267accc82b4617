"""The Helm chart, as the real Helm renders it."""

import json
import subprocess

import yaml

from support.hosts import require
from support.installs import ROOT

CHART = ROOT / "helm" / "lockstep"
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))
REQUIRED = {"image": {"repository": "registry.example:5000/lockstep"}, "model": "org/model"}

EVERYTHING = REQUIRED | {
    "model": "",
    "models": [
        {"model": "org/large", "tensor_parallel_size": 16, "max_replicas": 2},
        {"model": "/models/small", "served_model_name": "small", "replicas": 8, "exact": False},
    ],
    "settings": {"quantization": "int8", "kv_cache_dtype": "int8", "draft_model": "org/draft"},
    "defaultModel": "small",
    "workers": {
        "gpusPerPod": 8,
        "groupsAcrossPods": True,
        "nodeSelector": {"pool": "gpu"},
        "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    },
    "gateways": {"pods": 3, "grpc": True},
    "redis": {"address": "redis:6379", "username": "ray", "password": {"secret": "redis"}},
    "apiKeys": {"secret": "keys"},
    "hubToken": {"secret": "hub"},
    "weights": {"claim": "weights"},
    "nccl": {
        "interface": "^docker",
        "rdma": {"resource": "rdma/hca", "adapters": "=mlx5_0:1", "gidIndex": 0},
    },
    "service": {"port": 80},
    "ingress": {"host": "llm.example", "className": "nginx", "tlsSecret": "tls"},
    "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}},
    "networkPolicy": {"clients": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]},
    "disruptionBudget": {"enabled": True},
    "volumes": [{"name": "templates", "configMap": {"name": "templates"}}],
    "volumeMounts": [{"name": "templates", "mountPath": "/templates"}],
}

SECRET_VARIABLE = {"name": "NCCL_DEBUG", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}
UNPRIVILEGED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
POD_TEMPLATE = {
    "metadata": {"labels": {"team": "search"}},
    "spec": {
        "priorityClassName": "system-cluster-critical",
        "schedulerName": "volcano",
        "topologySpreadConstraints": [
            {
                "maxSkew": 1,
                "topologyKey": "zone",
                "labelSelector": {"matchLabels": {"team": "search"}},
                "whenUnsatisfiable": "ScheduleAnyway",
            }
        ],
        "initContainers": [{"name": "warm", "image": "busybox", "securityContext": UNPRIVILEGED}],
        "containers": [
            {"name": "logs", "image": "fluent-bit", "securityContext": UNPRIVILEGED},
            {"name": "ray", "env": [SECRET_VARIABLE]},
        ],
    },
}
POOLS = REQUIRED | {
    "model": "",
    "models": [
        {"model": "org/small", "replicas": 3},
        {"model": "org/large", "tensor_parallel_size": 4, "max_replicas": 4, "worker_pool": "h100"},
        {"model": "org/embedder", "worker_pool": "cpu"},
    ],
    "head": {"podTemplate": POD_TEMPLATE},
    "gateways": {"podTemplate": POD_TEMPLATE},
    "workers": {"gpusPerPod": 1, "nodeSelector": {"gpu": "l4"}, "podTemplate": POD_TEMPLATE},
    "workerPools": {
        "h100": {
            "gpusPerPod": 8,
            "nodeSelector": {"card": "h100"},
            "nccl": {"rdma": {"resource": "rdma/hca", "gidIndex": 0}},
            "podTemplate": {"spec": {"schedulerName": "kai"}},
        },
        "cpu": {"gpusPerPod": 0},
    },
    "service": {"type": "LoadBalancer", "loadBalancerSourceRanges": ["10.0.0.0/8"]},
    "disruptionBudget": {"enabled": True},
    "logFormat": "json",
    "otlpTracesEndpoint": "grpc://collector:4317",
}


def helm(*arguments, values=REQUIRED):
    require("helm")
    given = [] if values is None else ["--values=-"]
    return subprocess.run(
        ["helm", *map(str, arguments), *given],
        input=json.dumps(values, ensure_ascii=False),
        capture_output=True,
        text=True,
    )


class Rendering:
    def __init__(self, *flags, **values):
        result = helm("template", "demo", CHART, *flags, values=REQUIRED | values)
        assert result.returncode == 0, result.stderr
        self.objects = list(filter(None, yaml.safe_load_all(result.stdout)))
        (self.ray_service,) = self.of_kind("RayService")
        self.spec = self.ray_service["spec"]
        self.cluster = self.spec["rayClusterConfig"]
        self.serve_config = yaml.safe_load(self.spec["serveConfigV2"])
        self.groups = {"head": self.cluster["headGroupSpec"]}
        self.groups |= {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}
        self.pods = {role: group["template"] for role, group in self.groups.items()}
        self.containers = {role: pod["spec"]["containers"][0] for role, pod in self.pods.items()}

    def of_kind(self, kind):
        return [each for each in self.objects if each["kind"] == kind]

    def stop_hook(self, role):
        _, _, script = self.containers[role]["lifecycle"]["preStop"]["exec"]["command"]
        return script

    def variables(self, role):
        """As the container gets them: Kubernetes makes `$` of `$$`."""
        return {
            each["name"]: each.get("valueFrom") or each["value"].replace("$$", "$")
            for each in self.containers[role]["env"]
        }
