import os
import pty
import sys
from contextlib import suppress

import pytest

import coordinator
from tests.support import fail, run_script, script


def test_a_log_gets_one_line_and_its_streams_back(capsys):
    streams = sys.stdout, sys.stderr
    with coordinator.Coordinator(0, progress=True) as c:
        c.schedule(int), c.schedule(int), c.schedule(fail, isolate=True)
    assert (sys.stdout, sys.stderr) == streams
    out, err = capsys.readouterr()
    [line] = err.splitlines()
    assert "3/3 closures" in line and "1 failed" in line
    assert "\x1b" not in line and not out


@pytest.mark.slow
def test_a_terminal_sees_the_bar_move_while_piped_output_stays_in_its_pipe(tmp_path, flag):
    release = flag()
    source = f"""
        import coordinator, sys
        from tests.support import Flag
        with coordinator.Coordinator(1, progress=True) as c:
            c.schedule(int), c.schedule(Flag({release.path!r}).wait)
            print("[bold]result")
            print("[/red] :smile:", end="", file=sys.stderr, flush=True)
    """
    screen, terminal = pty.openpty()
    shown = b""
    with script(tmp_path, source, stderr=terminal, env={**os.environ, "TERM": "xterm"}) as process:
        os.close(terminal)
        with suppress(OSError), open(screen, "rb", buffering=0) as reader:
            while more := reader.read(4096):
                if b"1/2 closures" in (shown := shown + more):
                    release.set()
        assert process.stdout.read() == "[bold]result\n"
    assert process.returncode == 0
    assert b"2/2 closures" in shown
    assert b"[/red] :smile:" in shown


@pytest.mark.slow
def test_a_notebook_has_one_output_that_is_updated_in_place():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    pytest.importorskip("ipykernel")
    sources = [
        "import coordinator; c = coordinator.Coordinator(1, progress=True)",
        "for n in range(5): c.schedule(abs, n)\nc.join(); c.close()",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.execute(notebook)
    [[bar], []] = [cell.outputs for cell in notebook.cells]
    assert bar.data["text/html"].startswith('<progress value="5" max="5"></progress> 5/5 closures')


def test_views_that_are_off_load_nothing_and_start_nothing(tmp_path):
    source = """
        import sys, threading, coordinator
        with coordinator.Coordinator(1) as c:
            c.schedule(int).fetch()
            print(*sorted(thread.name for thread in threading.enumerate()))
            print({"rich", "prometheus_client", "matplotlib"} & sys.modules.keys())
    """
    assert run_script(tmp_path, source) == "MainThread coordinator\nset()\n"
