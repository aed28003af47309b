import os
import queue
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime

import pytest
import trustme

from tests.clusters.certificates import tls_folder
from tests.hosts import TOKEN
from tests.support import PATIENCE
from workers.wire.memory.blocks import Block
from workers.wire.protocol.base import Parcel, Reply
from workers.wire.protocol.supervisor import Heartbeat, Output
from workers.wire.transport import handshake
from workers.wire.transport.credentials import Credentials
from workers.wire.transport.handshake import Acceptor, Channel, Refused
from workers.wire.transport.link import LinkClosed
from workers.wire.transport.tls import Tls

GREETING_BYTES = len(b"closure-coordinator/raw\n")


@pytest.fixture
def threads():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def pair(threads):
    near, far = socket.socketpair()
    with near, far:
        yield near, far


@pytest.fixture
def meet(pair, threads):
    """Runs both sides of the handshake, and returns the futures of their channels."""

    def meet(dialler, listener):
        return (
            threads.submit(dialler.prove, pair[0], dialled=True),
            threads.submit(listener.prove, pair[1], dialled=False),
        )

    return meet


@pytest.fixture(params=["plain", "default", "folder"])
def links(request, meet, tmp_path):
    folder = tls_folder(tmp_path / "tls") if request.param == "folder" else None
    credentials = Credentials(TOKEN, tls=request.param != "plain" and folder)
    return [side.result().link() for side in meet(credentials, credentials)]


def receive(link, count=1):
    """Read only when a selector would say so."""
    messages = []
    while len(messages) < count:
        assert select.select([link.socket], [], [], PATIENCE)[0], "data is stuck in a buffer"
        messages += link.receive() or ()
    return messages


def test_different_tokens_are_refused_at_both_ends(meet):
    for side in meet(Credentials(TOKEN), Credentials(TOKEN.upper())):
        with pytest.raises(Refused, match="different token"):
            side.result()


def test_a_caller_without_the_token_learns_nothing_about_it(pair, threads):
    listener = threads.submit(Credentials(TOKEN, tls=False).prove, pair[1], dialled=False)
    caller = Channel(pair[0])
    for size in (GREETING_BYTES, 32):  # it hands back the greeting and the nonce
        caller.write(caller.read(size))
    caller.write(os.urandom(32))
    assert caller.read(32) == bytes(32)
    assert isinstance(listener.exception(), Refused)


def test_a_dialler_does_not_take_its_own_proof_for_the_listeners(pair, threads):
    dialler = threads.submit(Credentials(TOKEN, tls=False).prove, pair[0], dialled=True)
    mirror = Channel(pair[1])
    for size in (GREETING_BYTES, 32, 32):
        mirror.write(heard := mirror.read(size))
        assert TOKEN.encode() not in heard
    assert isinstance(dialler.exception(), Refused)


def test_another_protocol_is_refused(pair):
    pair[0].sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    with pytest.raises(Refused, match="does not speak"):
        Credentials(TOKEN).prove(pair[1], dialled=False)


def test_a_silent_peer_runs_out_of_time(pair, monkeypatch):
    monkeypatch.setattr(handshake, "SECONDS", 0.01)
    with pytest.raises(TimeoutError):
        Credentials(TOKEN).prove(pair[1], dialled=False)


def test_the_deadline_holds_even_for_a_peer_that_keeps_talking(pair):
    channel = Channel(pair[1])
    pair[0].sendall(b"more")
    channel.allow(0)
    with pytest.raises(TimeoutError):
        channel.read(1)


def test_a_caller_waits_until_the_oldest_silent_one_has_had_its_time(monkeypatch):
    monkeypatch.setattr(handshake, "MAX_PENDING", 3)
    monkeypatch.setattr(handshake, "PATIENCE_SECONDS", 999)
    credentials, admitted = Credentials(TOKEN, tls=False), queue.SimpleQueue()
    with ExitStack() as sockets:
        listener = sockets.enter_context(socket.create_server(("127.0.0.1", 0)))
        acceptor = Acceptor(listener, lambda s: credentials.prove(s, dialled=False), admitted.put)

        def call():
            sock = sockets.enter_context(socket.create_connection(listener.getsockname()))
            select.select([listener], [], [])
            acceptor.accept()
            return sock

        silent = [Channel(call()) for _ in range(3)]
        for each in silent:
            each.read(GREETING_BYTES)
        good = call()
        assert select.select([listener], [], [], 0)[0], "it did not wait in the backlog"
        monkeypatch.setattr(handshake, "PATIENCE_SECONDS", 0)
        acceptor.accept()
        credentials.prove(good, dialled=True)
        admitted.get(timeout=PATIENCE).socket.close()
        with pytest.raises(ConnectionResetError):
            silent[0].read(1)
        assert select.select([each.socket for each in silent[1:]], [], [], 0)[0] == []


