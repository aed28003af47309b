import inspect
import json
import os
import re
import shutil
import signal
import socket
import subprocess
from functools import partial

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


def test_a_hosts_job_replaces_a_pod_whose_node_is_unreachable():
    pytest.importorskip("yaml")
    _, _, *hosts = manifests("kubernetes/jobs.yaml")
    for job, pod in templates(hosts):
        # With either of these, a Job waits for the pod's end, which nobody is left to report.
        assert not {"podFailurePolicy", "podReplacementPolicy"} & job.keys()
        assert job["backoffLimit"] >= 1000  # Every preemption counts.
        waits = {each["key"]: each["tolerationSeconds"] for each in pod["spec"]["tolerations"]}
        assert all(waits[f"node.kubernetes.io/{key}"] <= 60 for key in ("unreachable", "not-ready"))


def test_pods_have_time_for_a_last_save_and_a_failing_script_is_given_up():
    pytest.importorskip("yaml")
    server_grace = inspect.signature(coordinator.Coordinator).parameters["server_grace"].default
    jobs, (tfjob,) = manifests("kubernetes/jobs.yaml"), manifests("kubernetes/tfjob.yaml")
    for _, pod in templates([jobs, tfjob]):
        assert pod["spec"].get("terminationGracePeriodSeconds", 30) > server_grace
    assert "backoffLimit" in tfjob["spec"]["runPolicy"]


class Pod:
    """A container's command, environment and probe, with its paths in a folder of its own.

    The command is the first process of its own namespace, as in a container.
    """

    def __init__(self, launch, holder, root, hosts, env):
        self._holder, spec = holder, holder["template"]["spec"]
        (container,) = spec["containers"]
        self._root, self._probe = app_folder(root), container["readinessProbe"]
        (root / "tmp").mkdir()
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            os.mkdir(path := self._local(mount["mountPath"]))
            if "secret" in volumes[mount["name"]]:
                (root / path / "token").write_text(f"{TOKEN}\n")
        env = env | {each["name"]: self._local(each["value"]) for each in container["env"]}
        with_names = f'mount --bind {hosts} /etc/hosts && cd {root} && exec "$@"'
        unshare = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        self._start = partial(
            launch,
            *map(self._local, container["command"]),
            command=[*unshare, "sh", "-c", with_names, "pod"],
            env=env | {"PATH": PATH},
        )
        self.runs = [self._start()]

    @property
    def log(self):
        return "".join(run.log for run in self.runs)

    @property
    def codes(self):
        return [run.process.poll() for run in self.runs]

    def reconcile(self):
        """Do as a Job's or a TFJob's controller does. Returns whether the pod is complete."""
        if self.codes[-1] not in (None, 0):
            is_job = self._holder["template"]["spec"].get("restartPolicy") is not None
            assert is_job or self._holder["restartPolicy"] == "OnFailure"
            assert len(self.runs) <= self._holder.get("backoffLimit", 6), self.log
            self.runs.append(self._start())
        return self.codes[-1] == 0

    def signal(self, number):
        self.runs[-1].family[1].send_signal(number)

    def is_ready(self):
        if "exec" in self._probe:
            return subprocess.call(list(map(self._local, self._probe["exec"]["command"]))) == 0
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", self._probe["tcpSocket"]["port"])) == 0

    def _local(self, text):
        return re.sub("(^|=)/", rf"\1{self._root}/", text)


@pytest.mark.parametrize("name", ["kubernetes/jobs.yaml", "kubernetes/tfjob.yaml"])
def test_the_pods_come_back_from_preemptions_and_an_error(own_network, launch, tmp_path, name):
    pytest.importorskip("yaml")
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 localhost digits-chief digits-chief-0\n")
    replicas = [
        (pod["metadata"]["labels"]["role"], index, holder)
        for holder, pod in templates(manifests(name))
        for index in range(holder.get("parallelism") or holder.get("replicas") or 1)
    ]
    cluster = {job: [] for job, _, _ in replicas}
    for job, index, _ in replicas:
        cluster[job].append(f"digits-{job}-{index}:2222")

    def run(job, index, holder):
        config = json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})
        env = {"TF_CONFIG": config} if "tfjob" in name else {}
        pods.append(Pod(launch, holder, tmp_path / f"{job}-{index}", hosts, env))
        return pods[-1]

    def control(until):
        wait_until(lambda: [pod.reconcile() for pod in pods] and until())

    def go_on_then(victim, number):
        """Let the chief log one more step, and hold it there while the signal is sent."""
        logged = chief.log.count("loss")
        control(lambda: chief.log.count("loss") > logged)
        chief.signal(signal.SIGSTOP)
        runs = len(victim.runs)
        victim.signal(number)
        chief.signal(signal.SIGCONT)
        control(lambda: len(victim.runs) > runs)

    pods = []
    worker, other = [run(*each) for each in replicas[1:]]
    assert not any(pod.is_ready() for pod in pods)
    chief = run(*replicas[0])
    wait_until(lambda: chief.is_ready() and (worker.is_ready() or other.is_ready()))

    go_on_then(chief, signal.SIGTERM)
    go_on_then(chief, signal.SIGINT)  # The script raises KeyboardInterrupt.
    go_on_then(worker, signal.SIGTERM)
    go_on_then(other, signal.SIGKILL)
    control(lambda: all(pod.codes[-1] == 0 for pod in pods))
    assert chief.codes[0] == worker.codes[0] == 128 + signal.SIGTERM
    assert [len(pod.runs) for pod in pods] == [2, 2, 3]
    assert "checkpoint_restored" in chief.runs[1].log
    assert_trained(chief.log)


