"""What `coordinator run` and the hosts' commands have in common: the token, TLS and their voice."""

import os
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

import click

from workers.wire.transport.credentials import TOKEN, TOKEN_FILE, Credentials

token_option = click.option(
    "--token-file",
    metavar="FILE",
    help="The shared token. By default COORDINATOR_TOKEN, COORDINATOR_TOKEN_FILE or "
    "~/.config/coordinator/token.",
)
tls_option = click.option(
    "--tls",
    metavar="FOLDER|off",
    help="A folder with tls.crt, tls.key and, unless self-signed, ca.crt; or `off` to encrypt "
    "nothing. By default COORDINATOR_TLS, or else encryption that needs only the token.",
)


def say(text: str) -> None:
    with suppress(OSError):  # A terminal that has gone must not end a run.
        click.echo(f"coordinator: {text}", err=True)


def own_token_file(given: str | None) -> Path | None:
    """The file that `coordinator run` makes. It is None if the user has named another token."""
    if given is not None or os.environ.get(TOKEN) or os.environ.get(TOKEN_FILE):
        return None
    return Path(click.get_app_dir("coordinator"), "token")


def make_token(file: Path) -> None:
    """One that is there is kept, so that hosts can join the script again when it is restarted."""
    if not file.exists():
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=file.parent) as private:
            print(secrets.token_hex(32), file=private, flush=True)
            with suppress(FileExistsError):
                os.link(private.name, file)


def credentials_of(token_file: str | None, tls: str | None) -> Credentials:
    if (own := own_token_file(token_file)) is None:
        return Credentials(None, token_file, tls)
    if not os.path.exists(own):
        raise ValueError(
            f"there is no token; set {TOKEN} or {TOKEN_FILE}. Or copy the file that `coordinator "
            f"run` has made on the script's machine to {own}."
        )
    return Credentials(None, own, tls)
