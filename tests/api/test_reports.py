import pytest

from coordinator import current
from coordinator.core.dispatch import MAX_REPORTS
from tests.support import block, fail

pytestmark = pytest.mark.shared


def count(to, then=int):
    for number in range(to):
        current().report(number)
    return then()


def test_a_search_hears_its_trials_and_cancels_the_bad_one(c, flag):
    never = flag()
    good, bad = c.schedule(count, 3), c.schedule(count, 1, lambda: block(never))
    heard = {good: [], bad: []}
    for trial, value in c.reports([good, bad]):
        heard[trial].append(value)
        if trial is bad:
            bad.cancel()
    assert heard == {good: [0, 1, 2], bad: [0]}
    assert good.done() and bad.done()


def test_no_report_is_lost_when_closures_are_batched(c):
    values = [c.schedule(count, 2) for _ in range(300)]
    assert len(list(c.reports(values))) == 600


def test_unread_reports_are_bounded_and_the_newest_are_kept(c):
    value = c.schedule(count, MAX_REPORTS + 10)
    value.fetch()
    assert [report for _, report in c.reports([value])] == list(range(10, MAX_REPORTS + 10))
    with pytest.raises(ValueError, match="a report may take"):
        c.schedule(lambda: current().report(bytes(100_000))).fetch()


def test_an_error_is_raised_after_the_reports_that_came_before_it(c):
    heard = []
    with pytest.raises(ValueError, match="on purpose"):
        heard.extend(value for _, value in c.reports([c.schedule(count, 2, fail)]))
    assert heard == [0, 1]
