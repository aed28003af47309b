import itertools
import json
import os
import time
from collections import defaultdict

import pytest

import coordinator
from coordinator.observing import timeline, trace
from tests.observing.conftest import ODD_NAME, SPELLED_OUT
from tests.samples import die_once
from tests.support import block, fail, script, wait_until


def events(path, phase):
    return [event for event in json.loads(path.read_text()) if event["ph"] == phase]


def timed(seconds):
    began = time.monotonic()
    if seconds:
        time.sleep(seconds)
    return began, time.monotonic()


def test_each_closure_of_a_batch_has_its_own_true_time(tmp_path):
    path = tmp_path / "new" / "trace.json"
    with coordinator.Coordinator(2, trace=path) as c:
        truth = c.fetch([c.schedule(timed, 0.002 * (n % 300 == 299)) for n in range(3000)])
    spans = sorted(events(path, "X"), key=lambda span: span["args"]["closure"])
    assert [span["args"]["closure"] for span in spans] == list(range(3000))
    # One origin must put every closure's own readings of the clock inside its span.
    pairs = list(zip(spans, truth, strict=True))
    latest = min(began * 1e6 - span["ts"] for span, (began, _) in pairs)
    earliest = max(ended * 1e6 - span["ts"] - span["dur"] for span, (_, ended) in pairs)
    assert earliest <= latest + 0.1
    lanes = defaultdict(list)
    for span in sorted(spans, key=lambda span: span["ts"]):
        lanes[span["tid"]].append(span)
    for lane in lanes.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(lane))


def test_another_hosts_clock_is_fitted_into_the_round_trip():
    assert trace._aligned([1000, 1001, 1004], sent_at=10, answered_at=16) == [11, 12, 15]


@pytest.fixture
def eventful(tmp_path, flag):
    with coordinator.Coordinator(2, trace=(path := tmp_path / "trace.json")) as c:
        c.schedule(die_once).fetch()
        c.schedule(block, started := flag(), name=ODD_NAME)
        started.wait()
        with pytest.raises(ValueError, match="on purpose"):
            c.schedule(fail).fetch()
        c.schedule(int, name=ODD_NAME)
    return path


def test_losses_retries_and_cancel_alls_are_marked(eventful):
    spans = sorted(events(eventful, "X"), key=lambda span: span["ts"])
    assert [(each["name"], *each["args"].values()) for each in spans] == [
        ("die_once", 0, 0, 0, "lost"),
        ("die_once", 0, 1, 0, "returned"),
        (SPELLED_OUT, 1, 0, 0, "interrupted"),
        ("fail", 2, 0, 0, "raised"),
        (SPELLED_OUT, 3, 0, 1, "returned"),
    ]
    marks = {mark["name"]: mark for mark in reversed(events(eventful, "i"))}
    assert marks["worker_lost"]["tid"] == marks["closure_retried"]["tid"] == spans[0]["tid"]
    assert marks["cancel_all"]["args"]["cause"] == "ValueError: on purpose"
    assert set(timeline.read(eventful).lanes.values()) == {"coordinator", "worker 0", "worker 1"}


@pytest.mark.slow
def test_timeline_draws_names_as_text(eventful, command):
    matplotlib = pytest.importorskip("matplotlib")
    command("timeline", eventful)
    assert eventful.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        command("timeline", eventful, "-o", svg := eventful.with_suffix(".svg"))
    for text in ("worker 1", "retry", "cancel-all", r"&gt;$\frac$"):
        assert text in svg.read_text()
    assert "nothing to draw" in command("timeline", eventful, "--start", 9999, code=1)
    assert "is not a trace" in command("timeline", svg, code=1)


@pytest.mark.slow
def test_a_killed_runs_trace_can_be_read_wherever_it_was_cut(tmp_path):
    source = """
        import coordinator, time
        with coordinator.Coordinator(1, trace="trace.json") as c:
            c.fetch([c.schedule(int), c.schedule(float)])
            time.sleep(999)
    """
    path = tmp_path / "trace.json"
    with script(tmp_path, source) as process:
        wait_until(lambda: path.exists() and '"float"' in path.read_text())
        process.kill()
    text = path.read_text()
    whole = text.index("}}", text.index('"float"')) + 2
    for size in range(text.index("}}", text.index('"int"')) + 2, len(text) + 1):
        path.write_text(text[:size])
        [spans] = timeline.read(path).spans.values()
        assert [name for _, _, name, _ in spans] == ["int", "float"][: 1 + (size >= whole)]


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a full device")
def test_a_full_disk_ends_the_trace_and_not_the_run():
    with (
        pytest.warns(RuntimeWarning, match="the run goes on"),
        coordinator.Coordinator(0, trace="/dev/full") as c,
    ):
        assert c.schedule(abs, -1).fetch() == 1


def test_what_a_slow_disk_cannot_take_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr(trace, "MAX_BACKLOG", 10)
    monkeypatch.setattr(trace, "WRITE_SECONDS", 999)
    with coordinator.Coordinator(0, trace=(path := tmp_path / "trace.json")) as c:
        for _ in range(50):
            c.schedule(int).fetch()
    *marks, last = events(path, "i")
    assert last["name"] == "events_dropped"
    assert len(marks) + len(events(path, "X")) == 11
    assert last["args"]["count"] >= 50 - 11


def test_a_path_that_cannot_be_written_is_refused_before_anything_starts(tmp_path):
    before = os.listdir("/dev/fd")
    with pytest.raises(IsADirectoryError, match="`trace` cannot be written"):
        coordinator.Coordinator(1, trace=tmp_path)
    with pytest.raises(TypeError, match="`trace` must be the path"):
        coordinator.Coordinator(1, trace=True)
    assert set(os.listdir("/dev/fd")) <= set(before)
