"""A real kube-apiserver judges the manifests. There is no kubelet, so no pod runs."""

import json
import secrets
import subprocess

import click
import pytest
import trustme
import yaml

from kvkeeper.cli.main import main
from tests.deploy.programs import ROOT, free_ports, run, running
from tests.support.harness import eventually

VARIANTS = "base", "multi-node"


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory):
    folder, token, authority = tmp_path_factory.mktemp("cluster"), secrets.token_hex(), trustme.CA()
    store, peers, port = free_ports(3)
    leaf = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca")
    leaf.cert_chain_pems[0].write_to_path(folder / "cert")
    leaf.private_key_pem.write_to_path(folder / "key")
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "kubeconfig").touch()
    etcd = (
        *("etcd", "--data-dir=etcd", "--unsafe-no-fsync", "--log-level=error"),
        f"--listen-client-urls=http://127.0.0.1:{store}",
        f"--advertise-client-urls=http://127.0.0.1:{store}",
        f"--listen-peer-urls=http://127.0.0.1:{peers}",
    )
    apiserver = (
        *("kube-apiserver", f"--etcd-servers=http://127.0.0.1:{store}", f"--secure-port={port}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
        *("--tls-cert-file=cert", "--tls-private-key-file=key", "--token-auth-file=tokens"),
        *("--service-account-key-file=key", "--service-account-signing-key-file=key"),
        "--service-account-issuer=test",
    )
    command = (
        *("kubectl", f"--server=https://127.0.0.1:{port}", f"--token={token}"),
        *(f"--certificate-authority={folder}/ca", f"--kubeconfig={folder}/kubeconfig"),
        f"--cache-dir={folder}/cache",
    )

    def is_ready():
        assert server.poll() is None, (folder / "log").read_text()
        return not subprocess.run(
            [*command, "get", "--raw=/readyz"], capture_output=True
        ).returncode

    with (
        (folder / "log").open("w") as log,
        running(*etcd, cwd=folder),
        running(*apiserver, cwd=folder, stderr=log) as server,
    ):
        eventually(is_ready, 120)
        yield lambda *words, **options: run(*command, "--warnings-as-errors", *words, **options)


def pods(variant):
    """The pod template of each workload, by its name."""
    objects = yaml.safe_load_all(run("kubectl", "kustomize", ROOT / "deploy/kubernetes" / variant))
    return {
        each["metadata"]["name"]: each["spec"]["template"]
        for each in objects
        if "template" in each["spec"]
    }


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_api_server_accepts_the_manifests_and_their_pods_as_restricted(kubectl, variant):
    namespace = f"--namespace={variant}"
    kubectl("create", "namespace", variant)
    kubectl("label", "namespace", variant, "pod-security.kubernetes.io/enforce=restricted")
    kubectl("create", "serviceaccount", "default", namespace)
    kubectl("apply", "--validate=strict", namespace, "-k", ROOT / "deploy/kubernetes" / variant)
    for name, template in pods(variant).items():
        pod = {"apiVersion": "v1", "kind": "Pod", **template}
        pod["metadata"]["name"] = name
        kubectl("create", "--validate=strict", namespace, "-f", "-", input=json.dumps(pod))

    stored = json.loads(kubectl("get", "pod", "engine", namespace, "--output=json"))["spec"]
    (sidecar,) = stored["initContainers"]
    (worker,) = (each for each in stored["containers"] if each["name"] == "worker")
    assert sidecar["restartPolicy"] == stored["restartPolicy"] == "Always"
    assert sidecar["resources"]["claims"] == worker["resources"]["claims"] == [{"name": "gpu"}]
    claim = stored["resourceClaims"][0]["resourceClaimTemplateName"]
    kubectl("get", "resourceclaimtemplate", claim, namespace)


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_sidecars_variables_are_the_servers_flags_and_match_its_probes(variant, monkeypatch):
    (sidecar,) = pods(variant)["engine"]["spec"]["initContainers"]
    variables = {each["name"]: each["value"] for each in sidecar["env"] if "value" in each}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    context = main.commands["serve"].make_context("serve", [], parent=click.Context(main))
    for name in variables:
        source = context.get_parameter_source(name.removeprefix("KVKEEPER_").lower())
        assert source is click.core.ParameterSource.ENVIRONMENT
    for probe in "startupProbe", "readinessProbe", "livenessProbe":
        assert context.params["health_listen"] == f"0.0.0.0:{sidecar[probe]['grpc']['port']}"
