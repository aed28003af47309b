"""`--cloud-notice`, against a mock of each cloud's metadata service on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support import is_alive, wait_until
from workers.supervisor import clouds


class Metadata(ThreadingHTTPServer):
    """It refuses what the real service would: a missing header, or a token that has expired."""

    def __init__(self, cloud):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cloud, self.address = cloud, f"127.0.0.1:{self.server_port}"
        self.has_warned, self.token, self.failures, self.polls = False, "first", 0, 0
        self.events = [("Preempt", "fleet_10"), ("Freeze", "fleet_1")]

    def answer(self, method, path, headers):
        if self.failures:
            self.failures -= 1
            return 503, ""
        self.polls += 1
        match self.cloud, method, path:
            case "aws", "PUT", "/latest/api/token":
                seconds = int(headers.get("X-aws-ec2-metadata-token-ttl-seconds", 0))
                return (200, self.token) if 1 <= seconds <= 21_600 else (400, "")
            case "aws", "GET", "/latest/meta-data/spot/instance-action":
                if headers["X-aws-ec2-metadata-token"] != self.token:
                    return 401, ""
                return (200, '{"action": "terminate"}') if self.has_warned else (404, "")
            case "gcp", "GET", "/computeMetadata/v1/instance/preempted":
                if headers["Metadata-Flavor"] != "Google":
                    return 403, ""
                return 200, "TRUE" if self.has_warned else "FALSE"
            case "azure", _, _ if headers["Metadata"] != "true":
                return 400, ""
            case "azure", "GET", _ if path.startswith("/metadata/instance/compute/name?api-"):
                return 200, "fleet_1"
            case "azure", "GET", "/metadata/scheduledevents?api-version=2020-07-01":
                pairs = self.events + [("Preempt", "fleet_1")] * self.has_warned
                events = [{"EventType": kind, "Resources": [name]} for kind, name in pairs]
                return 200, json.dumps({"DocumentIncarnation": len(events), "Events": events})
        return 404, ""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, text = self.server.answer(self.command, self.path, self.headers)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(text.encode())

    do_PUT = do_GET

    def log_message(self, *_):
        pass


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
