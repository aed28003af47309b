"""`c.diagnostics()`: what each host has, as told by a process that is thrown away afterwards."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import msgspec

from coordinator.api import checks
from coordinator.observing.asking import Until, ask_hosts
from coordinator.runtime.loop import Runtime
from workers.diagnostics.report import HostReport, Unavailable
from workers.supervisor.examiners import SPARE_SECONDS
from workers.wire import failures
from workers.wire.messages import Examine, Reply
from workers.wire.serialization import dumps

if TYPE_CHECKING:
    from coordinator.api.session import Session

Probes: TypeAlias = Mapping[str, Callable[[], object]]

MAX_PROBES = 64
MAX_PROBE_BYTES = 2**19


async def diagnose(session: "Session", probes: Probes | None, timeout: float) -> list[HostReport]:
    seconds = checks.seconds("timeout", timeout, may_be_zero=False)
    packed = _packed({} if probes is None else probes)
    session.check_open()
    reports = await examine(session.runtime, session.until, packed, seconds)
    session.check_open()
    return reports


async def examine(
    runtime: Runtime, until: Until, probes: dict[str, bytes], seconds: float
) -> list[HostReport]:
    with runtime.lock:
        hosts = {id: host.offer.host for id, host in runtime.machine.fleet.hosts.items()}
    questions = dict.fromkeys(hosts, partial(Examine, seconds=seconds, probes=probes))
    limit = seconds + SPARE_SECONDS + runtime.machine.settings.heartbeat_timeout
    replies = await ask_hosts(runtime, until, questions, limit)
    return [_report(name, replies.get(id)) for id, name in hosts.items()]


def _packed(probes: Probes) -> dict[str, bytes]:
    if not isinstance(probes, Mapping) or not all(isinstance(name, str) for name in probes):
        raise TypeError("`probes` must be a dict from names to functions, such as {'cuda': check}")
    for name, probe in probes.items():
        if not name.isprintable():
            raise ValueError(f"a probe's name must be printable text, not {name!r}")
        checks.function(f"probes[{name!r}]", probe)
    packed = {name: dumps(probe) for name, probe in probes.items()}
    if len(packed) > MAX_PROBES or any(len(each) > MAX_PROBE_BYTES for each in packed.values()):
        raise ValueError(
            f"there may be {MAX_PROBES} probes, of {MAX_PROBE_BYTES:,} bytes each when pickled. "
            "Have a probe load large data on the host, and not capture it."
        )
    return packed


def _blank(host: str, why: Unavailable) -> HostReport:
    return HostReport(host, why, why, why, why, why, why, {}, {})


def _report(host: str, reply: Reply | None) -> HostReport:
    if reply is None:
        return _blank(host, Unavailable("the host was lost, or did not answer"))
    if reply.failure is not None:
        return _blank(host, Unavailable(failures.summary(reply.failure)))
    assert isinstance(reply.value, bytes)
    return msgspec.structs.replace(msgspec.json.decode(reply.value, type=HostReport), host=host)
