"""A real API server, holding KubeRay's CRD, judges what Helm sends it. No operator or pod runs."""

import gzip
import json
import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.charts import CHART, EVERYTHING, EXAMPLES, POOLS, REQUIRED, Rendering, helm
from support.hosts import require
from support.servers import free_port, wait_until

pytestmark = pytest.mark.cluster

KINDS = "rayservices,services,ingresses,networkpolicies,poddisruptionbudgets,servicemonitors"

KEY_SECRET = "demo-lockstep-api-key"

# Valid, but not as Go would write it back.
OTHER_SPELLINGS = {
    "sharedMemory": "2048Mi",
    "env": {"EMPTY": ""},
    "weights": {"claim": "weights"},
    "head": {"resources": {"requests": {"cpu": 0.5, "memory": "1.5Gi"}}},
    "gateways": {"resources": {"requests": {"cpu": "1000m", "memory": 2_000_000_000}}},
    "workers": {
        "resources": {"requests": {"cpu": 0, "memory": "0.1Gi", "ephemeral-storage": "1000M"}},
        "nodeSelector": {"value": ""},
        "tolerations": [{"key": "", "operator": "Exists", "value": "", "tolerationSeconds": 0}],
        "affinity": {
            "podAntiAffinity": {
                "preferredDuringSchedulingIgnoredDuringExecution": [],
                "requiredDuringSchedulingIgnoredDuringExecution": [
                    {"topologyKey": "zone", "labelSelector": {"matchLabels": {}}}
                ],
            }
        },
    },
    "volumes": [
        {"name": "a", "emptyDir": {"medium": "", "sizeLimit": "0.5Gi"}},
        {"name": "b", "nfs": {"server": "nfs", "path": "/", "readOnly": False}},
        {
            "name": "c",
            "ephemeral": {
                "volumeClaimTemplate": {"spec": {"resources": {"requests": {"storage": "1024Gi"}}}}
            },
        },
    ],
    "volumeMounts": [{"name": "a", "mountPath": "/a", "readOnly": False, "subPath": ""}],
}

ANY_SERVICE_MONITOR = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: servicemonitors.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: ServiceMonitor, plural: servicemonitors}
  versions:
    - name: v1
      served: true
      storage: true
      schema:
        openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}
"""


def try_kubectl(*arguments, given=""):
    return subprocess.run(["kubectl", *arguments], input=given, capture_output=True, text=True)


def kubectl(*arguments, given=""):
    result = try_kubectl(*arguments, given=given)
    assert result.returncode == 0, result.stderr
    return result.stdout


def release(verb, values, *flags):
    result = helm(verb, "demo", CHART, *flags, values=values)
    assert result.returncode == 0, result.stderr
    assert "Warning" not in result.stderr


def held(kinds=KINDS):
    listing = kubectl("get", kinds, "-l", "app.kubernetes.io/instance=demo", "-o", "json")
    return json.loads(listing)["items"]


def as_go_writes(template):
    """With --local, kubectl passes an object through Kubernetes' Go types, and adds no default."""
    pod = {"apiVersion": "v1", "kind": "Pod", **template}
    command = ["set", "env", "--local", "-f-", "-ojson", "-cray", "CHANGED=1"]  # else it is silent
    written = json.loads(kubectl(*command, given=json.dumps(pod)))
    assert written["spec"]["containers"][0]["env"].pop()["name"] == "CHANGED"
    return {"metadata": written["metadata"], "spec": written["spec"]}


def rewrite_as_kuberay(finalizers):
    """Its controller reads the RayService into its types, and updates all of it."""
    (ray_service,) = held("rayservices")
    ray_service["metadata"]["finalizers"] = finalizers
    cluster = ray_service["spec"]["rayClusterConfig"]
    for group in cluster["headGroupSpec"], *cluster["workerGroupSpecs"]:
        group["template"] = as_go_writes(group["template"])
    for group in cluster["workerGroupSpecs"]:
        group.setdefault("scaleStrategy", {})  # a struct, which `omitempty` does not omit
    flags = ["--field-manager=kuberay-operator", "--validate=ignore"]  # a null timestamp is pruned
    kubectl("replace", "-f-", *flags, given=json.dumps(ray_service))


def stored_key():
    return kubectl("get", "secret", KEY_SECRET, "-o", "jsonpath={.data.keys}")


@pytest.fixture(scope="module")
def api_server(tmp_path_factory):
    require("etcd", "kube-apiserver", "kubectl", "helm", "openssl")
    crd = Path(os.environ.get("LOCKSTEP_TEST_DATA", ""), "kuberay/ray.io_rayservices.yaml.gz")
    if not crd.exists():
        pytest.skip(f"needs {crd.name} in $LOCKSTEP_TEST_DATA/kuberay")
    folder = tmp_path_factory.mktemp("kubernetes")
    store, peer, port = f"http://127.0.0.1:{free_port()}", free_port(), free_port()
    subprocess.run(["openssl", "genrsa", "-out", folder / "key"], check=True)
    (folder / "tokens").write_text("secret,admin,admin,system:masters\n")
    commands = [
        f"etcd --listen-client-urls={store} --advertise-client-urls={store} "
        f"--listen-peer-urls=http://127.0.0.1:{peer} --unsafe-no-fsync",
        f"kube-apiserver --etcd-servers={store} --secure-port={port} --bind-address=127.0.0.1 "
        "--advertise-address=127.0.0.1 --endpoint-reconciler-type=none --cert-dir=. "
        "--token-auth-file=tokens --service-account-key-file=key --service-account-issuer=test "
        "--service-account-signing-key-file=key --service-cluster-ip-range=10.0.0.0/24 "
        "--disable-admission-plugins=ServiceAccount",
    ]
    with ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("KUBECONFIG", str(folder / "kubeconfig"))
        patch.setenv("KUBECACHEDIR", str(folder / "cache"))
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            process = subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
        address, trust = f"https://127.0.0.1:{port}", folder / "apiserver.crt"
        wait_until(trust.exists)
        kubectl("config", "set-cluster", "c", "--server", address, "--certificate-authority", trust)
        kubectl("config", "set-credentials", "u", "--token=secret")
        kubectl("config", "set-context", "test", "--cluster=c", "--user=u")
        kubectl("config", "use-context", "test")
        wait_until(lambda: try_kubectl("get", "--raw=/readyz").returncode == 0)
        for definition in gzip.decompress(crd.read_bytes()).decode(), ANY_SERVICE_MONITOR:
            kubectl("create", "-f-", given=definition)
        wait_until(lambda: try_kubectl("get", KINDS).returncode == 0)
        yield


