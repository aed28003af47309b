"""The supervisor that a coordinator starts on its own machine, over an inherited socket."""

import os
import socket
from functools import partial

from workers.supervisor.forks import Forks
from workers.supervisor.loop import Supervisor
from workers.wire.link import Link


def main(fd: int, parent: int, scratch: str) -> None:
    os.set_inheritable(fd, False)
    Supervisor(Link(socket.socket(fileno=fd)), scratch, partial(Forks, parent=parent)).serve()
    os._exit(0)  # a preloaded module's threads must not keep us alive