SLURM_CONF = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
SchedulerParameters=sched_interval=1
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
StateSaveLocation={0}
SlurmdSpoolDir={0}
SlurmctldPidFile={0}/controller.pid
SlurmdPidFile={0}/node.pid
NodeName=n1 NodeAddr=127.0.0.1 CPUs=4
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=p Nodes=n1 Default=YES GraceTime=20
PartitionName=urgent Nodes=n1 PriorityTier=2
"""


@pytest.fixture
def slurm_job(own_network, launch, tmp_path_factory):
    """The recipe as job 1, once it is training. Gives `slurm`, the output and the script."""
    if not shutil.which("slurmctld"):
        pytest.skip("needs Slurm, which `make release-check` installs")
    # slurmd resolves nothing, not even a number, while 127.0.0.1 is the only address.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    folder = app_folder(tmp_path_factory.mktemp("slurm"))
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder))
    env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}
    launch("-D", command=["slurmctld"], env=env)
    node = launch("-D", "-N", "n1", command=[*CONTAINED, "slurmd"], env=env)
    script = DEPLOY / "slurm/train.sbatch"
    wait_until(lambda: launch("-ho", "%t", command=["sinfo"], env=env).output() == "idle\n")

    def slurm(command, *arguments):
        return launch(*arguments, command=[command], env=env).output()

    (out := folder / "out").touch()
    slurm("sbatch", f"--chdir={folder}", "-o", "out", script)
    wait_until(lambda: "loss" in out.read_text())
    (trainer,) = [each for each in node.family if "deploy.train" in each.cmdline()]
    return slurm, out, trainer


@pytest.mark.release
@pytest.mark.parametrize(
    ("options", "state"), [(["--signal=TERM"], "FAILED"), ([], "CANCELLED")], ids=["steps", "job"]
)
def test_a_slurm_job_that_its_user_ends_saves_and_stays_ended(slurm_job, options, state):
    slurm, out, _ = slurm_job
    slurm("scancel", *options, "1")
    wait_until(lambda: f"JobState={state}" in slurm("scontrol", "show", "job", "1"))
    assert "checkpoint_saved" in out.read_text().partition("loss")[2]
    assert "Restarts=0" in slurm("scontrol", "show", "job", "1")


NOTICES = {
    "time limit": ["scancel", "--batch", "--signal=USR1", "1"],  # This is what comes before it.
    "preemption": ["sbatch", "--partition=urgent", "--ntasks=4", "--output=/dev/null", "--wrap=:"],
}


@pytest.mark.release
@pytest.mark.parametrize("notice", NOTICES)
def test_a_signalled_slurm_job_is_requeued_and_ends_the_same(slurm_job, notice):
    slurm, out, trainer = slurm_job
    trainer.suspend()  # Otherwise it might finish before Slurm has decided.
    slurm(*NOTICES[notice])
    if notice == "preemption":
        wait_until(lambda: "PreemptTime=None" not in slurm("scontrol", "show", "job", "1"))
    trainer.resume()
    wait_until(lambda: "JobState=PENDING" in slurm("scontrol", "show", "job", "1"))
    assert "checkpoint_saved" in (first := out.read_text()).partition("loss")[2]
    assert "accuracy" not in first
    # Slurm starts it again after `cred_expire`. Any sooner, and the node might refuse it.
    wait_until(lambda: "checkpoint_restored" in out.read_text())
    wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", "1"))
    assert_trained(output := out.read_text())
    assert output.count("joined the coordinator at 127.0.0.1:20001") == 4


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