def test_tls_at_one_end_only_is_refused_and_not_skipped(meet):
    secure, plain = meet(Credentials(TOKEN), Credentials(TOKEN, tls=False))
    assert "only this end uses TLS" in str(secure.exception())
    assert "only the other end uses TLS" in str(plain.exception())


def test_another_authoritys_certificate_is_refused(meet, tmp_path):
    ends = [Credentials(TOKEN, tls=tls_folder(tmp_path / name)) for name in ("ours", "theirs")]
    dialler, listener = meet(*ends)
    assert "the other end's certificate is not accepted" in str(dialler.exception())
    assert "this end's certificate" in str(listener.exception())


def test_a_dialler_hears_that_its_certificate_has_expired(meet, tmp_path):
    authority = trustme.CA()
    old = tls_folder(tmp_path / "old", authority, not_after=datetime(2001, 1, 1, tzinfo=UTC))
    new = tls_folder(tmp_path / "new", authority)
    for side in meet(Credentials(TOKEN, tls=old), Credentials(TOKEN, tls=new)):
        with pytest.raises(Refused, match=r"(?i)certificate.(has.)?expired"):
            side.result()


@pytest.mark.parametrize("damaged", ["tls.crt", "tls.key", "ca.crt"])
def test_a_damaged_tls_folder_says_what_it_must_hold(tmp_path, damaged):
    folder = tls_folder(tmp_path / "tls")
    (folder / damaged).write_text("not PEM")
    with pytest.raises(ValueError, match=f"cannot use the TLS folder {folder}.*It must hold"):
        Credentials(TOKEN, tls=folder)


def test_a_folder_is_not_satisfied_by_the_token_alone(meet, tmp_path):
    dialler, listener = meet(Credentials(TOKEN), Credentials(TOKEN, tls=tls_folder(tmp_path / "a")))
    assert isinstance(dialler.exception(), Refused) and isinstance(listener.exception(), Refused)


def test_a_relay_that_ends_tls_with_its_own_certificate_is_refused(pair, threads):
    def opened(sock, dialled):
        channel = Channel(sock)
        channel.write(channel.read(GREETING_BYTES))
        return Tls().secure(channel, dialled)

    near, far = socket.socketpair()
    with near, far:
        dialler = threads.submit(Credentials(TOKEN).prove, pair[0], dialled=True)
        listener = threads.submit(Credentials(TOKEN).prove, far, dialled=False)
        to_dialler, to_listener = opened(pair[1], False), opened(near, True)
        for _ in ("the nonces", "the proofs"):
            to_listener.write(to_dialler.read(32))
            to_dialler.write(to_listener.read(32))
        assert isinstance(dialler.exception(), Refused)
        assert isinstance(listener.exception(), Refused)


def test_by_default_messages_are_hidden_and_a_changed_byte_is_noticed(meet):
    near, far = (side.result().link() for side in meet(Credentials(TOKEN), Credentials(TOKEN)))
    near.send(Output("", False, b"the weights"))
    wire = bytearray(far.socket.recv(4096))
    assert b"the weights" not in wire
    wire[-1] ^= 1
    near.socket.sendall(wire)
    with pytest.raises(LinkClosed):
        far.receive()


def test_a_message_that_follows_the_handshake_at_once_is_not_swallowed(pair, threads, tmp_path):
    credentials = Credentials(TOKEN, tls=tls_folder(tmp_path / "tls"))
    threads.submit(lambda: credentials.prove(pair[1], dialled=False).link().send(Heartbeat()))
    assert receive(credentials.prove(pair[0], dialled=True).link()) == [Heartbeat()]


def test_a_large_block_and_what_follows_it_cross_a_link_that_does_not_block(links, threads):
    near, far = links
    data = os.urandom(3 * 2**20 + 1)
    near.socket.setblocking(False)
    far.socket.setblocking(False)
    near.send(Reply(1, Parcel([len(data)], Block(len(data), [memoryview(data)]))))
    near.send(Heartbeat())
    assert near.backlog_bytes
    received = threads.submit(receive, far, 2)
    while near.backlog_bytes:
        select.select([], [near.socket], [])
        near.flush()
    reply, heartbeat = received.result()
    assert (reply.value.block.view(), heartbeat) == (data, Heartbeat())


def test_one_thread_sends_on_a_blocking_link_while_another_receives(links, threads):
    messages = [Output(str(number), False, os.urandom(20_000)) for number in range(100)]
    received = [threads.submit(receive, link, len(messages)) for link in links]
    for link in links:
        threads.submit(list, map(link.send, messages))
    assert [each.result() for each in received] == [messages, messages]
