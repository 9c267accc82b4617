import json
import random
import re
import runpy
from base64 import b64decode

import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import (
    _derive_autoscaling_config_from_ray_cr,
)
from ray.serve._private.application_state import get_app_code_version
from ray.serve.schema import ServeApplicationSchema, ServeDeploySchema

from lockstep.cluster.replica.needs import pool_resource
from lockstep.deployments.application import serve_config
from lockstep.deployments.config import ModelConfig, ServerConfig
from lockstep.deployments.frontend.keys import digests_of
from lockstep.deployments.http.server import KEEP_ALIVE_S
from support.charts import (
    CHART,
    EVERYTHING,
    EXAMPLES,
    POOLS,
    REQUIRED,
    SECRET_VARIABLE,
    Rendering,
    helm,
)
from support.installs import ROOT

AWKWARD = "a: \"b\" 'c' #d {{ .Values }} $(HOME) $$ \\n é\n---\n  - e: [f\n"


def server_of(rendering):
    (gateway,) = rendering.serve_config["applications"][0]["deployments"]
    return ServerConfig.model_validate(gateway["user_config"])


def selected(selector, rendering):
    pods = rendering.pods.items()
    return {role for role, pod in pods if selector.items() <= pod["metadata"]["labels"].items()}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_passes_the_linter(example):
    result = helm("lint", "--strict", CHART, "-f", example, values={"image": REQUIRED["image"]})
    assert result.returncode == 0, result.stdout


STAGED = {"tensor_parallel_size": 3, "pipeline_parallel_size": 4, "prefill_replicas": 2}
SPREAD = {
    "settings": STAGED | {"prefill_tp": 4, "prefill_threshold": 9},
    "workers": {"gpusPerPod": 8},
}


def test_stages_and_prefill_replicas_get_pods():
    assert Rendering(**SPREAD).groups["workers"]["replicas"] == 2 + 2 * 2
    values = {"settings": STAGED, "workers": {"gpusPerPod": 2, "groupsAcrossPods": True}}
    refusal = helm("template", "demo", CHART, values=REQUIRED | values).stderr
    assert "a stage must fit in a pod: tensor_parallel_size 2" in refusal


@pytest.mark.parametrize(
    "values", [REQUIRED, EVERYTHING, SPREAD, POOLS], ids=["least", "most", "spread", "pools"]
)
def test_the_serve_config_is_locksteps_own_but_for_where_gateways_run(values):
    def meaning(config):
        ServeDeploySchema.model_validate(config)
        gateways = config["applications"][0]
        gateway, *spread = gateways["deployments"]
        gateway["num_replicas"] += sum(each["num_replicas"] for each in spread)
        gateways |= {"deployments": [gateway], "args": None}
        gateway["user_config"] = ServerConfig.model_validate(gateway["user_config"]).model_dump()
        for key in "ray_actor_options", "max_surge_percent":
            gateway.pop(key, None)
        for application in config["applications"][1:]:
            application["args"] = ModelConfig.from_stored(application["args"]).model_dump()
        return config

    rendering = Rendering(**values)
    ours = serve_config(server_of(rendering))
    assert meaning(rendering.serve_config) == meaning(ours)


def test_serve_keeps_a_model_s_groups_when_only_routing_queues_or_their_number_change():
    def version(**settings):
        application = Rendering(settings=settings).serve_config["applications"][1]
        return get_app_code_version(ServeApplicationSchema.model_validate(application))

    live = {"routing": "random", "queue_timeout": 9, "max_queued_requests": 9, "replicas": 3}
    assert version() == version(**live) != version(max_num_seqs=9)


def test_the_schema_has_every_setting_and_no_other():
    stored = json.loads((CHART / "values.schema.json").read_text())
    fresh = runpy.run_path(CHART.parent / "write_schema.py")["values_schema"]()
    assert stored == fresh, "run helm/write_schema.py"


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, "none"),
        ({"version": 2}, "auto"),
        ({"version": 2, "settings": {"generation_config": "none"}}, "none"),
    ],
)
def test_values_with_no_version_keep_their_sampling_defaults(values, expected):
    rendering = Rendering(**values)
    in_groups = ModelConfig.from_stored(rendering.serve_config["applications"][1]["args"])
    assert in_groups.generation_config == expected
    assert server_of(rendering).models[0].generation_config == expected