@pytest.fixture(autouse=True)
def uninstalled(api_server):
    yield
    assert helm("uninstall", "demo", "--ignore-not-found", values=None).returncode == 0
    assert not held()
    kubectl("delete", "secret", KEY_SECRET, "--ignore-not-found")


def test_two_values_install_and_every_other_upgrades():
    two = ["--set", "image.repository=REGISTRY/lockstep", "--set", "model=org/model"]
    release("install", None, *two)
    assert {each["kind"] for each in held()} == {"RayService", "Service", "NetworkPolicy"}

    for example in EXAMPLES:
        release("upgrade", {"image": REQUIRED["image"]}, "-f", example)
    release("upgrade", EVERYTHING)
    assert len({each["kind"] for each in held()}) == len(KINDS.split(","))
    (stored,) = held("rayservices")
    assert stored["spec"]["serveConfigV2"] == Rendering(**EVERYTHING).spec["serveConfigV2"]


@pytest.mark.parametrize(
    "values", [{}, EVERYTHING, OTHER_SPELLINGS, POOLS], ids=["least", "most", "odd", "pools"]
)
def test_an_upgrade_does_not_conflict_with_kuberays_finalizer(values):
    release("install", REQUIRED | values)
    (before,) = held("rayservices")
    rewrite_as_kuberay(["ray.io/rayservice-finalizer"])
    try:
        assert held("rayservices")[0]["spec"] == before["spec"]
        release("upgrade", REQUIRED | values, "--set=image.tag=next,gateways.pods=4")
    finally:
        rewrite_as_kuberay([])


def test_the_generated_key_outlasts_upgrades_and_a_second_install():
    release("install", REQUIRED)
    key = stored_key()
    for change in "image.tag=next", "apiKeys.secret=mine", "apiKeys.enabled=false", "model=other":
        release("upgrade", REQUIRED, f"--set={change}")
    assert helm("uninstall", "demo", values=None).returncode == 0
    release("install", REQUIRED)
    assert stored_key() == key != ""


def test_a_rendering_that_cannot_see_the_key_cannot_replace_it():
    def apply():
        return try_kubectl("apply", "-f-", given=json.dumps(Rendering().of_kind("Secret")[0]))

    assert apply().returncode == 0
    key = stored_key()
    assert "immutable" in apply().stderr
    assert stored_key() == key


def test_the_server_would_refuse_a_field_that_kuberay_lacks():
    wrong = Rendering().ray_service
    wrong["spec"]["rayClusterConfig"]["headGroupSpec"]["replicas"] = 1
    assert "unknown field" in try_kubectl("create", "-f-", given=json.dumps(wrong)).stderr


@pytest.mark.parametrize(("strategy", "is_kept"), [("NewCluster", True), ("Replace", False)])
def test_a_new_image_replaces_the_ray_service_only_if_asked(strategy, is_kept):
    def identities(verb, *flags):
        release(verb, REQUIRED | {"upgradeStrategy": strategy}, *flags)
        ray_service, service = held("rayservices,services")
        return ray_service["metadata"]["uid"], service["metadata"]["uid"]

    first = identities("install")
    assert identities("upgrade", "--set=settings.max_num_seqs=8") == first
    ray_service, service = identities("upgrade", "--set=image.tag=next")
    assert (ray_service == first[0], service == first[1]) == (is_kept, True)


def test_the_pods_are_valid_under_the_restricted_security_standard():
    kubectl("create", "namespace", "strict")
    kubectl("label", "namespace", "strict", "pod-security.kubernetes.io/enforce=restricted")

    def refusal(template):
        pod = {"apiVersion": "v1", "kind": "Pod", **template}
        pod["metadata"]["name"] = "pod"
        flags = ["--namespace=strict", "--dry-run=server"]
        return try_kubectl("create", "-f-", *flags, given=json.dumps(pod)).stderr

    for values in EVERYTHING, POOLS:
        assert set(map(refusal, Rendering(**values).pods.values())) == {""}
    job = CHART / "examples" / "jobs" / "fill-cache.yaml"
    assert not try_kubectl("create", "-f", job, "--namespace=strict", "--dry-run=server").stderr
    as_root = {"podSecurityContext": {"runAsNonRoot": False, "runAsUser": 0}}
    assert "IPC_LOCK" in refusal(Rendering(**EVERYTHING | as_root).pods["workers"])


def test_a_load_balancer_keeps_its_ranges_and_a_misspelt_pod_template_is_refused():
    release("install", POOLS)
    assert held("services")[0]["spec"]["loadBalancerSourceRanges"] == ["10.0.0.0/8"]
    wrong = "--set=head.podTemplate.spec.priorityClass=high"
    assert "priorityClass" in helm("upgrade", "demo", CHART, wrong, values=POOLS).stderr
