"""The files in deploy/, through the tools that users run on them. A test skips if its tool is missing."""

import json
import os
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from conan_cli.commands.serve import REQUIRE_GPU_VARIABLE
from conan_cli.main import app
from helpers.support import ROOT

DEPLOY = ROOT / "deploy"
LEAST = ["image=conan-engine:1", "models.volume.persistentVolumeClaim.claimName=models"]
SECURE = ["tls.secret=tls", "tls.clientCaSecret=clients", "token.secret=007"]
NO_SCRAPERS = "networkPolicy.scrapers=null"
CLIENT = "networkPolicy.clients[0].podSelector"
MOST = [*LEAST, *SECURE, "gpus=0", "plainMetrics=true", "autoscaling.enabled=true", "nodeSelector.pool=a"]


def tool(name, *arguments, check=True, **options):
    if not shutil.which(name):
        pytest.skip(f"needs {name}")
    done = subprocess.run([name, *map(str, arguments)], capture_output=True, text=True, check=False, **options)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def helm(action, settings, **options):
    return tool("helm", *action, DEPLOY / "chart", *(f"--set={one}" for one in settings), **options)


def rendered(settings):
    return {one["kind"]: one for one in yaml.safe_load_all(helm(["template", "faces"], settings).stdout)}


def parsed(line):
    """The options, as the real command reads them."""
    return typer.main.get_command(app).commands[line[0]].make_context(line[0], line[1:]).params


def instruction(start):
    (line,) = (line for line in (DEPLOY / "Dockerfile").read_text().splitlines() if line.startswith(start))
    return json.loads(line[line.index("[") :])


def test_the_dockerfile_passes_hadolint():
    assert not tool("hadolint", "--failure-threshold", "warning", DEPLOY / "Dockerfile").stderr


def test_the_image_runs_real_commands_and_gets_all_that_the_wheel_needs():
    assert parsed(instruction("CMD"))["host"] == "0.0.0.0"
    assert parsed(instruction("HEALTHCHECK")[1:])["url"] is None
    kept = [line[1:] for line in (DEPLOY / "Dockerfile.dockerignore").read_text().splitlines() if line[0] == "!"]
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    for needed in (*project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"], project["project"]["readme"]):
        assert any(Path(needed).is_relative_to(one) for one in kept), needed
    assert "constraints.txt" in kept


@pytest.mark.parametrize("gpu", [False, True])
def test_compose(gpu, tmp_path):
    files = ["-f", DEPLOY / "compose.yaml", *(["-f", DEPLOY / "compose.gpu.yaml"] if gpu else [])]
    environment = {**os.environ, "MODELS": str(tmp_path), "CPUS": "3"}
    config = tool("docker-compose", *files, "config", "--format", "json", env=environment).stdout
    service = json.loads(config)["services"]["conan"]
    assert {port["host_ip"] for port in service["ports"]} == {"127.0.0.1"}
    assert float(service["cpus"]) == 3
    assert parsed(service["command"])["drain_timeout"] + 5 < int(service["stop_grace_period"].removesuffix("s"))
    assert (service["build"]["args"]["EXTRAS"], "deploy" in service) == ("gpu" if gpu else "serve", gpu)
    assert (service.get("environment") or {}).get(REQUIRE_GPU_VARIABLE) == ("1" if gpu else None)


@pytest.mark.parametrize("settings", [LEAST, MOST], ids=["least", "most"])
def test_the_chart_passes_the_linter_and_the_schemas_of_kubernetes(settings, tmp_path):
    helm(["lint", "--strict"], settings)
    (tmp_path / "all.yaml").write_text(helm(["template", "faces"], settings).stdout)
    report = tool("kubernetes-validate", "--strict", tmp_path / "all.yaml").stdout
    assert report.count("INFO") == len(rendered(settings)), report


def test_the_chart_by_default():
    objects = rendered(LEAST)
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert objects["Deployment"]["spec"]["replicas"] == 2 and "HorizontalPodAutoscaler" not in objects
    assert container["resources"]["limits"] == {"memory": "8Gi", "nvidia.com/gpu": 1}
    assert parsed(container["args"])["tls_cert"] is None and parsed(container["args"])["require_gpu"]
    for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
        assert container[probe]["exec"]["command"] == instruction("HEALTHCHECK")


def admitted(settings):
    """The peers that the policy admits, by port. It must cover the pods, and name no port that they don't open."""
    objects = rendered(settings)
    policy, pod = objects["NetworkPolicy"]["spec"], objects["Deployment"]["spec"]["template"]
    assert policy["podSelector"] == {"matchLabels": pod["metadata"]["labels"]} and policy["policyTypes"] == ["Ingress"]
    assert all(rule["from"] and rule["ports"] for rule in policy["ingress"])  # an empty list matches everything
    peers = {port["port"]: rule["from"] for rule in policy["ingress"] for port in rule["ports"]}
    assert peers.keys() <= {port["containerPort"] for port in pod["spec"]["containers"][0]["ports"]}
    return peers


def test_the_policy_admits_only_labelled_clients_and_the_scraper():
    clients = [{"podSelector": {"matchLabels": {"faces-client": "true"}}}]
    scraper = {  # one peer, so that both must match
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}},
        "podSelector": {"matchLabels": {"app.kubernetes.io/name": "prometheus"}},
    }
    assert admitted(LEAST) == {8000: clients, 8001: clients, 8002: [scraper]}
    assert admitted([*LEAST, *SECURE]) == {8001: clients}
    assert admitted(MOST) == {8001: clients, 8002: [scraper]}
    assert admitted([*LEAST, "networkPolicy.clients=null", NO_SCRAPERS]) == {8000: clients, 8001: clients}


