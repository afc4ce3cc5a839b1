"""What the chart renders, and what it refuses. `make test-chart` runs these; they need helm, but no cluster."""

import json
import subprocess

import pytest
import yaml
from harness import ROOT

CHART = ROOT / "helm"
EVERYTHING = yaml.safe_load((ROOT / "tests/deployment/everything.yaml").read_text())


def helm(*arguments, values):
    return subprocess.run(["helm", *arguments, "-f", "-"], input=json.dumps(values), capture_output=True, text=True)


def render(values, release="weft"):
    result = helm("template", release, CHART, values=values)
    assert result.returncode == 0, result.stderr
    resources = [one for one in yaml.safe_load_all(result.stdout) if one]
    named = {(one["kind"], one["metadata"]["name"]): one for one in resources}
    assert len(named) == len(resources)
    return named


def pod(resources, name):
    return resources["Deployment", name]["spec"]["template"]["spec"]


def pods(resources):
    specs = [one["spec"] for (kind, _), one in resources.items() if kind in ("Deployment", "StatefulSet", "Job", "Pod")]
    return [spec["template"]["spec"] if "template" in spec else spec for spec in specs]


def variables(spec):
    return {one["name"]: one.get("value", one.get("valueFrom")) for one in spec["containers"][0]["env"]}


def models(resources):
    (text,) = [one["data"]["models.json"] for one in resources.values() if "models.json" in one.get("data", {})]
    return {model.get("name", model["model"]): model for model in json.loads(text)}


@pytest.mark.parametrize("values", [{}, EVERYTHING, {"models": []}], ids=["defaults", "everything", "no models"])
def test_it_lints_and_every_pod_is_confined_and_complete(values):
    result = helm("lint", "--strict", CHART, values=values)
    assert result.returncode == 0, result.stdout
    for spec in pods(render(values)):
        assert spec["securityContext"]["runAsNonRoot"] and not spec["automountServiceAccountToken"]
        volumes = {volume["name"] for volume in spec.get("volumes", [])} | {"data"}
        for container in spec["containers"] + spec.get("initContainers", []):
            assert container["securityContext"]["readOnlyRootFilesystem"]
            assert {mount["name"] for mount in container.get("volumeMounts", [])} <= volumes
            names = [variable["name"] for variable in container.get("env", [])]
            assert len(names) == len(set(names))


def test_the_default_tag_is_the_one_that_make_builds():
    version = yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"]
    assert f'\nversion = "{version}"\n' in (ROOT / "Cargo.toml").read_text()


def test_a_models_default_preset_and_the_routers_origins_are_passed_on():
    resources = render(EVERYTHING)
    assert [model.get("default_preset") for model in models(resources).values()] == ["terse", None]
    assert variables(pod(resources, "weft-router"))["WEFT_CORS_ORIGINS"].startswith("https://app.example.com,")


def test_the_ingress_allows_the_largest_body_and_a_long_wait_unless_told_otherwise():
    def annotations(port):
        given = render(EVERYTHING)["Ingress", f"weft-{port}"]["metadata"]["annotations"]
        return {name.removeprefix("nginx.ingress.kubernetes.io/"): value for name, value in given.items()}

    limits = {"proxy-body-size": "16m", "proxy-read-timeout": "3600", "proxy-send-timeout": "3600"}
    assert annotations("http") == limits
    assert annotations("grpc") == {**limits, "proxy-read-timeout": "90", "backend-protocol": "GRPC"}


