import inspect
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
    with_quick_script,
)
from tests.hosts import TOKEN, Journal
from tests.support import ROOT, run, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(2 * TRAINING_PATIENCE)]

FILES = ["kubernetes/train.yaml", "ray/rayjob.yaml"]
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
    built_in = [each for each in documents if each["kind"] != "RayJob"]
    pods = [{"apiVersion": "v1", "kind": "Pod", **pod} for _, pod in templates(documents)]
    assert built_in or pods
    for document in built_in + pods:
        document = {"metadata": {}, **document}
        validation.validate(document, KUBERNETES, strict=True)
        with pytest.raises(validation.ValidationError):
            validation.validate(document | {"spec": {"misspelt": 1}}, KUBERNETES, strict=True)
    assert all(pod["spec"]["securityContext"]["runAsNonRoot"] for pod in pods)


def command_of(pod):
    (container,) = pod["spec"]["containers"]
    return container["command"] + container["args"]


def test_the_policy_covers_every_pod_and_port_and_the_service_finds_the_script():
    pytest.importorskip("yaml")
    _, policy, service, *workloads = manifests("kubernetes/train.yaml")
    (ingress,), own = policy["spec"]["ingress"], policy["spec"]["podSelector"]
    assert ingress["from"] == [{"podSelector": own}]
    script, host = pods = [pod for _, pod in templates(workloads)]
    assert all(own["matchLabels"].items() <= pod["metadata"]["labels"].items() for pod in pods)
    assert service["spec"]["selector"] == script["metadata"]["labels"]
    ports = re.findall(
        r"--(?:listen=:|port=)(\d+)", " ".join(command_of(script) + command_of(host))
    )
    assert [each["port"] for each in ingress["ports"]] == [*map(int, ports)]


def test_hosts_ask_for_a_gpu_and_leave_a_lost_node_soon_and_all_have_time_to_save():
    pytest.importorskip("yaml")
    *_, job, hosts = manifests("kubernetes/train.yaml")
    spec = hosts["spec"]["template"]["spec"]
    assert hosts["kind"] == "Deployment"
    assert spec["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": 1}
    waits = {each["key"]: each.get("tolerationSeconds") for each in spec["tolerations"]}
    assert all(waits[f"node.kubernetes.io/{key}"] <= 60 for key in ("unreachable", "not-ready"))
    server_grace = inspect.signature(coordinator.Coordinator).parameters["server_grace"].default
    for _, pod in templates([job, hosts]):
        assert pod["spec"]["terminationGracePeriodSeconds"] > server_grace


CHECK_WITH_SKYPILOT = """
import sys, yaml, sky
from sky.utils import common_utils, schemas

config, *tasks = (yaml.safe_load(open(each)) for each in sys.argv[1:])
common_utils.validate_schema(config, schemas.get_config_schema())
for task in tasks:
    given = ([(name, "x") for name in task[kind]] for kind in ("envs", "secrets"))
    (resources,) = sky.Task.from_yaml_config(task, *given).resources
    print(resources.use_spot, resources.accelerators)
"""


@pytest.mark.release
def test_skypilot_takes_its_recipe_and_refuses_a_misspelt_one(own_network, tmp_path):
    """Its check of regions and machines is left out, since that downloads a catalogue."""
    if not (python := ROOT / ".venv-skypilot/bin/python").exists():
        pytest.skip("needs SkyPilot, which `make release-check` installs")
    files = [DEPLOY / f"skypilot/{name}.yaml" for name in ("config", "script", "host")]
    env = {"HOME": str(tmp_path), "SKYPILOT_DISABLE_USAGE_COLLECTION": "1"}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "PATH": PATH}
    check = partial(run, python, "-c", CHECK_WITH_SKYPILOT, cwd=ROOT, env=env)
    assert check(*files).splitlines()[-2:] == ["False None", "True {'L4': 1}"]
    (misspelt := tmp_path / "host.yaml").write_text(files[2].read_text().replace("use_", "uses_"))
    with pytest.raises(AssertionError, match="uses_spot"):
        check(files[0], misspelt)