def test_a_models_own_settings_win_even_when_they_are_false_or_zero():
    shared = {"exact": True, "min_replicas": 2, "max_replicas": 3, "kv_cache_tokens": 16_000_000}
    models = [{"model": "a", "exact": False, "min_replicas": 0}, {"model": "b"}]
    fraction = "--set=settings.gpu_memory_utilization=0.85"
    a, b = server_of(Rendering(fraction, model="", models=models, settings=shared)).models
    assert (a.exact, a.min_replicas, b.exact, b.min_replicas) == (False, 0, True, 2)
    assert (a.kv_cache_tokens, a.gpu_memory_utilization) == (16_000_000, 0.85)


@pytest.mark.parametrize("text", [AWKWARD, "no", "1e3", "0x10", "null", "1:30", " edge ", "a\n\n"])
def test_text_stays_text(text):
    annotated = {"annotations": {"note": text}}
    rendering = Rendering(
        model=text,
        defaultModel=text,
        settings={"tokenizer": text},
        env={"NOTE": text, "COUNT": 10_000_000},
        workers=annotated,
        service=annotated,
    )
    server, application = server_of(rendering), rendering.serve_config["applications"][1]
    assert application["name"] == server.models[0].application_name
    assert rendering.variables("head")["COUNT"] == "10000000"
    assert [text] * 6 == [
        server.default_model,
        application["args"]["model"],
        application["args"]["tokenizer"],
        rendering.variables("workers")["NOTE"],
        rendering.pods["workers"]["metadata"]["annotations"]["note"],
        rendering.of_kind("Service")[0]["metadata"]["annotations"]["note"],
    ]


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("image.repository=", "/image/repository"),
        ("image.repository=lockstep:v1", "/image/repository"),
        ("model=", "set one of model and models"),
        ("models[0].model=b", "set one of model and models"),
        ("model=,models[0].replicas=2", "missing property 'model'"),
        ("modle=b", "'modle' not allowed"),
        ("settings.tensorParallelSize=2", "'tensorParallelSize' not allowed"),
        ("settings.device=cuda", "'device' not allowed"),
        ("settings.dtype=int3", "/settings/dtype"),
        ("settings.gpu_memory_utilization=most", "/settings/gpu_memory_utilization"),
        (
            "settings.tensor_parallel_size=2",
            "a group of 2 ranks does not fit in a pod of workers, which holds 1",
        ),
        ("settings.tensor_parallel_size=8,workers.gpusPerPod=4", "of 8 ranks does not fit"),
        ("model=,models[0].model=a,models[0].tensor_parallel_size=3", "a: a group of 3 ranks"),
        ("model=,models[0].model=a/b,models[1].model=a-b", "differ more"),
        ("settings.replicas=2,settings.max_replicas=3", "not both"),
        ("settings.min_replicas=0", "needs max_replicas"),
        ("settings.min_replicas=3,settings.max_replicas=2", "above max_replicas"),
        ("defaultModel=other", "must be one of org/model"),
        ("workers.gpusPerPod=1,workers.cpuRanksPerPod=2", "/workers/cpuRanksPerPod"),
        (r"workers.resources.limits.nvidia\.com/gpu=1", "/workers/resources/limits"),
        ("workers.resources.limits.memory=8GB", "/workers/resources/limits/memory"),
        ("sharedMemory=64Mi", "/sharedMemory"),
        ("nccl.interface=eth0", "nccl needs a pool with gpusPerPod"),
        ("redis.password.secret=redis", "/redis/password/secret"),
        ("ingress.tlsSecret=tls", "/ingress/tlsSecret"),
        ("workers.gpusPerPod=1,settings.dtype=float32", "16 bits"),
        ("settings.kernels=triton", "need workers.gpusPerPod"),
        ("model=/models/x", "without weights.claim"),
        ("gateways.grpc=true,service.port=8001", "/service/port"),
        ("gateways.pods=0", "/gateways/pods"),
        ("head.resources.requests.memory=8Gi", "request for memory is above its limit, 4Gi"),
        ("head.resources.limits.memory=auto", "/head/resources/limits/memory"),
        ("apiKeys.enabled=false,apiKeys.secret=keys", "apiKeys.enabled is false"),
        ("apiKeys.enabled=false,env.LOCKSTEP_API_KEY=k", "apiKeys.enabled is false"),
        ("allowedHosts[0]=https://llm.example", "/allowedHosts/0"),
        ("version=3", "/version"),
        ("settings.worker_pool=h100", "worker_pool must be one of workers"),
        ("workerPools.h100.gpusPerPod=8", "workerPools.h100 holds no model"),
        ("workerPools.head.gpusPerPod=8", "invalid propertyName 'head'"),
        ("workerPools.a.gpus=8", "'gpus' not allowed"),
        ("workerPools.a.nccl.interface=eth0", "workerPools.a: nccl needs gpusPerPod"),
        ("service.loadBalancerSourceRanges[0]=10.0.0.0/8", "needs service.type: LoadBalancer"),
        ("head.podTemplate.priorityClassName=a", "'priorityClassName' not allowed"),
        ("head.podTemplate.spec.containers[0].image=a", "each of containers needs a name"),
        (r"head.podTemplate.metadata.labels.app\.kubernetes\.io/component=a", "selects pods by"),
        ("head.podTemplate.spec.containers[0].name=ray-head", "The chart's own is named ray"),
        (
            "settings.worker_pool=a,workerPools.a.resources.requests.cpu=9,"
            "workerPools.a.resources.limits.cpu=8",
            "workerPools.a.resources: the request for cpu",
        ),
        ("otlpTracesEndpoint=collector:4317", "/otlpTracesEndpoint"),
    ],
)
def test_a_mistake_is_refused_by_name(mistake, cause):
    result = helm("template", "demo", CHART, f"--set={mistake}")
    assert result.returncode != 0
    assert cause in result.stderr


