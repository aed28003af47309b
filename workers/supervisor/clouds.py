"""A cloud's warning that it will take this machine back, which only its metadata service gives."""

import json
import os
import signal
import time
from collections.abc import Callable
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException

from workers.supervisor import notices
from workers.wire.transport.tcp import Address

ADDRESS = "COORDINATOR_METADATA"  # Another HOST:PORT for the service, to rehearse a preemption.
DEFAULT_ADDRESS = "169.254.169.254:80"  # All three clouds answer here.
POLL_SECONDS, ANSWER_SECONDS, START_TRIES = 1.0, 2.0, 3
MAX_ANSWER_BYTES = 2**20

_FAILURES = OSError, HTTPException, ValueError, LookupError, TypeError


class Cloud:
    """Its constructor raises unless this cloud's service answers."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self._greet()

    def has_warned(self) -> bool:
        raise NotImplementedError

    def _greet(self) -> None:
        self.has_warned()

    def _ask(
        self,
        path: str,
        headers: dict[str, str],
        method: str = "GET",
        seconds: float = ANSWER_SECONDS,
    ) -> str:
        # Unlike urllib, this follows neither a proxy nor a redirect.
        with closing(HTTPConnection(*self._address, timeout=seconds)) as connection:
            connection.request(method, path, headers=headers)
            answer = connection.getresponse()
            if answer.status != HTTPStatus.OK:
                raise _Status(answer.status, f"HTTP {answer.status} for {path}")
            return answer.read(MAX_ANSWER_BYTES).decode().strip()


class _Status(OSError):
    """An answer other than 200, whose status is in `errno`."""


class Aws(Cloud):
    _token: str

    def has_warned(self) -> bool:
        self._token = self._token or self._new_token()
        try:
            self._ask(
                "/latest/meta-data/spot/instance-action", {"X-aws-ec2-metadata-token": self._token}
            )
        except _Status as status:
            if status.errno == HTTPStatus.UNAUTHORIZED:  # The token has expired.
                self._token = ""
            elif status.errno != HTTPStatus.NOT_FOUND:
                raise
            return False
        return True

    def _greet(self) -> None:
        self._token = self._new_token()

    def _new_token(self) -> str:
        lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}
        return self._ask("/latest/api/token", lifetime, "PUT")


class Gcp(Cloud):
    def has_warned(self) -> bool:
        path = "/computeMetadata/v1/instance/preempted"
        return self._ask(path, {"Metadata-Flavor": "Google"}) == "TRUE"


class Azure(Cloud):
    # The first request turns Scheduled Events on, and its answer may take two minutes.
    _seconds = 130.0

    def has_warned(self) -> bool:
        path = "/metadata/scheduledevents?api-version=2020-07-01"
        events = json.loads(self._ask(path, {"Metadata": "true"}, seconds=self._seconds))["Events"]
        self._seconds = ANSWER_SECONDS
        # Every machine of a scale set hears of the others' events too.
        return any(
            each["EventType"] in ("Preempt", "Terminate") and self._name in each["Resources"]
            for each in events
        )

    def _greet(self) -> None:
        path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
        self._name = self._ask(path, {"Metadata": "true"})


CLOUDS: dict[str, type[Cloud]] = {"aws": Aws, "gcp": Gcp, "azure": Azure}


def reach(name: str) -> Cloud:
    """Raises `ValueError`, since a host that cannot hear its notice should not seem to."""
    address = Address.parse(os.environ.get(ADDRESS) or DEFAULT_ADDRESS)
    for tries in range(START_TRIES):
        time.sleep(POLL_SECONDS if tries else 0)
        try:
            return CLOUDS[name](address)
        except _FAILURES as error:
            cause = _cause(error)
    remedy = " In a container, set the instance's metadata hop limit to 2." if name == "aws" else ""
    raise ValueError(
        f"the metadata service of {name} does not answer at {address} ({cause}). Name the cloud "
        f"that this machine is in, or leave out --cloud-notice.{remedy}"
    )


def watch(cloud: Cloud, log: Callable[[str], object]) -> None:
    """Turn the warning into SIGTERM."""
    host = os.getpid()

    def pass_on() -> None:
        _await_warning(cloud, log)
        try:
            log("the cloud will take this machine back, so this host is leaving")
        finally:
            os.kill(host, signal.SIGTERM)

    notices.fork_deaf(pass_on)


def _await_warning(cloud: Cloud, log: Callable[[str], object]) -> None:
    is_failing = False
    while True:
        try:
            if cloud.has_warned():
                return
            is_failing = False
        except _FAILURES as error:
            if not is_failing:
                log(f"the cloud's metadata service has failed ({_cause(error)}); asking again")
            is_failing = True
        time.sleep(POLL_SECONDS)


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or repr(error)
