import json

import pytest
from click.testing import CliRunner

import coordinator
from coordinator.cli import main
from coordinator.clusters.spec import find_spec
from tests.hosts import TOKEN

CLUSTER = {"chief": ["boss:2222"], "worker": ["a:2222", "b:2222"], "ps": ["c:2222"]}


@pytest.fixture
def read(monkeypatch):
    def read(cluster=CLUSTER, **rest):
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, **rest}))
        return find_spec()

    return read


def test_hosts_dial_the_chief_and_the_environment_is_read_afresh(read):
    assert (read().coordinator, read().task) == (("boss", 2222), None)
    assert read(CLUSTER | {"chief": ["[fd00::1]:70"]}).coordinator == ("fd00::1", 70)
    assert read(rpc_layer="grpc", environment="cloud").coordinator == ("boss", 2222)
    assert read(session_master="grpc://other:9").coordinator == ("other", 9)


def test_tasks_may_be_a_map_with_gaps_and_an_index_a_string(read):
    cluster = CLUSTER | {"worker": {"10": "not even an address", "2": "b:1"}}
    spec = read(cluster, task={"type": "worker", "index": "10"})
    assert (spec.task, list(spec.jobs["worker"])) == ("worker", [2, 10])


def test_the_chief_may_be_called_master(read):
    spec = read({"master": ["a:1"], "worker": ["b:1"]}, task={"type": "master", "index": 0})
    assert (spec.coordinator, spec.task) == (("a", 1), "chief")


def test_an_evaluator_need_not_be_in_the_cluster_and_ps_is_optional(read):
    assert read({"chief": ["a:1"], "worker": ["b:1"]}, task={"type": "evaluator"}).task


@pytest.mark.parametrize(
    ("config", "kind", "message"),
    [
        ({"cluster": {}}, ValueError, "has no chief. Add"),
        ({"cluster": CLUSTER | {"chief": []}}, ValueError, "has no chief. Add"),
        ({"cluster": {"chief": ["a:1"]}}, ValueError, "has no worker. Add"),
        ({"cluster": CLUSTER | {"chief": ["a:1", "b:1"]}}, ValueError, "2 tasks of 'chief'"),
        ({"cluster": CLUSTER | {"evaluator": ["a:1", "b:1"]}}, ValueError, "keep only one"),
        ({"cluster": CLUSTER | {"master": ["a:1"]}}, ValueError, "job 'master'; name each"),
        ({"cluster": CLUSTER | {"chief": ["boss"]}}, ValueError, "the chief in TF_CONFIG: 'boss'"),
        ({"cluster": CLUSTER | {"worker": "a:1"}}, TypeError, "job 'worker' in TF_CONFIG must"),
        ({"cluster": CLUSTER | {"worker": [1]}}, TypeError, "job 'worker' in TF_CONFIG must"),
        ({"cluster": CLUSTER | {"worker": {"x": "a:1"}}}, ValueError, "the index 'x'"),
        ({"cluster": ["a:1"]}, TypeError, "`cluster` in TF_CONFIG must be a JSON object"),
        ({"task": {"type": "worker", "index": 2}}, ValueError, r"'worker' 2.*worker \[0, 1\]"),
        ({"task": {"type": "worker", "index": -1}}, ValueError, "the index -1"),
        ({"task": {"type": "trainer", "index": 0}}, ValueError, "'trainer' 0, which"),
        ({"task": {"type": ["worker"]}}, ValueError, "which its `cluster` lacks"),
    ],
)
def test_a_malformed_spec_names_the_cause(read, config, kind, message):
    with pytest.raises(kind, match=message):
        read(**config)


def test_bad_json_keeps_the_parsers_account(monkeypatch):
    monkeypatch.setenv("TF_CONFIG", "{'cluster': {}}")
    with pytest.raises(ValueError, match=r"TF_CONFIG is not JSON: .*line 1 column 2") as caught:
        find_spec()
    assert isinstance(caught.value.__cause__, json.JSONDecodeError)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_saved_on_windows_reads_the_same(read, tmp_path, monkeypatch, encoding):
    text = json.dumps({"cluster": CLUSTER}, indent=2).replace("\n", "\r\n")
    (file := tmp_path / "spec.json").write_bytes(text.encode(encoding))
    read(CLUSTER | {"chief": ["overridden:1"]})
    assert find_spec(file).coordinator == ("boss", 2222)
    monkeypatch.setenv("TF_CONFIG", "\ufeff" + text)
    assert find_spec().coordinator == ("boss", 2222)


