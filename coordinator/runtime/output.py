"""What the user sees without asking: the workers' output, and a run that cannot go on."""

import sys
import warnings
from contextlib import suppress

from coordinator.core import Event
from workers.wire.protocol.supervisor import Output

_STALLS = {
    "warning": "{text}",
    "no_workers": "{queued} closure(s) are waiting and there is no worker. They will fail if none "
    "is ready within `start_timeout` ({limit:g} s).",
    "workers_held": "{queued} closure(s) cannot start while {partial_runs} partial run(s) hold "
    "their workers and wait for a feed. Feed or close those first, or add workers.",
}


def show(output: Output) -> None:
    stream = sys.stderr if output.is_error else sys.stdout
    lines = output.lines.decode(errors="replace").split("\n")[:-1]
    # If the stream is closed or missing, nobody is reading.
    with suppress(OSError, ValueError, AttributeError):
        stream.write("".join(f"[{output.label}] {line}\n" for line in lines))
        stream.flush()


def warn_if_stuck(event: Event) -> None:
    if event.name in _STALLS:
        warnings.warn(_STALLS[event.name].format_map(event.fields), RuntimeWarning, stacklevel=1)
