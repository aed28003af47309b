import http.client
import socket

import psutil
import pytest

from tests.support import PATIENCE, block, fail

prometheus_client = pytest.importorskip("prometheus_client")


def listening():
    connections = psutil.Process().net_connections("tcp")
    return {each.laddr for each in connections if each.status == psutil.CONN_LISTEN}


def scrape(address):
    from prometheus_client.parser import text_string_to_metric_families

    connection = http.client.HTTPConnection(*address, timeout=PATIENCE)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}


def test_metrics_are_served_on_loopback_until_the_coordinator_closes(start, flag):
    before = listening()
    c = start(1, metrics=0)
    [address] = listening() - before
    assert address.ip == "127.0.0.1"
    c.schedule(int), c.schedule(fail, isolate=True)
    c.join()
    c.schedule(block, started := flag()), c.schedule(int)
    started.wait()
    with socket.create_connection(address):  # a caller that says nothing holds up nobody
        assert scrape(address).items() >= {
            (("coordinator_scheduled_total",), 4),
            (("coordinator_succeeded_total",), 1),
            (("coordinator_failed_total",), 1),
            (("coordinator_queued",), 1),
            (("coordinator_workers", "busy"), 1),
            (("coordinator_workers", "idle"), 0),
        }
        with pytest.raises(OSError, match="`metrics` cannot listen"):
            start(0, metrics=f"localhost:{address.port}")
        c.close()
    assert listening() == before


def test_a_users_registry_has_the_metrics_only_while_the_coordinator_is_open(start):
    registry, before = prometheus_client.CollectorRegistry(), listening()
    c = start(0, metrics=registry)
    c.schedule(int).fetch()
    assert registry.get_sample_value("coordinator_succeeded_total") == 1
    assert listening() == before
    with pytest.raises(ValueError, match="a registry of its own"):
        start(0, metrics=registry)
    c.close()
    assert list(registry.collect()) == []


@pytest.mark.parametrize("target", [True, 1.5, -1, 70000, "localhost", ""])
def test_a_bad_address_is_refused(start, target):
    with pytest.raises((TypeError, ValueError), match="`metrics` must be a port"):
        start(0, metrics=target)
