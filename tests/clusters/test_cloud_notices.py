"""`--cloud-notice`, against a mock of each cloud's metadata service on loopback."""

import threading

import pytest

from tests.clusters.metadata import Metadata
from tests.support import is_alive, wait_until
from workers.supervisor import clouds


@pytest.fixture(params=list(clouds.CLOUDS))
def metadata(request, monkeypatch):
    with Metadata(request.param) as service:
        monkeypatch.setenv(clouds.ADDRESS, service.address)
        monkeypatch.setattr(clouds, "POLL_SECONDS", 0)
        threading.Thread(target=service.serve_forever, args=(0.01,)).start()
        yield service
        service.shutdown()


def test_only_this_machines_warning_counts_through_errors_and_a_new_token(metadata):
    metadata.failures = clouds.START_TRIES - 1
    cloud = clouds.reach(metadata.cloud)
    assert not cloud.has_warned()
    metadata.token = "second"
    assert not cloud.has_warned()
    metadata.has_warned = True
    assert cloud.has_warned()


def test_another_clouds_name_is_refused(metadata):
    for name in clouds.CLOUDS.keys() - {metadata.cloud}:
        with pytest.raises(ValueError, match=f"of {name} does not answer.*HTTP 40.*leave out"):
            clouds.reach(name)


@pytest.mark.slow
def test_a_warned_host_leaves_as_after_sigterm(metadata, start, cluster, host):
    c = start(None, cluster=cluster)
    warned = host(f"--cloud-notice={metadata.cloud}", "--until-success")
    assert c.schedule(pow, 2, 3).fetch() == 8
    family = [each.pid for each in warned.family]
    metadata.failures, polls = 2, metadata.polls
    wait_until(lambda: not metadata.failures and metadata.polls > polls)
    assert warned.process.poll() is None
    metadata.has_warned = True
    assert warned.wait() == 143
    assert warned.log.count("metadata service has failed (HTTP 503") == 1
    assert "will take this machine back" in warned.log
    wait_until(lambda: not any(map(is_alive, family)))