def test_a_pools_gpus_are_its_models_ranks():
    resources = render(EVERYTHING)
    gpu, cpu = pod(resources, "weft-worker-h100"), pod(resources, "weft-worker-small")
    assert gpu["containers"][0]["image"] == "example.com/weft-cuda:7"
    assert gpu["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 4}
    assert [toleration["key"] for toleration in gpu["tolerations"]] == ["reserved", "nvidia.com/gpu"]
    assert {"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}} in gpu["volumes"]
    assert "WEFT_THREADS" not in variables(gpu)
    assert cpu["containers"][0]["image"] == "example.com/weft-cpu:7"
    assert "limits" not in cpu["containers"][0]["resources"]
    assert {"name": "cache", "hostPath": {"path": "/var/cache/weft"}} in cpu["volumes"]
    placed = {name: (model["selector"]["pool"], model["tp"]) for name, model in models(resources).items()}
    assert placed == {"large": ("h100", 4), "owner/small": ("small", 1)}


def test_a_pool_can_set_zero_and_false_over_the_shared_settings():
    shared = {"gpus": 2, "autoscaling": {"enabled": True}}
    resources = render(
        {"worker": shared, "pools": {"off": {"gpus": 0, "replicas": 0, "autoscaling": {"enabled": False}}}}
    )
    assert resources["Deployment", "weft-worker-off"]["spec"]["replicas"] == 0
    assert "--device=cpu" in pod(resources, "weft-worker-off")["containers"][0]["args"]


def test_models_share_the_workers_that_others_leave():
    declared = [{"model": "a"}, {"model": "b", "replicas": 2}, {"model": "c"}, {"model": "d", "replicas": 0}]
    shares = models(render({"models": declared, "worker": {"replicas": 7}}))
    assert {name: model["replicas"] for name, model in shares.items()} == {"a": 2, "b": 2, "c": 3, "d": 0}


def test_an_autoscaler_owns_the_number_of_pods_and_the_model_takes_them_all():
    resources = render(EVERYTHING)
    assert "replicas" not in resources["Deployment", "weft-worker-h100"]["spec"]
    most = resources["HorizontalPodAutoscaler", "weft-worker-h100"]["spec"]["maxReplicas"]
    assert models(resources)["large"]["replicas"] == most == 6


def test_users_text_and_large_numbers_stay_as_they_are():
    text = 'no: "x" $(WEFT_CLUSTER_TOKEN) {{ .Values }} #é<\''
    worker = {"zone": text, "settings": {"maxWaiting": 20_000_000, "noGraphs": True}, "podAnnotations": {"a": text}}
    resources = render({"models": [{"model": "a/b", "name": text, "blockedPhrases": [text + "\n"]}], "worker": worker})
    assert models(resources)[text]["blocked_phrases"] == [text + "\n"]
    template = resources["Deployment", "weft-worker-default"]["spec"]["template"]
    given = variables(template["spec"])
    assert (given["WEFT_MAX_WAITING"], given["WEFT_NO_GRAPHS"]) == ("20000000", "true")
    assert (given["WEFT_ZONE"], template["metadata"]["annotations"]["a"]) == (text.replace("$", "$$"), text)


def test_nothing_is_generated_beside_an_operators_own_etcd_and_secrets():
    resources = render(EVERYTHING)
    assert not {"Secret", "StatefulSet"} & {kind for kind, _ in resources}
    given = variables(pod(resources, "weft-router"))
    assert given["WEFT_ETCD"] == "https://etcd-a:2379,https://etcd-b:2379"
    assert "WEFT_ETCD_CA" in given and "WEFT_ETCD_CERT" not in given
    assert given["WEFT_API_KEYS"] == "$(API_KEY_0),$(API_KEY_1)"
    assert given["API_KEY_1"] == {"secretKeyRef": {"name": "own", "key": "api-key-billing"}}
    assert given["HF_TOKEN"] == {"secretKeyRef": {"name": "hub", "key": "token"}}
    assert given["OTEL_EXPORTER_OTLP_ENDPOINT"].startswith("http://weft-collector:")


def test_the_dashboards_rules_and_collector_are_those_of_deploy():
    resources, deploy = render(EVERYTHING), ROOT / "deploy"
    dashboards = {f"weft-{path.name}": path.read_text() for path in deploy.glob("grafana/*.json")}
    assert dashboards and resources["ConfigMap", "weft-dashboards"]["data"] == dashboards
    rules = yaml.safe_load((deploy / "prometheus/alerts.yaml").read_text())
    assert resources["PrometheusRule", "weft-metrics"]["spec"] == rules
    collector = yaml.safe_load(resources["ConfigMap", "weft-collector"]["data"]["config.yaml"])
    assert collector == yaml.safe_load((deploy / "otel-collector.yaml").read_text())


def test_the_longest_names_fit():
    resources = render({"pools": {"p" * 22: {}}}, release="7." + "r" * 51)
    assert all(len(name) <= 63 and name[0].isalpha() and "." not in name for _, name in resources)


@pytest.mark.parametrize(
    ("values", "key"),
    [
        ({"workers": {"replicas": 3}}, "workers"),
        ({"worker": {"replicas": "two"}}, "worker.replicas"),
        ({"worker": {"settings": {"dtype": "int8"}}}, "worker.settings.dtype"),
        ({"worker": {"settings": {"kvCache": "lots"}}}, "worker.settings.kvCache"),
        ({"worker": {"resources": {"limits": {"memory": "8GB"}}}}, "worker.resources.limits.memory"),
        ({"worker": {"cache": {"emptyDir": {}, "hostPath": {}}}}, "worker.cache"),
        ({"worker": {"gpus": 1, "autoscaling": {"enabled": True}}}, "worker.autoscaling.metrics"),
        ({"pools": {"a": {"gpu": 1}}}, "gpu"),
        ({"pools": {"Big_GPUs": {}}}, "Big_GPUs"),
        ({"pools": {"a": {}, "b": {}}}, "models[0].pool"),
        ({"pools": {"a": {"replicas": 1}}, "models": [{"model": "x"}, {"model": "y"}]}, "pools.a.replicas"),
        ({"models": [{"model": "x", "replicas": 3}]}, "worker.replicas"),
        ({"models": [{"model": "x"}, {"model": "y", "name": "x"}]}, "models[1].name"),
        ({"models": [{"model": "https://huggingface.co/a/b"}]}, "models.0.model"),
        ({"models": [{"model": "a/b", "revision": "main"}]}, "models.0.revision"),
        ({"models": [{"model": "a/b", "defaultPreset": "terse"}]}, "models[0].defaultPreset"),
        ({"models": [{"model": "/models/a"}]}, "models[0].model"),
        ({"router": {"autoscaling": {"enabled": True, "minReplicas": 9}}}, "router.autoscaling.minReplicas"),
        ({"etcd": {"replicas": 2}}, "etcd.replicas"),
        ({"etcd": {"persistence": {"enabled": False}}}, "etcd.replicas"),
        ({"etcd": {"endpoints": ["etcd:2379"]}}, "etcd.endpoints.0"),
        ({"etcd": {"userSecret": "user"}}, "etcd.userSecret"),
        ({"ingress": {"http": {"className": "nginx"}}}, "ingress.http.host"),
        ({"image": {"tag": 1.10}}, "image.tag"),
        ({"image": {"repository": "example.com/weft:1"}}, "image.repository"),
    ],
)
def test_a_wrong_value_is_refused_by_its_key(values, key):
    result = helm("template", CHART, values=values)
    # Helm's releases write a schema's paths with dots or with slashes.
    assert result.returncode == 1 and key in result.stderr.replace("/", "."), result.stderr
