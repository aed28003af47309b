"""What is printed by default: the workers' output, and warnings that a run is stuck."""

import re
import sys
import warnings
from contextlib import suppress

from coordinator.core import Event
from workers.wire.protocol.supervisor import Output

_RETURN = re.compile(r"\r(?=.)")
_STALLS = {
    "warning": "{text}",
    "no_workers": "{queued} closure(s) are waiting and there is no worker. They will fail if none "
    "is ready within `start_timeout` ({limit:g} s).",
    "workers_held": "{queued} closure(s) cannot start while {partial_runs} partial run(s) hold "
    "their workers and wait for a feed. Feed or close those first, or add workers.",
}


def show(output: Output) -> None:
    stream = sys.stderr if output.is_error else sys.stdout
    label = f"[{output.label}] "
    again = f"\r{label}"  # A progress bar's "\r" would overwrite the label, so repeat the label.
    lines = output.lines.decode(errors="replace").split("\n")[:-1]
    # If the stream is closed or missing, nobody is reading.
    with suppress(OSError, ValueError, AttributeError):
        stream.write("".join(f"{label}{_RETURN.sub(again, line)}\n" for line in lines))
        stream.flush()


def warn_if_stuck(event: Event) -> None:
    if event.name in _STALLS:
        warnings.warn(_STALLS[event.name].format_map(event.fields), RuntimeWarning, stacklevel=1)
