"""The events of a coordinator that `coordinator run` prints, each as one line."""

from collections.abc import Callable

from coordinator.core import Event
from coordinator.observing.text import printable

_LINES = {
    "host_joined": "host {host} has joined, with {workers} worker(s)",
    "host_leaving": "host {host} has had notice, and is leaving",
    "host_lost": "host {host} is lost, and its work goes to the others",
    "no_hosts": "waiting for a host to join",
    "steps_resumed": "resumed from step {step}, in {path}",
}
_PARTS = {
    "computing": "computing",
    "network": "the network",
    "optimizer": "the optimizer",
    "idle": "idle workers",
    "script": "the script",
}
_REMEDY = (
    " The network takes the most. Put more batches in a step, halve the bytes with "
    "`wire_dtype=torch.bfloat16`, train fewer parameters, or use machines with faster links."
)


def tell(say: Callable[[str], object], is_one_machine: bool, event: Event) -> None:
    if event.name == "step_timed":
        say(_timing(event))
    elif event.name in _LINES and not (is_one_machine and "host" in event.fields):
        say(printable(_LINES[event.name].format_map(event.fields)))


def _timing(event: Event) -> str:
    seconds = {part: event.fields[part] for part in _PARTS}
    total = sum(seconds.values()) or 1
    shares = ", ".join(f"{words} {seconds[part] / total:.0%}" for part, words in _PARTS.items())
    remedy = _REMEDY if seconds["network"] == max(seconds.values()) else ""
    workers = "{workers} worker(s) with {threads} thread(s) each".format_map(event.fields)
    return f"a step takes {total:.3g} s on {workers}: {shares}.{remedy}"
