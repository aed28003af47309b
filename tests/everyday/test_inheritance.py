"""Workers start and end as the children of a spawned `ProcessPoolExecutor` do."""

import gc
import multiprocessing
import os
import sys
import time
import weakref

import numpy as np
import pytest

import coordinator
from tests.support import Tally, fail, is_alive, ready_workers, run, run_script, script, wait_until


@pytest.mark.parametrize("preload", [[], ["settings"]])
def test_a_module_sees_the_scripts_command_line_and_flags(tmp_path, preload):
    (tmp_path / "settings.py").write_text(
        "import argparse, sys\n"
        "parser = argparse.ArgumentParser()\n"
        "parser.add_argument('--rate', type=float, default=0.1)\n"
        "parser.add_argument('file')\n"
        "given = parser.parse_args()\n"
        "def seen(): return ascii((given.rate, given.file, sys.flags.optimize, sys.warnoptions))"
    )
    (tmp_path / "train.py").write_text(
        "import coordinator, settings\n"
        f"with coordinator.Coordinator(1, preload={preload}) as c:\n"
        "    print(c.schedule(settings.seen).fetch())"
    )
    flags = "-O", "-Wignore::UserWarning"
    out = run(sys.executable, *flags, "train.py", "--rate", "0.5", b"caf\xe9", cwd=tmp_path)
    assert out == "(0.5, 'caf\\udce9', 1, ['ignore::UserWarning'])\n"


def test_a_host_gets_the_command_line_but_not_the_key_of_multiprocessing(start, cluster, host):
    c = start(1, cluster=cluster)
    host()
    argv, key = c.schedule(
        lambda: (sys.argv, bytes(multiprocessing.current_process().authkey))
    ).fetch()
    assert argv == sys.argv and key != multiprocessing.current_process().authkey


def test_the_start_method_is_inherited_and_the_scripts_own_is_left_unset(tmp_path):
    source = """
        import multiprocessing, coordinator
        with coordinator.Coordinator(1):
            assert multiprocessing.get_start_method(allow_none=True) is None
        multiprocessing.set_start_method("spawn")
        with coordinator.Coordinator(1) as c:
            print(c.schedule(lambda: multiprocessing.get_start_method()).fetch())
    """
    assert run_script(tmp_path, source) == "spawn\n"


def test_a_managers_proxies_work_even_if_only_the_call_holds_them(c):
    with multiprocessing.get_context("spawn").Manager() as manager, c.executor() as executor:
        assert executor.submit(manager.Queue().put, 1).result() is None
        executor.submit((queue := manager.Queue()).put, 2).result()
        assert queue.get() == 2


def test_an_end_of_a_pipe_is_refused(c):
    ours, theirs = multiprocessing.Pipe()
    with ours, theirs, pytest.raises(coordinator.SerializationError, match="Manager"):
        c.schedule(theirs.send, 1)


class Logbook:
    def __init__(self, path):
        self.file = open(path, "w")  # noqa: SIM115

    def write(self, line):
        self.file.write(line)


@pytest.mark.parametrize("where", ["here", "on a host", "on threads"])
def test_a_clean_close_flushes_what_servers_and_workers_keep_open(tmp_path, cluster, host, where):
    options = {"cluster": cluster} if where == "on a host" else {}
    with coordinator.Coordinator(int(where != "on threads"), **options) as c:
        if options:
            host()
        (hosted := c.host(Logbook, tmp_path / "server")).write("a line")
        own = c.per_worker(lambda _: Logbook(tmp_path / "worker"))
        c.schedule(lambda book: book.write("another"), own).fetch()
    wait_until(lambda: where != "on threads" or all(map(os.path.getsize, tmp_path.iterdir())))
    assert (tmp_path / "server").read_text() == "a line" and hosted
    assert (tmp_path / "worker").read_text() == "another"


def test_a_worker_ends_as_a_program_does(tmp_path):
    (tmp_path / "helper.py").write_text(
        "import atexit, pathlib, tempfile, threading\n"
        "def work():\n"
        "    global log, folder\n"
        "    (log := open('buffered', 'w')).write('kept')\n"
        "    folder = tempfile.TemporaryDirectory(dir='.')\n"
        "    atexit.register(pathlib.Path('atexit').touch)\n"
        "    def last(): threading.main_thread().join(); pathlib.Path('thread').touch()\n"
        "    threading.Thread(target=last).start()\n"
    )
    run_script(
        tmp_path,
        """
        import coordinator, helper
        with coordinator.Coordinator(1) as c:
            c.schedule(helper.work)
        """,
    )
    left = {path.name for path in tmp_path.iterdir()} - {"__pycache__", "helper.py", "train.py"}
    assert left == {"atexit", "buffered", "thread"}
    assert (tmp_path / "buffered").read_text() == "kept"