def test_only_the_chief_may_coordinate(read):
    read(task={"type": "worker", "index": 0})
    with pytest.raises(ValueError, match=r"a task of 'worker', not of 'chief'. Run the training"):
        coordinator.ListeningCluster.from_environment(token=TOKEN)


def test_the_chief_listens_everywhere_unless_the_spec_is_for_one_machine(read):
    for chief, address in [("boss:2222", ":2222"), ("localhost:2222", "localhost:2222")]:
        read(CLUSTER | {"chief": [chief]}, task={"type": "chief", "index": 0})
        assert coordinator.ListeningCluster.from_environment(token=TOKEN).address == address


def test_both_sides_of_a_slurm_job_agree_and_an_address_overrides_it(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1234567")
    assert coordinator.ListeningCluster.from_environment(token=TOKEN).address == ":24567"
    monkeypatch.setenv("SLURM_LAUNCH_NODE_IPADDR", "10.0.0.5")
    assert find_spec().coordinator == ("10.0.0.5", 24567)
    monkeypatch.setenv("COORDINATOR_ADDRESS", "login:7070")
    assert find_spec().coordinator == ("login", 7070)


def test_a_run_needs_nothing_but_tf_config_and_a_token_file(
    start, launch, port, tmp_path, monkeypatch
):
    def tf_config(job):
        cluster = CLUSTER | {"chief": [f"localhost:{port}"]}
        return json.dumps({"cluster": cluster, "task": {"type": job, "index": "0"}})

    (tmp_path / "token").write_text(f"{TOKEN}\n")
    monkeypatch.setenv("COORDINATOR_TOKEN_FILE", str(tmp_path / "token"))
    monkeypatch.setenv("TF_CONFIG", tf_config("chief"))
    c = start(cluster=coordinator.ListeningCluster.from_environment())
    launch("worker", "--workers=1", env={"TF_CONFIG": tf_config("worker")})
    assert c.schedule(pow, 2, 5).fetch() == 32
    ps = launch("server", env={"TF_CONFIG": tf_config("ps")})
    assert c.host(list, "abc").count("a") == 1  # it waits for the `ps`, which came last
    assert c.statistics().servers[0].pid in {each.pid for each in ps.family}


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        ("worker", {}, "nothing says where the coordinator is"),
        ("worker", {"TF_CONFIG": "{}"}, "nothing says where the coordinator is"),
        ("worker", {"TF_CONFIG": "[]"}, "must be a JSON object"),
        ("worker", {"SLURM_JOB_ID": "7"}, "Start it with `srun`"),
        ("worker --connect :7070", {}, "does not name a host"),
        ("worker --connect localhost", {}, "Write HOST:PORT"),
        ("worker --connect head:1 --advertise 0.0.0.0", {}, "that other hosts can dial"),
        ("worker --connect head:1 --advertise a/b", {}, "takes HOST or HOST:PORT"),
        ("worker --connect head:1 --advertise a:5", {}, "Say with --port where it leads"),
        ("worker --spec absent.json", {}, "cannot read the spec absent.json"),
        ("server --connect localhost:1", {"COORDINATOR_TOKEN": None}, "there is no token"),
        ("server --connect localhost:1 --tls absent", {}, "cannot use the TLS folder"),
        (
            "server",
            {"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": {"type": "chief"}})},
            "a task of 'chief', not of 'ps'",
        ),
    ],
)
def test_the_commands_explain_bad_input_in_one_line(arguments, env, message):
    result = CliRunner().invoke(main, arguments, env={"COORDINATOR_TOKEN": TOKEN, **env})
    (line,) = result.output.splitlines()
    assert result.exit_code == 1 and message in line