class Pod:
    """A container's command, environment and probe, with its paths in a folder of its own.

    The command is the first process of its own namespace, as in a container.
    """

    def __init__(self, launch, pod, root, hosts, port):
        spec = pod["spec"]
        (container,) = spec["containers"]
        self._root, self._probe = with_quick_script(app_folder(root)), container["readinessProbe"]
        (root / "tmp").mkdir()
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            os.mkdir(path := self._local(mount["mountPath"]))
            if "secret" in volumes[mount["name"]]:
                (root / path / "token").write_text(f"{TOKEN}\n")
        env = {each["name"]: self._local(each["value"]) for each in container["env"]}
        if "limits" in container["resources"]:
            env["CUDA_VISIBLE_DEVICES"] = str(port)
        with_names = f'mount --bind {hosts} /etc/hosts && cd {root} && exec "$@"'
        unshare = ["unshare", "--pid", "--mount-proc", "--kill-child"]
        self._start = partial(
            launch,
            # These pods share one address, so each needs a port of its own.
            *(self._local(each).replace("=7071", f"={port}") for each in command_of(pod)),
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
        """Do as its controller does. Returns whether the pod is complete."""
        is_complete = self.codes[-1] == 0 and "tcpSocket" in self._probe  # Only the Job's can be.
        if self.codes[-1] is not None and not is_complete:
            assert len(self.runs) < 6, self.log
            self.runs.append(self._start())
        return is_complete

    def signal(self, number):
        self.runs[-1].family[1].send_signal(number)

    def is_ready(self):
        if "exec" in self._probe:
            return subprocess.call(list(map(self._local, self._probe["exec"]["command"]))) == 0
        with socket.socket() as sock:
            return sock.connect_ex(("127.0.0.1", self._probe["tcpSocket"]["port"])) == 0

    def _local(self, text):
        return re.sub("(^|=)/", rf"\1{self._root}/", text)


def test_the_pods_come_back_from_preemptions_and_an_interrupt(own_network, launch, tmp_path):
    pytest.importorskip("yaml")
    (hosts := tmp_path / "hosts").write_text("127.0.0.1 localhost trainer-script\n")
    of_script, of_host = (pod for _, pod in templates(manifests("kubernetes/train.yaml")))

    def start(template):
        pods.append(Pod(launch, template, tmp_path / f"pod-{len(pods)}", hosts, 7071 + len(pods)))
        return pods[-1]

    def control(until):
        wait_until(lambda: [pod.reconcile() for pod in pods] and until())

    def go_on_then(victim, number):
        """Let the script log one more step, and hold it there while the signal is sent."""
        logged = script.log.count("loss")
        control(lambda: script.log.count("loss") > logged)
        script.signal(signal.SIGSTOP)
        runs = len(victim.runs)
        victim.signal(number)
        script.signal(signal.SIGCONT)
        control(lambda: len(victim.runs) > runs)

    pods = []
    host, other = start(of_host), start(of_host)
    assert not any(pod.is_ready() for pod in pods)
    script = start(of_script)
    wait_until(lambda: script.is_ready() and (host.is_ready() or other.is_ready()))

    go_on_then(script, signal.SIGTERM)
    go_on_then(script, signal.SIGINT)
    go_on_then(host, signal.SIGTERM)
    go_on_then(other, signal.SIGKILL)
    control(script.reconcile)
    assert script.codes == [128 + signal.SIGTERM, 128 + signal.SIGINT, 0]
    assert host.codes[1:] == other.codes[1:] == [None]  # No container ever ends by itself.
    assert script.log.count("coordinator: resumed from step") == 2
    assert_trained(script.log)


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
GresTypes=gpu
NodeName=n1 NodeAddr=127.0.0.1 CPUs=4 Gres=gpu:2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
PartitionName=p Nodes=n1 Default=YES GraceTime=20
PartitionName=urgent Nodes=n1 PriorityTier=2
"""


@pytest.fixture
def slurm(own_network, launch, tmp_path_factory):
    """It runs one of Slurm's commands. Its node has two GPUs, whose files are other devices."""
    if not shutil.which("slurmctld"):
        pytest.skip("needs Slurm, which `make release-check` installs")
    # slurmd resolves nothing, not even a number, while 127.0.0.1 is the only address.
    subprocess.run(["ip", "address", "add", "127.0.0.2/8", "dev", "lo"], check=True)
    folder = app_folder(tmp_path_factory.mktemp("slurm"))
    (folder / "slurm.conf").write_text(SLURM_CONF.format(folder))
    (folder / "gres.conf").write_text("Name=gpu File=/dev/zero\nName=gpu File=/dev/full\n")
    env = {"SLURM_CONF": str(folder / "slurm.conf"), "PATH": PATH}
    launch("-D", command=["slurmctld"], env=env)
    node = launch("-D", "-N", "n1", command=[*CONTAINED, "slurmd"], env=env)
    wait_until(lambda: launch("-ho", "%t", command=["sinfo"], env=env).output() == "idle\n")

    def slurm(command, *arguments):
        return launch(*arguments, command=[command], env=env).output()

    slurm.folder, slurm.node = folder, node
    return slurm


def submit(slurm, *script):
    (out := slurm.folder / "out").touch()
    recipe = DEPLOY / "slurm/train.sbatch"
    said = slurm("sbatch", f"--chdir={slurm.folder}", "-o", "out", recipe, "run", *script)
    assert "Submitted" in said
    return out


@pytest.fixture
def slurm_job(slurm):
    """The recipe as job 1, once it is training. Gives `slurm`, the output and the script."""
    with_quick_script(slurm.folder)
    out = submit(slurm)
    wait_until(lambda: "loss" in out.read_text())
    (trainer,) = [each for each in slurm.node.family if "--listen" in each.cmdline()]
    return slurm, out, trainer


@pytest.fixture(scope="module")
def models():
    """This fetches them before the test leaves the network."""
    from examples.trainer import language

    language(0.0)


@pytest.mark.release
def test_the_trainer_example_runs_on_slurm(models, monkeypatch, request):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    slurm = request.getfixturevalue("slurm")
    out = submit(slurm, "examples/trainer.py", "language", "output", "--cpu")
    for step in (4, 8, 12):
        wait_until(lambda: f"/run/checkpoint-{step}" in out.read_text(), TRAINING_PATIENCE)  # noqa: B023
    wait_until(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", "1"))
    assert out.read_text().count("joined the coordinator at 127.0.0.1:20001") == 2
    assert (slurm.folder / "output/out/adapter_model.safetensors").exists()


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
    assert output.count("has joined, with 1 worker(s)") == 4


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
