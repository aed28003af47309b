"""A step's commit, driven by plain replies."""

import pytest

from coordinator.core.effects import Pending
from coordinator.core.steps.commit import TRANSITIONS, Stage, StepCommit
from workers.wire.protocol.base import Failure, Reply
from workers.wire.protocol.steps import ApplyStep, PrepareStep

FINE = Reply(0, b"measures")
REFUSED = Reply(0, failure=Failure("FloatingPointError", ""))
LOST = Reply(0, failure=Failure("ServerLost", ""))
RAISED = Reply(0, failure=Failure("ValueError", ""), is_partial=True)


class Servers:
    def __init__(self, count):
        self.asked = []
        self.commit = StepCommit(7, None, self._ask)
        self.commit.begin(range(count))

    def _ask(self, index, request):
        self.asked.append(Pending(request))
        return self.asked[-1]

    def answer(self, *replies):
        unanswered = [each for each in self.asked if each.reply is None]
        for pending, reply in zip(unanswered, replies, strict=False):
            pending.reply = reply
        self.commit.advance()
        return self.commit.stage


@pytest.mark.parametrize(
    ("answers", "stage"),
    [
        ([[]], Stage.APPLIED),
        ([[FINE]], Stage.APPLIED),
        ([[REFUSED]], Stage.ABSENT),
        ([[LOST]], Stage.TORN),
        ([[RAISED]], Stage.TORN),
        ([[FINE, REFUSED]], Stage.ABSENT),
        ([[LOST, FINE]], Stage.ABSENT),
        ([[FINE, FINE], [FINE, FINE]], Stage.APPLIED),
        ([[FINE, FINE], [FINE, LOST]], Stage.TORN),
        ([[FINE, FINE], [RAISED, FINE]], Stage.TORN),
    ],
)
def test_each_set_of_replies_ends_in_its_stage(answers, stage):
    servers = Servers(len(answers[0]))
    assert [servers.answer(*replies) for replies in answers][-1] is stage
    assert (servers.commit.failure is None) == (stage is Stage.APPLIED)
    assert len(servers.asked) == sum(map(len, answers))


def test_nobody_applies_until_all_have_prepared_and_then_all_get_every_measure():
    servers = Servers(2)
    assert servers.answer(FINE) is Stage.PREPARING and servers.answer(FINE) is Stage.APPLYING
    prepare, apply = PrepareStep(0, 7, applies=False), ApplyStep(0, 7, [b"measures"] * 2)
    assert [each.request for each in servers.asked] == [prepare, prepare, apply, apply]


def test_a_step_can_be_abandoned_until_the_servers_are_told_to_apply_it():
    early, late = Servers(2), Servers(2)
    late.answer(FINE, FINE)
    for servers in (early, late):
        servers.commit.abandon()
    assert early.answer(FINE, FINE) is Stage.ABSENT and len(early.asked) == 2
    assert late.answer(FINE, FINE) is Stage.APPLIED


def test_every_stage_can_be_reached_and_abandoned():
    reached = {stage for events in TRANSITIONS.values() for stage in events.values()}
    assert reached | {Stage.COMPUTING} == set(Stage) == set(TRANSITIONS)
    assert all("abandoned" in events for events in TRANSITIONS.values())
