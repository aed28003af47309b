"""The manual's samples run, its links lead somewhere, and its bounds are those of the code."""

import inspect
import pkgutil
import re
import subprocess
import sys

import pytest

import coordinator
from coordinator.core.closure import Options
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(
    r"^(?P<excuse><!-- not run: .+ -->\n)?```(?P<language>\w*)\n(?P<code>(?s:.*?))^```$", re.M
)


def samples():
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        for block in BLOCK.finditer(text):
            if block["language"] == "python" and not block["excuse"]:
                line = text.count("\n", 0, block.start()) + 1
                yield pytest.param(block["code"], id=f"{page.name}:{line}")


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.slow
@pytest.mark.parametrize("code", list(samples()))
def test_sample_runs_alone_in_an_empty_folder(code, tmp_path):
    script, folder = tmp_path / "sample.py", tmp_path / "empty"
    script.write_text(code, encoding="utf-8")
    folder.mkdir()
    ran = subprocess.run(
        [sys.executable, script], cwd=folder, capture_output=True, text=True, timeout=250
    )
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_relative_links_resolve():
    broken = [
        f"{page.name}: {link}"
        for page in PAGES
        for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
        if not leads_somewhere(page, link)
    ]
    assert not broken


# For each row of the fixed bounds, the constants behind its figures, in order. A module is named
# by the end of its path.
BOUNDS = {
    "Lost workers that use no retry": "losses:MAX_EXCUSED",
    "Failed starts": "staffing:START_TRIES,FIRST_BACKOFF",
    "A batch": """protocol.worker:MAX_BATCH backlog:BATCH_BYTES process.progress:CAPACITY
        dispatch:BATCH_SECONDS""",
    "How far `map`": "",
    "One message": "frames:MAX_MESSAGE_BYTES,MAX_ENVELOPE_BYTES",
    "Replies": "ledger:MAX_REMEMBERED_BYTES,MAX_WRITES",
    "Servers lost": "automatic:MAX_SERVER_LOSSES",
    "Skipped micro-batches": "skips:MAX_IN_A_ROW,MAX_DOUBTS",
    "A checkpoint's label": "manifest:MAX_LABEL",
    "Lost hosts": "losses:FREE_HOSTS",
    "Tries at building": "replicas.group:BUILD_TRIES checkpointer:SAVE_TRIES",
    "Silence of a host": "suspicions:SUSPECT_SECONDS",
    "Silence of the other machine": "core.settings:CUT_SECONDS",
    "The pause before a host": "cuts:FIRST_PAUSE,MAX_PAUSE",
    "A dial": "tcp:CONNECT_SECONDS",
    "Errors of a": "core.devices:TRIES",
    "A worker's first micro-batch": "steps.running:WARM_UP_SECONDS",
    "How far a replica": "server.replica:MIN_KEPT_STEPS,MAX_KEPT_BYTES members:MAX_BEHIND",
    "Replicas of one host": "replicas.log:MAX_DISSENTS,SOON_ENTRIES",
    "Failed moves": "moves:MAX_FAILED_MOVES",
    "The `state_dict`": "seeking:MAX_STATE_BYTES",
    "Reading a dataset's shard": "cursors:SLOW_SECONDS",
    "A seeded closure's wait": "worker.batches:READ_SECONDS",
    "Compiled functions": "compiled:MAX_KEPT,MAX_KEPT_BYTES",
    "Closures in a row": "streams:MAX_IDLE_STEPS",
    "Workers, servers": "checks:MAX_COUNT",
    "The names": "checks:MAX_TEXT",
    "One report": "channel:MAX_REPORT_BYTES",
    "Unread reports": "dispatch:MAX_REPORTS",
    "A remote exception": "failures:MAX_CHAIN,MAX_FRAMES,MAX_TEXT,MAX_PICKLE_BYTES",
    "Shared memory": "segments:MAX_OPEN_SEGMENTS,MAX_POOLED_SEGMENTS,MAX_POOLED_BYTES,IDLE_SECONDS",
    "Workers' output": "pipes:READ_BYTES forks:MAX_OUTPUT_BACKLOG",
    "A supervisor's clean-up": "clusters.local:EXIT_SECONDS",
    "The handshake": "handshake:SECONDS,MAX_PENDING,PATIENCE_SECONDS",
    "Silence": "tcp:SILENCE_SECONDS",
    "A host's wait": "route:BUSY_SECONDS",
    "A host's trial": "machine.gpus:COUNT_SECONDS",
    "`coordinator run`": "lobby:HOST_TIMEOUT,FAREWELL_SECONDS",
    "Tries at an upload": "mirror:UPLOAD_TRIES,RETRY_SECONDS",
    "One of your modules": "sources:MAX_BYTES,MAX_ENTRIES",
    "The lease": "lock:EXPIRE_SECONDS",
    "Reads of a checkpoint": "folder:LOAD_ATTEMPTS",
    "Diagnostics": "observing.diagnostics:MAX_PROBES,MAX_PROBE_BYTES prober:MAX_TEXT",
    "A trace": "trace:MAX_BACKLOG,CLOSE_SECONDS",
    "`coordinator top`": "observing.top:MAX_VIEWERS",
    "The metrics port": "metrics:MAX_CONNECTIONS",
}
UNITS = {"": 1, "ms": 0.001, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def full_name(module):
    pattern = f"**/{module.replace('.', '/')}.py"
    (path,) = [*ROOT.glob(f"coordinator/{pattern}"), *ROOT.glob(f"workers/{pattern}")]
    return ".".join(path.relative_to(ROOT).with_suffix("").parts)


def bounds(table):
    """The first cell of each row in one of the last two tables, and the figures in the second."""
    tables = re.findall(r"\|---\|\n((?:\|.*\n)+)", prose(ROOT / "docs/promises.md"))
    for row in tables[table].splitlines():
        what, bound, _ = row.strip("| ").split(" | ")
        figures = re.findall(r"(\d[\d,.]*) ?(ms|[KMG]iB)?", bound)
        yield what, [float(figure.replace(",", "")) * UNITS[unit] for figure, unit in figures]


def test_the_stated_defaults_are_the_real_ones():
    options = inspect.signature(coordinator.Coordinator).parameters
    defaults = {name: option.default for name, option in options.items()}
    defaults["retries"] = Options().retries
    for names, stated in bounds(-2):
        assert stated == [defaults[name] for name in re.findall(r"\w+", names)]


def test_the_stated_fixed_bounds_are_the_real_ones():
    for (what, stated), (start, constants) in zip(bounds(-1), BOUNDS.items(), strict=True):
        groups = [group.split(":") for group in constants.split()]
        names = [
            f"{full_name(module)}:{name}" for module, names in groups for name in names.split(",")
        ]
        assert what.startswith(start)
        assert stated == list(map(pkgutil.resolve_name, names)), what
