from workers.steps.contributions import Contributions
from workers.steps.tree import Span
from workers.wire.protocol.steps import Target


def test_the_goal_of_a_refused_contribution_has_nothing_to_send_ahead():
    """A lost worker's last bucket can reach a round that is open, but has had no offer."""
    goal = Target(1, "apply", "model", is_mean=False), Span(0)
    assert Contributions(slots_of=None).provisional(goal) == []
