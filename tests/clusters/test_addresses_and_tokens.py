"""Addresses and tokens, as people write and save them."""

import pytest

import coordinator
from tests.hosts import TOKEN
from workers.wire.transport.credentials import Credentials
from workers.wire.transport.tcp import Address


@pytest.mark.parametrize("text", ["node:7070", "[::1]:7070", ":0", "10.0.0.1:65535"])
def test_an_address_reads_back(text):
    assert str(Address.parse(text)) == str(Address.parse(f" tcp://{text}/\r\n")) == text


@pytest.mark.parametrize("text", ["", "node", "node:", "node:x", "node:65536", "::1:70", "a..b:1"])
def test_what_is_no_address_is_refused(text):
    with pytest.raises(ValueError, match="Write HOST:PORT"):
        Address.parse(text)


@pytest.mark.parametrize("saved", ["{}\n", "{}\r\n", "\ufeff{}", "  {} \n\n"])
def test_a_token_is_the_same_however_it_was_saved(tmp_path, saved):
    (file := tmp_path / "token").write_bytes(saved.format(TOKEN).encode())
    for credentials in (Credentials(token_file=file), Credentials(saved.format(TOKEN))):
        assert credentials._token == TOKEN.encode()


def test_a_bad_token_is_explained_and_never_quoted(tmp_path):
    (tmp_path / "binary").write_bytes(b"\xff" + TOKEN.encode())
    for options, message in [
        ({}, "there is no token"),
        ({"token": "hunter2"}, "fewer than 16 characters"),
        ({"token_file": TOKEN}, "cannot read the token file"),
        ({"token_file": tmp_path / "binary"}, "is not UTF-8 text"),
        ({"token": TOKEN, "token_file": "token"}, "keep only one"),
    ]:
        with pytest.raises(ValueError, match=message) as caught:
            coordinator.ListeningCluster("localhost:0", **options)
        assert TOKEN not in str(caught.value) and "hunter2" not in str(caught.value)
