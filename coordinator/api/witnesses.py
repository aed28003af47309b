"""How `coordinator chaos --compare` sees the hosted state of a script that it runs."""

from collections.abc import Callable
from typing import NamedTuple

from coordinator.core import StepPlan
from coordinator.state.calls import ServerCalls
from coordinator.state.names import Names
from workers.wire.protocol.server import DIGEST, Invoke
from workers.wire.serialization.payloads import pack


class Sighting(NamedTuple):
    run: int
    step: int | None  # It is None at the end of the coordinator's block.
    digests: dict[str, list[int]]  # The checksums of each object's shards, by its name.
    risks: list[str]  # The settings that let timing change the weights.


witnesses: list[Callable[[Sighting], object]] = []


async def digests_of(names: Names, calls: ServerCalls) -> dict[str, list[int]]:
    with names.live() as entries:
        return {
            entry.name: await calls.ask(
                [Invoke(0, remote.handle, DIGEST, pack(((), {}))) for remote, _ in entry.parts]
            )
            for entry in entries
            if entry.parts
        }


def risks_of(plan: StepPlan | None, is_seeded: bool, has_fixed_threads: bool) -> list[str]:
    risks = {
        "The coordinator has no `seed=`, so each run draws other random numbers.": not is_seeded,
        "`threads_per_worker` is not set, so each run takes its own share.": not has_fixed_threads,
        "With `max_staleness`, timing decides which weights are read.": plan and plan.max_staleness,
        "With `skip` and a `timeout`, a freeze can have a micro-batch skipped.": plan
        and plan.skip
        and plan.micro_batch.options.timeout,
    }
    return [text for text, applies in risks.items() if applies]
