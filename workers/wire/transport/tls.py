"""TLS 1.3 for channels and links.

The cipher works on memory and the socket stays a plain one. So a link can block or not, one
thread can send while another waits to receive, and no data hides where a selector cannot see it.
"""

import os
import socket
import ssl
import tempfile
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from workers.wire.protocol.base import Message
from workers.wire.transport.handshake import Channel, Refused
from workers.wire.transport.link import Link

_RECORD_HEADER_BYTES = 5  # Its last two bytes are the record's length.
_RECORD_BYTES = 16 * 1024
_SLICE_BYTES = 256 * 1024  # This much is encrypted, or read, at a time.


class Tls:
    """Encrypts with a throwaway certificate, for which the token's challenge then vouches."""

    folder: Path | None = None

    def __init__(self) -> None:
        self._dialling = _new_context(ssl.PROTOCOL_TLS_CLIENT, ssl.CERT_NONE)
        self._hearing = _new_context(ssl.PROTOCOL_TLS_SERVER, ssl.CERT_NONE)
        password = os.urandom(32).hex()
        self._certificate, pem = _throwaway(password)
        with tempfile.NamedTemporaryFile() as file:  # `ssl` reads a key only from a file.
            Path(file.name).write_bytes(pem)
            self._hearing.load_cert_chain(file.name, password=password)

    def secure(self, channel: Channel, dialled: bool) -> Channel:
        cipher = _Cipher(self._dialling if dialled else self._hearing, dialled)
        secured = _TlsChannel(channel, cipher)
        if self.folder is None:
            seen = cipher.session.getpeercert(binary_form=True) if dialled else self._certificate
            secured.certificate = seen or b""
        return secured


class FolderTls(Tls):
    """A folder laid out like a Kubernetes TLS Secret: `tls.crt`, `tls.key` and maybe `ca.crt`.

    Both ends show a certificate that `ca.crt` has signed; without that file, `tls.crt` itself.
    Names are not compared, since servers come and go at addresses that nobody knows beforehand.
    """

    folder: Path

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser().absolute()
        self._dialling = self._context(ssl.PROTOCOL_TLS_CLIENT)
        self._hearing = self._context(ssl.PROTOCOL_TLS_SERVER)

    def _context(self, protocol: int) -> ssl.SSLContext:
        context = _new_context(protocol, ssl.CERT_REQUIRED)
        certificate, authority = self.folder / "tls.crt", self.folder / "ca.crt"
        try:
            # With no password given, OpenSSL would ask for one on the terminal.
            context.load_cert_chain(certificate, self.folder / "tls.key", password="")
            context.load_verify_locations(authority if authority.exists() else certificate)
        except OSError as error:
            raise ValueError(
                f"cannot use the TLS folder {self.folder}: {error.strerror}. It must hold tls.crt, "
                "that certificate's unencrypted key as tls.key, and ca.crt unless the certificate "
                "is self-signed, all in PEM form."
            ) from None
        return context


def _new_context(protocol: int, verify_mode: ssl.VerifyMode) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, verify_mode
    if protocol == ssl.PROTOCOL_TLS_SERVER:
        context.num_tickets = 0
    return context


def _throwaway(password: str) -> tuple[bytes, bytes]:
    """A new certificate as its peers will see it, and a PEM file with it and its key."""
    from cryptography import x509
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

    key, now = Ed25519PrivateKey.generate(), datetime.now(UTC)
    name = x509.Name.from_rfc4514_string("CN=coordinator")
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now)
        .not_valid_after(now + timedelta(days=1))  # Nobody looks at the dates.
        .sign(key, None)
    )
    pem = serialization.Encoding.PEM
    locked = serialization.BestAvailableEncryption(password.encode())
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, locked)
    der = certificate.public_bytes(serialization.Encoding.DER)
    return der, certificate.public_bytes(pem) + private


class _Cipher:
    def __init__(self, context: ssl.SSLContext, dialled: bool) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.session = context.wrap_bio(self.incoming, self.outgoing, server_side=not dialled)
        self._lock = threading.Lock()

    def encrypt(self, data: bytes | memoryview) -> bytes:
        with self._lock:
            self.session.write(data)
            return self.outgoing.read()

    def decrypt(self, data: bytes) -> bytes:
        """The plaintext of every TLS record that `data` completes."""
        records = []
        with self._lock, suppress(ssl.SSLWantReadError):
            self.incoming.write(data)
            while self.incoming.pending and (record := self.session.read(_RECORD_BYTES)):
                records.append(record)
        return b"".join(records)


class _TlsChannel(Channel):
    def __init__(self, plain: Channel, cipher: _Cipher) -> None:
        self.socket, self.deadline = plain.socket, plain.deadline
        self._cipher = cipher
        self._text = bytearray()
        while not self._shake_hands():
            cipher.incoming.write(self._record())

    def write(self, data: bytes) -> None:
        super().write(self._cipher.encrypt(data))

    def read(self, size: int) -> bytes:
        try:
            while len(self._text) < size:
                self._text += self._cipher.decrypt(self._record())
        except ssl.SSLError as error:
            raise _refusal(error) from None
        data = bytes(self._text[:size])
        del self._text[:size]
        return data

    def link(self) -> Link:
        self.socket.settimeout(None)
        return _TlsLink(self.socket, self._cipher)

    def _shake_hands(self) -> bool:
        try:
            self._cipher.session.do_handshake()
        except ssl.SSLWantReadError:
            return False
        except ssl.SSLError as error:
            raise _refusal(error) from None
        finally:  # After a failure, this sends the alert that tells the peer why.
            with suppress(ConnectionError):
                super().write(self._cipher.outgoing.read())
        return True

    def _record(self) -> bytes:
        header = super().read(_RECORD_HEADER_BYTES)
        return header + super().read(int.from_bytes(header[-2:]))


class _TlsLink(Link):
    def __init__(self, sock: socket.socket, cipher: _Cipher) -> None:
        super().__init__(sock)
        self._cipher = cipher
        self._unsent = memoryview(b"")  # Ciphertext of the current slice that has yet to be sent.

    def _write(self, chunk: bytes | memoryview, fds: list[int]) -> int:
        text = memoryview(chunk)[:_SLICE_BYTES]
        self._unsent = self._unsent or memoryview(self._cipher.encrypt(text))
        while self._unsent:
            self._unsent = self._unsent[super()._write(self._unsent, fds) :]
        return len(text)

    def _receive(self) -> list[Message] | None:
        data = self.socket.recv(_SLICE_BYTES)
        return self._reader.feed(self._cipher.decrypt(data)) if data else None


def _refusal(error: ssl.SSLError) -> Refused:
    if isinstance(error, ssl.SSLCertVerificationError):
        problem = f"the other end's certificate is not accepted ({error.verify_message})"
    else:
        problem = f"TLS failed, most likely over this end's certificate ({error.reason})"
    return Refused(
        f"{problem}. If one end has a TLS folder, both need an unexpired certificate that the "
        "other's ca.crt has signed."
    )
