"""The views that a coordinator's options ask for: opened before the run, and closed after it."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Protocol, TypeAlias

from coordinator.extras import require

if TYPE_CHECKING:
    from prometheus_client import CollectorRegistry

    from coordinator.api.session import Session

MetricsTarget: TypeAlias = "int | str | CollectorRegistry"


class View(Protocol):
    """Making one takes its file or port, so that a mistake is raised before any process starts."""

    def attach(self, session: "Session") -> None: ...
    def close(self) -> None: ...


@contextmanager
def open_views(
    progress: bool,
    trace: str | os.PathLike[str] | None,
    metrics: "MetricsTarget | None",
    top: bool,
) -> Iterator[Callable[["Session"], None]]:
    """Yields a function that hands the views over to a session, before its loop has started."""
    with ExitStack() as stack:
        views = [stack.enter_context(closing(v)) for v in _views(progress, trace, metrics, top)]

        def hand_over(session: "Session") -> None:
            for view in views:
                view.attach(session)
            session.on_close.append(stack.pop_all().close)

        yield hand_over


def _views(
    progress: bool,
    trace: str | os.PathLike[str] | None,
    metrics: "MetricsTarget | None",
    top: bool,
) -> Iterator[View]:
    if top and hasattr(os, "memfd_create"):  # not on macOS, nor in conda-forge's Python
        from coordinator.observing.top import Top

        yield Top()
    if metrics is not None and metrics is not False:
        require("metrics", "`metrics`", "prometheus_client")
        from coordinator.observing.metrics import Metrics

        yield Metrics(metrics)
    if trace is not None:
        from coordinator.observing.trace import Trace

        yield Trace(trace)
    if progress:
        from coordinator.observing.progress import ProgressBar

        yield ProgressBar()
