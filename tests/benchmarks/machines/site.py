"""One run: `site FOLDER`, in network and process namespaces of its own, which end with it.

It reads FOLDER/setting, and leaves in FOLDER/outcome when its clock ran, and the links' traffic.
"""

import itertools
import json
import os
import secrets
import shlex
import subprocess
import sys
import time
from pathlib import Path

import psutil

from tests.benchmarks.machines.setting import HUB, Setting, read_steps

WARM_UP_STEPS = 3
OWN_PROCESSES = ["--pid", "--fork", "--kill-child", "--mount-proc"]

_BIN = shlex.quote(os.path.dirname(sys.executable))
_PYTHON = shlex.quote(sys.executable)
_JOB = "-m tests.benchmarks.machines.jobs"
_ENV = {
    "COORDINATOR_TOKEN": secrets.token_hex(16),
    "GLOO_SOCKET_IFNAME": "eth0",
    "OMP_NUM_THREADS": "1",
    "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",
    "TORCHFT_USE_OTEL": "false",
}


def commands(setting, folder):
    """What the hub runs, and what each machine does."""
    job = f"{_JOB} {setting.contestant} {shlex.quote(str(folder))}"
    lighthouse = "--heartbeat_timeout_ms 500 --join_timeout_ms 1000 --quorum_tick_ms 10"
    rendezvous = "is_host=0,last_call_timeout=1,keep_alive_interval=1,keep_alive_max_attempt=2"
    return {
        "ours": (
            f"{_PYTHON} {job}",
            f"{_PYTHON} -m coordinator worker --connect={HUB}:7070 --workers={setting.workers}"
            + ("" if setting.is_encrypted else " --tls=off"),
        ),
        "ddp": (
            "true",
            f"export MASTER_ADDR=10.99.0.2 MASTER_PORT=29500; n={setting.workers}; "
            f"for i in $(seq $n); do RANK=$((RANK * n + i - 1)) "
            f"WORLD_SIZE=$((n * {setting.machines})) {_PYTHON} {job} & done; wait",
        ),
        "torchft": (
            f"{_BIN}/torchft_lighthouse --bind {HUB}:29510 --min_replicas 1 {lighthouse}",
            f"while true; do {_PYTHON} {job}; done",
        ),
        "torchrun": (
            f"{_PYTHON} {_JOB} store {shlex.quote(str(folder))}",
            f"while true; do {_BIN}/torchrun --nnodes=1:{setting.machines} --max-restarts=1000 "
            f"--rdzv-backend=c10d --rdzv-endpoint={HUB}:29400 --rdzv-id=job "
            f"--rdzv-conf={rendezvous} --local-addr=$(hostname) {job}; done",
        ),
    }[setting.contestant]


def run(command, **options):
    subprocess.run(command.split(), check=True, text=True, **options)


class Machine:
    def __init__(self, number, place, command, setting):
        self.place, self._cable, address = place, f"cable{number}", f"10.99.0.{number + 2}"
        own = {"RANK": str(place), "SLOWNESS": str(1 if number else setting.slowness)}
        script = f"echo; read _; hostname {address}; exec >&2; {command}"
        self._process = subprocess.Popen(
            ["unshare", "--net", "--uts", *OWN_PROCESSES, "sh", "-c", script],
            env=os.environ | _ENV | own,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._process.stdout.readline()
        pid = self._process.pid
        inside = f"nsenter --net --target {pid}"
        run(f"ip link add {self._cable} up master hub type veth peer name eth0 netns {pid}")
        steps = f"link set lo up\nlink set eth0 up\naddress add {address}/24 dev eth0\n"
        run(f"{inside} ip -batch -", input=steps)
        shape = f"root tbf rate {setting.mbit}mbit burst 256k latency 50ms"
        run(f"tc qdisc add dev {self._cable} {shape}")
        run(f"{inside} tc qdisc add dev eth0 {shape}")
        self._process.stdin.close()

    @property
    def has_ended(self):
        return self._process.poll() is not None

    def preempt(self):
        """The link goes down first, since a machine that is taken away sends no reset."""
        run(f"ip link set {self._cable} down")
        self._process.kill()


class Site:
    def __init__(self, folder):
        self._folder, self._setting = folder, Setting.load(folder)
        self._machines, self._numbers = [], itertools.count()
        on_hub, self._command = commands(self._setting, folder)
        run("ip link set lo up")
        run("ip link add hub up address 02:00:00:00:00:01 type bridge")
        run(f"ip address add {HUB}/24 dev hub")
        self._hub = subprocess.Popen(on_hub, shell=True, env=os.environ | _ENV)

    def watch(self):
        setting, folder = self._setting, self._folder
        self._resize(setting.machines)
        self._until(lambda: (folder / "full").exists())
        self._take_steps(WARM_UP_STEPS)
        began, sent = read_steps(folder)[-1].time, _sent()
        for moment, count in [*setting.counts, (setting.seconds, None)]:
            time.sleep(max(began + moment - time.monotonic(), 0))
            self._check_job()
            if count is not None:
                self._resize(count)
        self._take_steps(setting.steps)
        return began, time.monotonic(), _sent() - sent

    def _resize(self, count):
        """The oldest go first, so that none of the first machines is left in the end."""
        while len(self._machines) > count:
            self._machines.pop(0).preempt()
        for place in range(self._setting.machines):
            if len(self._machines) < count and all(each.place != place for each in self._machines):
                number = next(self._numbers)
                self._machines.append(Machine(number, place, self._command, self._setting))

    def _take_steps(self, count):
        wanted = len(read_steps(self._folder)) + count
        self._until(lambda: len(read_steps(self._folder)) >= wanted)

    def _until(self, condition):
        while not condition():  # The runner's time-out bounds this.
            self._check_job()
            time.sleep(0.03)

    def _check_job(self):
        if self._hub.poll() or any(each.has_ended for each in self._machines):
            raise SystemExit("the job has failed")


def _sent():
    """The bytes that all machines have sent, which their cables have received."""
    counters = psutil.net_io_counters(pernic=True).items()
    return sum(each.bytes_recv for name, each in counters if name.startswith("cable"))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "outcome").write_text(json.dumps(Site(folder).watch()))
