import importlib
import socket
import sys
from pathlib import Path

import pytest

import coordinator
from coordinator.clusters import sources
from workers.supervisor.modules import OwnModules
from workers.wire.transport.admission import Sources


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    importlib.invalidate_caches()
    return root


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty folder on `sys.path`. Modules named mine* are forgotten after the test."""
    monkeypatch.syspath_prepend(write(tmp_path / "project", {"notes.txt": ""}))
    yield tmp_path / "project"
    for name in [name for name in sys.modules if name.startswith("mine")]:
        del sys.modules[name]


@pytest.fixture
def as_host(project, tmp_path, monkeypatch):
    """Makes this process import as a host does whose coordinator has these `files`."""

    def as_host(files, own=()):
        def fetch(name):
            asked.append(name)
            found = {path: text.encode() for path, text in files.items() if path.startswith(name)}
            return Sources(str(tmp_path / "only-on-the-coordinator"), found)

        asked, finder = [], OwnModules(fetch, own, str(tmp_path / "kept"))
        monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
        return asked

    return as_host


def test_own_modules_work_on_a_host_and_a_missing_package_fails_only_its_closure(
    start, cluster, host, project, tmp_path, monkeypatch
):
    write(project, {"mine_early.py": "ANSWER = 1"})
    installed = write(tmp_path / "site-packages", {"mine_installed.py": "def f(): pass"})
    monkeypatch.syspath_prepend(installed)
    c = start(cluster=cluster, preload=["mine_early"])
    host()
    assert c.schedule(lambda: sys.modules["mine_early"].ANSWER).fetch() == 1
    write(project, {"mine_late.py": "def f(): return 2"})
    assert c.schedule(importlib.import_module("mine_late").f).fetch() == 2

    by_name = c.schedule(importlib.import_module("mine_installed").f, isolate=True)
    in_body = c.schedule(lambda: __import__("mine_installed"), isolate=True)
    for value, kind in [(by_name, coordinator.SerializationError), (in_body, ModuleNotFoundError)]:
        with pytest.raises(kind, match="No module named 'mine_installed'") as caught:
            value.fetch()
        assert caught.match(f"(?i)host {socket.gethostname()}") and caught.match("Install it there")
    assert c.schedule(pow, 2, 5).fetch() == 32


def test_only_the_users_python_source_is_offered(project):
    package = {"mine/__init__.py": "", "mine/deep/model.py": "A = 1"}
    write(project, package | {"mine/weights.bin": "", "mine/.git/hook.py": "", "mine_data/x": ""})
    (project / "mine/.#model.py").symlink_to("nowhere")
    assert sources.sources("mine") == Sources(
        str(project), {name: text.encode() for name, text in package.items()}
    )
    for name in ("mine_data", "pytest", "json", "__main__", "../mine", "mine.deep", "absent"):
        assert not sources.sources(name).files
    assert "mine" not in sources.own_modules()
    importlib.import_module("mine")
    assert "mine" in sources.own_modules() and "pytest" not in sources.own_modules()


@pytest.mark.parametrize("limit", ["MAX_BYTES", "MAX_ENTRIES"])
def test_a_package_that_is_too_large_must_be_installed(project, monkeypatch, limit):
    write(project, {"mine/a.py": "A = 1", "mine/b.py": ""})
    monkeypatch.setattr(sources, limit, 1)
    answer = sources.sources("mine")
    project.rename(away := project.with_name("away"))
    finder = OwnModules(lambda name: answer, ["mine"], str(project / "kept"))
    monkeypatch.setattr(sys, "meta_path", [finder, *sys.meta_path])
    with pytest.raises(ImportError, match=r"'mine' cannot be sent to the hosts.*over.*Install it"):
        importlib.import_module("mine")
    monkeypatch.syspath_prepend(away)
    assert importlib.import_module("mine.a").A == 1


def test_a_package_that_the_host_lacks_is_fetched_once(as_host):
    asked = as_host({"mine/__init__.py": "from mine.model import A", "mine/model.py": "A = 1"})
    assert importlib.import_module("mine").A == 1
    del sys.modules["mine"], sys.modules["mine.model"]
    assert importlib.import_module("mine").A == 1
    assert asked == ["mine"]


def test_a_stale_copy_on_the_host_loses(as_host, project):
    write(project, {"mine.py": "A = 'old'"})
    as_host({"mine.py": "A = 'new'"}, own=["mine"])
    assert importlib.import_module("mine").A == "new"


def test_a_bare_folder_on_the_host_does_not_hide_a_module(as_host, project):
    write(project, {"mine/output.txt": ""})
    as_host({"mine.py": "A = 1"})
    assert importlib.import_module("mine").A == 1


def test_an_identical_copy_is_used_in_place_with_its_data(as_host, project):
    write(project, {"mine/__init__.py": "A = 1", "mine/vocabulary.txt": "words"})
    as_host({"mine/__init__.py": "A = 1"}, own=["mine"])
    folder = Path(importlib.import_module("mine").__file__).parent
    assert (folder / "vocabulary.txt").read_text() == "words"


def test_what_the_host_has_installed_costs_no_call(as_host, project):
    write(project, {"mine_installed.py": ""})
    asked = as_host({})
    importlib.import_module("mine_installed")
    assert importlib.util.find_spec("winreg") is None
    assert asked == []
