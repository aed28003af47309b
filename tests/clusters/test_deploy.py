import json
import os
import re
import shutil
import socket
import subprocess

import pytest

import coordinator
from tests.clusters.recipes import (
    CONTAINED,
    DEPLOY,
    PATH,
    TRAINING_PATIENCE,
    app_folder,
    assert_trained,
    manifests,
)
from tests.hosts import TOKEN, Journal
from tests.support import ROOT, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * TRAINING_PATIENCE)]

FILES = sorted(str(path.relative_to(DEPLOY)) for path in DEPLOY.rglob("*.yaml"))
KUBERNETES = "1.33"


def templates(node):
    """Every pod template below `node`, with the object that holds it."""
    if isinstance(node, dict) and "template" in node:
        yield node, node["template"]
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from templates(child)


@pytest.mark.parametrize("name", FILES)
def test_the_manifests_pass_schema_validation(name):
    validation = pytest.importorskip("kubernetes_validate")
    documents = manifests(name)
    # A custom resource's own schema comes with its operator, but its pods are Kubernetes's.
    built_in = [each for each in documents if each["kind"] not in ("RayJob", "TFJob")]
    pods = [{"apiVersion": "v1", "kind": "Pod", **pod} for _, pod in templates(documents)]
    assert built_in or pods
    for document in built_in + pods:
        document = {"metadata": {}, **document}
        validation.validate(document, KUBERNETES, strict=True)
        with pytest.raises(validation.ValidationError):
            validation.validate(document | {"spec": {"misspelt": 1}}, KUBERNETES, strict=True)
    assert all(pod["spec"]["securityContext"]["runAsNonRoot"] for pod in pods)


def test_the_policy_covers_every_pod_and_the_service_finds_the_chief():
    pytest.importorskip("yaml")
    _, policy = manifests("kubernetes/common.yaml")
    own = policy["spec"]["podSelector"]
    assert policy["spec"]["ingress"] == [{"from": [{"podSelector": own}]}]
    service, chief, *_ = jobs = manifests("kubernetes/jobs.yaml")
    for _, pod in templates([jobs, manifests("kubernetes/tfjob.yaml")]):
        assert own["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert service["spec"]["selector"] == chief["spec"]["template"]["metadata"]["labels"]
    (container,) = chief["spec"]["template"]["spec"]["containers"]
    address = f"{service['metadata']['name']}:{service['spec']['ports'][0]['port']}"
    assert {"name": "COORDINATOR_ADDRESS", "value": address} in container["env"]


class Pod:
    """A container's command, environment and probe, with its paths in a folder of its own."""

    def __init__(self, launch, template, root, hosts, env):
        (container,) = template["spec"]["containers"]
        self._root, self._probe = app_folder(root), container["readinessProbe"]
        (root / "tmp").mkdir()
        volumes = {volume["name"]: volume for volume in template["spec"]["volumes"]}
        for mount in container["volumeMounts"]:
            os.mkdir(path := self._local(mount["mountPath"]))
            if "secret" in volumes[mount["name"]]:
                (root / path / "token").write_text(f"{TOKEN}\n")
        env = env | {each["name"]: self._local(each["value"]) for each in container["env"]}
        with_names = f'mount --bind {hosts} /etc/hosts && cd {root} && exec "$@"'
        self.host = launch(
            *map(self._local, container["command"]),
            command=["unshare", "--mount", "sh", "-c", with_names, "pod"],
            env=env | {"PATH": PATH},
        )

    def is_ready(self):
        if "exec" in self._probe:
            return subprocess.call(list(map(self._local, self._probe["exec"]["command"]))) == 0
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", self._probe["tcpSocket"]["port"])) == 0

    def _local(self, text):
        return re.sub("(^|=)/", rf"\1{self._root}/", text)


@pytest.mark.parametrize("name", ["kubernetes/jobs.yaml", "kubernetes/tfjob.yaml"])
def test_the_pods_commands_train_as_local_processes(own_network, launch, tmp_path, name):
    pytest.importorskip("yaml")
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 localhost digits-chief digits-chief-0\n")
    replicas = [
        (pod["metadata"]["labels"]["role"].replace("server", "ps"), index, pod)
        for holder, pod in templates(manifests(name))
        for index in range(holder.get("parallelism") or holder.get("replicas") or 1)
    ]
    cluster = {job: [] for job, _, _ in replicas}
    for job, index, _ in replicas:
        cluster[job].append(f"digits-{job}-{index}:2222")

    def run(job, index, pod):
        config = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
        env = {"TF_CONFIG": config} if "tfjob" in name else {}
        return Pod(launch, pod, tmp_path / f"{job}-{index}", hosts, env)

    # The server comes last: nothing can be trained without it, so every probe gets its turn.
    chief, server, *workers = replicas
    pods = [run(*each) for each in workers]
    assert not any(pod.is_ready() for pod in pods)
    pods.append(run(*chief))
    wait_until(lambda: all(pod.is_ready() for pod in pods))
    pods.append(run(*server))
    assert [pod.host.wait(TRAINING_PATIENCE) for pod in pods] == [0, 0, 0, 0]
    assert_trained(pods[2].host.log)


SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={0}
SlurmdSpoolDir={0}
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/node.pid
NodeName=n1 NodeAddr=127.0.0.1 CPUs=4
PartitionName=p Nodes=n1 Default=YES
"""


def test_the_sbatch_script_trains_on_a_real_slurm(own_network, launch, tmp_path_factory):
    if not shutil.which("slurmctld"):
        pytest.skip("needs the packages of .ci/system-packages")
    # slurmd resolves nothing, not even a number, while 127.0.0.1 is the only address.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    folder = app_folder(tmp_path_factory.mktemp("slurm"))
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder))
    env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}
    launch("-D", command=["slurmctld"], env=env)
    launch("-D", "-N", "n1", command=[*CONTAINED, "slurmd"], env=env)
    script = DEPLOY / "slurm/train.sbatch"
    wait_until(lambda: launch("-ho", "%t", command=["sinfo"], env=env).output() == "idle\n")

    job = launch("--wait", f"--chdir={folder}", "-o", "out", script, command=["sbatch"], env=env)
    code = job.wait(TRAINING_PATIENCE)
    assert_trained(output := (folder / "out").read_text())
    assert code == 0
    assert output.count("joined the coordinator at 127.0.0.1:20001") == 2


def test_the_manuals_certificate_works(start, launch, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("needs the packages of .ci/system-packages")
    manual = (ROOT / "docs/clusters.md").read_text()
    (commands,) = re.findall(r"```sh\n(mkdir -m 700 secrets.*?)```", manual, re.DOTALL)
    subprocess.run(["sh", "-ec", commands], cwd=tmp_path, check=True)
    tls, token = tmp_path / "secrets", tmp_path / "secrets/token"
    cluster = coordinator.ListeningCluster("127.0.0.1:0", token_file=token, tls=tls)
    c = start(1, cluster=cluster)
    launch("worker", f"--connect={cluster.address}", f"--token-file={token}", f"--tls={tls}")
    assert c.schedule(lambda journal: journal.add(1), c.host(Journal)).fetch() == [1]