@pytest.mark.parametrize("seed", range(12))
def test_there_are_pods_enough_and_none_to_spare(seed):
    rng = random.Random(seed)
    gpus, size, fewest = rng.randint(1, 8), rng.randint(1, 9), rng.randint(0, 7)
    most = fewest + rng.randint(1, 6)
    rendering = Rendering(
        settings={"tensor_parallel_size": size, "min_replicas": fewest, "max_replicas": most},
        workers={"gpusPerPod": gpus, "groupsAcrossPods": size > gpus},
    )

    def holds(pods):
        return pods * (gpus // size) if size <= gpus else pods * gpus // size

    # Ray's own reading of the cluster.
    resource = {"metadata": {"name": "a", "namespace": "b"}, "spec": rendering.cluster}
    workers = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]["workers"]
    assert workers["resources"]["GPU"] == gpus
    for pods, groups in (workers["min_workers"], fewest), (workers["max_workers"], most):
        assert holds(pods - 1) < groups <= holds(pods)
    is_elastic = workers["min_workers"] < workers["max_workers"]
    assert rendering.cluster.get("enableInTreeAutoscaling", False) == is_elastic


def test_more_replicas_change_the_pod_template_so_that_kuberay_acts():
    one, two = (Rendering(settings={"replicas": count}) for count in (1, 2))
    assert one.pods["workers"] != two.pods["workers"]


def test_new_tolerations_change_more_of_the_pod_template_so_that_kuberay_acts():
    def annotations(*keys):
        given = {"tolerations": [{"key": key, "operator": "Exists"} for key in keys]}
        pods = Rendering(head=given, gateways=given, workers=given).pods
        return {(role, json.dumps(pod["metadata"])) for role, pod in pods.items()}

    assert len(annotations() | annotations("a") | annotations("b")) == 9


def test_every_wait_outlasts_the_longest_drain():
    models = [{"model": "a"}, {"model": "b", "drain_timeout": 900}]
    rendering = Rendering(model="", models=models)
    assert rendering.spec["rayClusterDeletionDelaySeconds"] == 900
    stop_s = KEEP_ALIVE_S + 900  # a last call may come on a kept connection
    for role, pod in rendering.pods.items():
        assert set(re.findall(r"\d{3,}", rendering.stop_hook(role))) == {str(stop_s)}
        assert pod["spec"]["terminationGracePeriodSeconds"] > stop_s + 5


def test_every_pod_has_its_shared_memory():
    rendering = Rendering(sharedMemory="3Gi")
    for role, pod in rendering.pods.items():
        mounts = {each["mountPath"]: each for each in rendering.containers[role]["volumeMounts"]}
        volumes = {each["name"]: each for each in pod["spec"]["volumes"]}
        shared = volumes[mounts["/dev/shm"]["name"]]
        assert shared["emptyDir"] == {"medium": "Memory", "sizeLimit": "3Gi"}