def test_values_change_the_policy():
    peers = ["clients[0].namespaceSelector.matchLabels.team=gate", "scrapers[0].podSelector.matchLabels.app=agent"]
    assert admitted([*MOST, *(f"networkPolicy.{one}" for one in peers)]) == {
        8001: [{"namespaceSelector": {"matchLabels": {"team": "gate"}}}],
        8002: [{"podSelector": {"matchLabels": {"app": "agent"}}}],
    }
    assert "NetworkPolicy" not in rendered([*MOST, "networkPolicy.enabled=false", NO_SCRAPERS])


def test_the_chart_with_security_and_autoscaling():
    objects = rendered(MOST)
    pod = objects["Deployment"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    options = parsed(container["args"])
    assert not options["require_gpu"]
    secrets = {one["name"] for one in pod["volumes"] if "secret" in one}
    mounts = {one["mountPath"] for one in container["volumeMounts"] if one["name"] in secrets}
    assert {
        str(Path(options[name]).parent) for name in ("tls_cert", "tls_key", "tls_client_ca", "token_file")
    } == mounts
    assert [port["name"] for port in objects["Service"]["spec"]["ports"]] == ["grpc"]
    assert "replicas" not in objects["Deployment"]["spec"] and "nvidia.com/gpu" not in container["resources"]["limits"]
    (rule,) = yaml.safe_load((DEPLOY / "prometheus-adapter.yaml").read_text())["rules"]["custom"]
    assert objects["HorizontalPodAutoscaler"]["spec"]["metrics"][0]["pods"]["metric"]["name"] == rule["name"]["as"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (LEAST[:1], "set models.volume"),
        (LEAST[1:], "set image"),
        ([*LEAST, "tls.clientCaSecret=clients"], "needs tls.secret"),
        ([*LEAST, *SECURE, "autoscaling.enabled=true"], "set plainMetrics"),
        ([*MOST, NO_SCRAPERS], "set networkPolicy.scrapers"),
        ([*LEAST, "networkPolicy=null"], "--reset-then-reuse-values"),
        ([*LEAST, "networkPolicy.enabled=null", f"{CLIENT}.matchLabels.app=gate"], "--reset-then-reuse-values"),
    ],
)
def test_the_chart_refuses_values_that_cannot_work(settings, words):
    assert words in helm(["template", "faces"], settings, check=False).stderr


@pytest.mark.parametrize(
    ("flag", "key"),
    [
        ("--set=networkPolicy.scrapers=[]", "scrapers"),
        ("--set=networkPolicy.scrapers={}", "scrapers"),
        ("--set=networkPolicy.clients.podSelector.matchLabels.app=gate", "clients"),
        (f"--set={CLIENT}.matchLabels.gate=true", "gate"),
        (f"--set={CLIENT}.matchLabel.app=gate", "matchLabel"),
        ("--set-string=networkPolicy.enabled=false", "enabled"),
        ("--set-string=plainMetrics=false", "plainMetrics"),
        ("--set=gpus=0.5", "gpus"),
        ("--set-json=gpus=0.5", "gpus"),
    ],
)
def test_the_schema_refuses_malformed_values(flag, key):
    error = helm(["template", "faces", flag], LEAST, check=False).stderr
    assert "schema" in error and key in error


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--set-string=gpus=1"], "Only the peers in networkPolicy.scrapers"),
        ([f"--set={NO_SCRAPERS}"], "No pod can read the metrics"),
        (["--set-json=networkPolicy.scrapers=[]"], "No pod can read the metrics"),
        (["--set=token.secret=7"], "The metrics port is closed"),
    ],
)
def test_the_notes_say_who_can_read_the_metrics(flags, words):
    assert words in helm(["install", "faces", "--dry-run=client", *flags], LEAST).stdout
