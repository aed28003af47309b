"""`--port` and `--advertise`: where the other hosts reach a host's servers."""

import os
import signal
import socket

import psutil
import pytest

from coordinator import ServerLost
from tests.hosts import Journal
from tests.proxy import Proxy
from tests.support import is_alive, wait_until

pytestmark = pytest.mark.slow


def ports_of(host):
    found = (each for process in host.family for each in process.net_connections("tcp"))
    return {each.laddr.port for each in found if each.status == psutil.CONN_LISTEN}


def test_all_of_a_hosts_servers_share_its_port_and_none_answers_for_another(
    start, cluster, host, port
):
    c = start(cluster=cluster, servers=2)
    keeper, _ = host(f"--port={port}", workers=0), host("--no-servers")
    journals = [c.host(Journal), c.host(Journal)]
    with socket.create_connection(("127.0.0.1", port)):  # A silent caller holds up nobody.
        added = c.schedule(lambda both: [each.add(at) for at, each in enumerate(both)], journals)
        assert added.fetch() == [[0], [1]]
    servers = c.statistics().servers
    assert ports_of(keeper) == {port} and len(servers) == 2
    os.kill(servers[0].pid, signal.SIGKILL)
    with pytest.raises(ServerLost):
        c.schedule(lambda journal: journal.add(2), journals[0]).fetch()
    assert c.schedule(lambda journal: journal.add(3), c.host(Journal)).fetch() == [3]
    family = [each.pid for each in keeper.family]
    keeper.process.kill()
    wait_until(lambda: not any(map(is_alive, family)))


def test_workers_dial_the_advertised_address(start, cluster, host, port):
    c = start(cluster=cluster)
    with Proxy(f"127.0.0.1:{port}") as nat:
        nat.is_refusing = True
        host(f"--port={port}", f"--advertise={nat.address}", workers=0), host("--no-servers")
        added = c.schedule(lambda journal: journal.add(1), c.host(Journal))
        wait_until(nat.refused.is_set)
        nat.is_refusing = False
        assert added.fetch() == [1]


def test_a_host_may_advertise_a_name_alone(start, cluster, host):
    c = start(cluster=cluster)
    host("--advertise=localhost", workers=0), host("--no-servers")
    assert c.schedule(lambda journal: journal.add(1), c.host(Journal)).fetch() == [1]


def test_a_port_that_is_taken_is_named_at_once(start, cluster, host):
    start(cluster=cluster)
    taken = cluster.address.partition(":")[2]
    assert f"cannot listen on port {taken}: Address already" in host(f"--port={taken}").output()
