import resource
import sys

import pytest

from tests.hosts import TOKEN

HOSTS = 1250

# Each thread dials as a host does, and keeps its connection.
CROWD = f"""
import sys, threading
from workers.supervisor.remote import Host
from workers.wire.transport import admission, credentials, tcp

def join():
    host = Host(address, shared, 8, False, 600, print)
    ready.wait()
    joined.append(host._join())

address, ready, joined = tcp.Address.parse(sys.argv[1]), threading.Barrier({HOSTS}), []
shared = credentials.Credentials("{TOKEN}")
admission.versions()
for thread in (threads := [threading.Thread(target=join) for _ in range({HOSTS})]):
    thread.start()
for thread in threads:
    thread.join()
print(len({{welcome.ticket for _, welcome in joined}}), "got in")
"""


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2 * HOSTS:
        pytest.skip("needs a higher limit on open files")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 2 * HOSTS), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.slow
def test_over_a_thousand_hosts_dial_at_once_and_all_get_in(many_files, start, cluster, launch):
    start(cluster=cluster)
    crowd = launch(cluster.address, command=[sys.executable, "-c", CROWD])
    assert crowd.output().splitlines()[-1] == f"{HOSTS} got in"