def test_only_the_api_and_the_operators_ports_are_open():
    rendering = Rendering(**EVERYTHING)
    inside, *openings = (each["spec"] for each in rendering.of_kind("NetworkPolicy"))
    assert selected(inside["podSelector"]["matchLabels"], rendering) == set(rendering.pods)
    assert inside["ingress"] == [{"from": [{"podSelector": inside["podSelector"]}]}]
    opened = {
        (role, port["port"])
        for policy in openings
        for role in selected(policy["podSelector"]["matchLabels"], rendering)
        for rule in policy["ingress"]
        for port in rule["ports"]
    }
    assert opened == {("gateways", 8000), ("gateways", 8001), ("head", 8265)}
    assert selected(rendering.of_kind("Service")[0]["spec"]["selector"], rendering) == {"gateways"}


def test_secrets_and_devices_go_only_where_they_are_needed():
    rendering = Rendering(**EVERYTHING)

    def having(name):
        every = {role: rendering.variables(role) for role in rendering.pods}
        return {role: variables[name] for role, variables in every.items() if name in variables}

    keys = {"secretKeyRef": {"name": "keys", "key": "keys"}}
    assert having("LOCKSTEP_API_KEY") == {"gateways": keys}
    assert having("HF_TOKEN").keys() == having("HF_HOME").keys() == rendering.pods.keys()
    assert having("NCCL_SOCKET_IFNAME") == {"workers": "^docker"}
    assert having("NCCL_IB_GID_INDEX") == {"workers": "0"}
    assert having("NVIDIA_VISIBLE_DEVICES").keys() == {"head", "gateways"}
    limits = rendering.containers["workers"]["resources"]["limits"]
    assert (limits["nvidia.com/gpu"], limits["rdma/hca"]) == ("8", "1")
    assert {model.device for model in server_of(rendering).models} == {"cuda"}


def test_an_open_server_is_told_so_and_which_hosts_to_allow():
    server = server_of(Rendering(apiKeys={"enabled": False}, allowedHosts=["llm.example"]))
    assert "api_key_sha256" in server.model_fields_set
    assert server.allowed_hosts == ["llm.example"]


def test_a_key_is_generated_and_prometheus_gets_it_too():
    first, second = (Rendering(serviceMonitor={"enabled": True}) for _ in range(2))
    (secret,), (monitor,) = first.of_kind("Secret"), first.of_kind("ServiceMonitor")
    reference = first.variables("gateways")["LOCKSTEP_API_KEY"]["secretKeyRef"]
    assert reference == monitor["spec"]["endpoints"][0]["authorization"]["credentials"]
    assert reference["name"] == secret["metadata"]["name"]
    key = b64decode(secret["data"][reference["key"]]).decode()
    assert len(key) >= 32
    assert digests_of([key], "the chart")
    assert second.of_kind("Secret") != [secret]
    assert second.ray_service == first.ray_service


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({"apiKeys": {"secret": "mine"}}, [{"secretKeyRef": {"name": "mine", "key": "keys"}}]),
        ({"env": {"LOCKSTEP_API_KEY": "mine"}}, ["mine"]),
        ({"apiKeys": {"enabled": False}}, []),
    ],
)
def test_no_key_is_generated_beside_ones_own_or_if_none_is_wanted(values, expected):
    rendering = Rendering(**values)
    given = (each for each in rendering.containers["gateways"]["env"] if "API_KEY" in each["name"])
    assert [each.get("valueFrom") or each["value"] for each in given] == expected
    assert not rendering.of_kind("Secret")


def test_a_file_of_named_keys_is_mounted_where_only_the_gateways_read_it():
    rendering = Rendering(apiKeysFile={"secret": "team"})
    mounts = {
        role: [each for each in container["volumeMounts"] if each["name"] == "api-keys"]
        for role, container in rendering.containers.items()
    }
    (mount,) = mounts.pop("gateways")
    assert "subPath" not in mount and not any(mounts.values())
    config = rendering.ray_service["spec"]["serveConfigV2"]
    assert f'"api_keys_file": "{mount["mountPath"]}/keys.yaml"' in config


@pytest.mark.parametrize(
    ("given", "requests", "limits", "shared"),
    [
        ("gpusPerPod=0", ("2", "8Gi"), ("2", "8Gi"), "1Gi"),
        ("cpuRanksPerPod=8", ("8", "32Gi"), ("8", "32Gi"), "1Gi"),
        ("gpusPerPod=4", ("12", "48Gi"), ("12", "48Gi"), "4Gi"),
        ("gpusPerPod=4 resources.limits.memory=20G", ("12", "20G"), ("12", "20G"), "4Gi"),
        ("gpusPerPod=1 resources.requests.memory=1Ti", ("3", "1Ti"), ("3", "1Ti"), "1Gi"),
        ("resources.requests.cpu=0.5", ("500m", "8Gi"), ("2", "8Gi"), "1Gi"),
        (
            "resources.limits.memory=9Gi resources.limits.cpu=null",
            ("2", "8Gi"),
            (None, "9Gi"),
            "1Gi",
        ),
    ],
)
def test_a_workers_resources_follow_its_ranks_within_what_is_given(given, requests, limits, shared):
    rendering = Rendering(*(f"--set=workers.{each}" for each in given.split()))
    resources = rendering.containers["workers"]["resources"]
    for kind, expected in ("requests", requests), ("limits", limits):
        assert (resources[kind].get("cpu"), resources[kind]["memory"]) == expected
    assert rendering.pods["workers"]["spec"]["volumes"][0]["emptyDir"]["sizeLimit"] == shared


