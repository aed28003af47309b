"""A mock of each cloud's metadata service, on loopback."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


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
