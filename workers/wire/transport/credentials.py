"""The token and TLS settings with which the processes of a run authenticate each other."""

import hmac
import os
import socket
from pathlib import Path

from workers.wire.transport.handshake import Channel, prove
from workers.wire.transport.tls import FolderTls, Tls

TlsChoice = bool | str | os.PathLike[str] | None

TOKEN, TOKEN_FILE, TLS = "COORDINATOR_TOKEN", "COORDINATOR_TOKEN_FILE", "COORDINATOR_TLS"
OFF = "off"  # In an option or a variable, this stands for `tls=False`.
MIN_TOKEN_LENGTH = 16  # An eavesdropper can test guesses offline, so short tokens are unsafe.

_HOW = "Make one with `openssl rand -hex 32`, and give the same to the coordinator and every host."


class Credentials:
    """Whatever is not given comes from the environment. No message ever quotes the token."""

    def __init__(
        self,
        token: str | None = None,
        token_file: str | os.PathLike[str] | None = None,
        tls: TlsChoice = None,
    ) -> None:
        if token is None and token_file is None:
            token, token_file = os.environ.get(TOKEN) or None, os.environ.get(TOKEN_FILE) or None
        self._token = _token(token, token_file)
        self.tls = _tls(os.environ.get(TLS, "") if tls is None else tls)

    def prove(self, sock: socket.socket, *, dialled: bool) -> Channel:
        secure = self.tls.secure if self.tls else None
        return prove(sock, self._token, dialled=dialled, secure=secure)

    def derive(self, purpose: str) -> bytes:
        """A secret that only those who have the token can work out."""
        return hmac.digest(self._token, f"derived for {purpose!a}".encode(), "sha256")


def _tls(choice: bool | str | os.PathLike[str]) -> Tls | None:
    if choice is False or choice == OFF:
        return None
    return Tls() if choice is True or not choice else FolderTls(choice)


def _token(token: str | None, file: str | os.PathLike[str] | None) -> bytes:
    if token is not None and file is not None:
        raise ValueError(f"there is both a token ({TOKEN}) and a token file; keep only one")
    if file is not None:
        try:
            token = Path(file).expanduser().read_text("utf-8-sig")
        except OSError as error:
            # Leave the path out, in case the user passed the token itself as the path.
            raise ValueError(f"cannot read the token file: {error.strerror}. {_HOW}") from None
        except UnicodeDecodeError:
            raise ValueError(f"the token file {file} is not UTF-8 text. {_HOW}") from None
    if token is None:
        raise ValueError(f"there is no token; set {TOKEN} or {TOKEN_FILE}. {_HOW}")
    if not isinstance(token, str):
        raise TypeError(f"`token` must be a string, not {type(token).__name__}")
    if len(token := token.removeprefix("\ufeff").strip()) < MIN_TOKEN_LENGTH:
        raise ValueError(f"the token has fewer than {MIN_TOKEN_LENGTH} characters. {_HOW}")
    return token.encode(errors="surrogateescape")