def test_a_read_only_claim_is_still_the_hubs_cache():
    rendering = Rendering(weights={"claim": "weights", "readOnly": True})
    for role in rendering.pods:
        assert rendering.variables(role)["HF_HOME"] == "/models/huggingface"
        assert not rendering.variables(role)["HF_XET_CACHE"].startswith("/models")


def test_the_image_finds_the_driver_where_gke_mounts_it():
    assert "ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in (ROOT / "Dockerfile").read_text()


def test_each_pool_has_its_own_pods_and_only_its_own_models():
    rendering = Rendering(**POOLS)
    resource = {"metadata": {"name": "a", "namespace": "b"}, "spec": rendering.cluster}
    types = _derive_autoscaling_config_from_ray_cr(resource)["available_node_types"]
    sizes = {"workers": (3, 3, 1), "h100": (1, 2, 8), "cpu": (1, 1, 1)}
    for model in server_of(rendering).models:
        pool = types[model.worker_pool]
        room = pool["resources"][pool_resource(model.worker_pool)]
        assert (pool["min_workers"], pool["max_workers"], room) == sizes.pop(model.worker_pool)
        assert model.device == ("cuda" if pool["resources"].get("GPU") else "cpu")
    assert not sizes

    assert rendering.pods["h100"]["spec"]["nodeSelector"] == {"card": "h100"}
    limits = {name: each["resources"]["limits"] for name, each in rendering.containers.items()}
    assert (limits["h100"]["cpu"], limits["h100"]["rdma/hca"]) == ("24", "1")
    assert "rdma/hca" not in limits["workers"]
    assert rendering.variables("h100")["NCCL_IB_GID_INDEX"] == "0"
    budgets = [each["spec"] for each in rendering.of_kind("PodDisruptionBudget")]
    kept = {
        role: each["minAvailable"]
        for each in budgets
        for role in selected(each["selector"]["matchLabels"], rendering)
    }
    assert len(kept) == len(budgets) == 5
    assert (kept["workers"], kept["cpu"]) == (2, 1)


def test_a_pod_template_adds_to_the_pod_and_a_pool_s_to_the_workers():
    rendering, plain = Rendering(**POOLS), Rendering()
    for role, pod in rendering.pods.items():
        assert pod["metadata"]["labels"]["team"] == "search"
        assert pod["spec"]["schedulerName"] == ("kai" if role == "h100" else "volcano")
        assert [each["name"] for each in pod["spec"]["containers"]] == ["ray", "logs"]
        assert pod["spec"]["initContainers"][0]["name"] == "warm"
        variables = rendering.containers[role]["env"]
        assert [each for each in variables if each["name"] == "NCCL_DEBUG"] == [SECRET_VARIABLE]
    assert rendering.variables("head").items() > plain.variables("head").items()
    assert rendering.containers["head"]["ports"] == plain.containers["head"]["ports"]


def test_what_a_pool_or_a_model_leaves_out_is_inherited():
    own = {"resources": {"limits": {"memory": "200Gi"}}, "nccl": {"interface": "ib0"}}
    rendering = Rendering(
        model="",
        models=[{"model": "a", "worker_pool": "big", "max_replicas": 3}, {"model": "b"}],
        settings={"replicas": 2},
        workerPools={"big": {"gpusPerPod": 8, **own}},
        nccl={"rdma": {"resource": "rdma/hca"}},
    )
    limits = rendering.containers["big"]["resources"]["limits"]
    assert limits == {"cpu": "24", "memory": "200Gi", "nvidia.com/gpu": "8", "rdma/hca": "1"}
    assert rendering.variables("big")["NCCL_SOCKET_IFNAME"] == "ib0"
    assert [each.most_replicas for each in server_of(rendering).models] == [3, 2]