def test_a_worker_that_ends_leaves_what_a_preloaded_module_made(tmp_path):
    (tmp_path / "cache.py").write_text(
        "import tempfile\nfolder = tempfile.TemporaryDirectory(dir='.')"
    )
    source = """
        import os, coordinator
        with coordinator.Coordinator(2, preload=["cache"]) as c:
            c.fetch(c.gang(2, int))
            c.resize(1)
            while len(c.statistics().workers) > 1:
                c.schedule(int).fetch()
            print(c.schedule(lambda: os.path.isdir(__import__("cache").folder.name)).fetch())
    """
    assert run_script(tmp_path, source) == "True\n"


def test_a_process_that_will_not_end_is_killed_after_grace():
    class Stubborn:
        def __init__(self, *_):
            __import__("atexit").register(time.sleep, 999)

    with coordinator.Coordinator(1, grace=0.2, heartbeat_timeout=999, setup=Stubborn) as c:
        hosted = c.host(Stubborn)
        pids = [each.pid for each in (*ready_workers(c, 1), *c.statistics().servers)]
    assert hosted and len(pids) == 2 and not any(map(is_alive, pids))


def test_a_named_logger_keeps_its_level_and_a_progress_bar_its_label(tmp_path):
    source = """
        import logging, sys, coordinator
        (log := logging.getLogger("train")).setLevel(logging.INFO)
        log.addHandler(logging.StreamHandler())
        def step():
            from tqdm import tqdm
            log.info("heard"), log.debug("unheard"), logging.getLogger("other").info("unheard")
            for _ in tqdm(range(3), mininterval=0):
                pass
        with coordinator.Coordinator(1) as c:
            c.schedule(step)
    """
    with script(tmp_path, source) as process:
        shown = process.communicate()[1].splitlines()  # A carriage return ends a line too.
    assert shown[0] == "[worker 0] heard" and "3/3" in shown[-1] and "unheard" not in str(shown)
    assert all(line.startswith("[worker 0] ") for line in shown)


class Environment:
    def __init__(self):
        self.at_birth = os.environ.get("SET_UP")

    def read(self):
        return self.at_birth


def test_servers_are_set_up_before_any_object_is_built(start):
    c = start(1, server_setup=lambda: os.environ.update(SET_UP="yes"))
    assert c.host(Environment).read() == "yes"
    assert c.schedule(os.getenv, "SET_UP").fetch() is None
    with pytest.raises(ValueError, match="on purpose") as raised:
        start(1, server_setup=fail).host(Tally)
    assert "server_setup" in raised.value.__notes__[0]


def test_an_executor_lets_go_of_its_last_result_and_arguments(c):
    executor, argument = c.executor(), np.ones(10)
    references = weakref.ref(executor.submit(np.negative, argument).result()), weakref.ref(argument)
    del argument
    wait_until(lambda: gc.collect() >= 0 and all(each() is None for each in references))


class Hooked:
    def __init__(self):
        self.weights, self.hook = np.ones(20 * 2**17), self.megabytes

    def megabytes(self):
        return __import__("psutil").Process().memory_full_info().uss / 2**20


def test_restoring_an_object_that_refers_to_itself_leaks_nothing(c, tmp_path):
    hosted, saves = c.host(Hooked), c.checkpoints(tmp_path)
    saves.save()
    saves.restore()
    before = hosted.megabytes()
    for _ in range(10):
        saves.restore()
    assert hosted.megabytes() < before + 3 * 20


def test_shared_memory_and_top_need_no_memfd_in_python(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os\nvars(os).pop('memfd_create', None)")
    source = """
        import os, numpy, coordinator
        from coordinator.observing.admin_socket import find
        assert not hasattr(os, "memfd_create")
        with coordinator.Coordinator(1) as c:
            maps = c.schedule(lambda _: open("/proc/self/maps").read(), numpy.ones(2**20)).fetch()
            print("memfd:coordinator" in maps, len(find(os.getpid())))
    """
    path = os.pathsep.join([str(tmp_path), *filter(None, [os.getenv("PYTHONPATH")])])
    assert run_script(tmp_path, source, env=os.environ | {"PYTHONPATH": path}) == "True 1\n"
