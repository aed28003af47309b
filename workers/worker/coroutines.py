"""Running an `async def` closure on an event loop of its own."""

from contextlib import suppress
from types import CoroutineType
from typing import Any

from workers.errors import Interrupted
from workers.worker.gate import Gate


def run_coroutine(coroutine: "CoroutineType[Any, Any, Any]", gate: Gate, backend: str) -> Any:
    """Use the library that the function itself names, or else `backend`."""
    named = {"trio", "asyncio"}.intersection(coroutine.cr_code.co_names)
    run = _on_trio if (named if len(named) == 1 else {backend}) == {"trio"} else _on_asyncio
    gate.coroutine = coroutine
    try:
        return run(coroutine, gate)
    finally:
        gate.coroutine = gate.cancel_soon = None
        coroutine.close()


def _on_trio(coroutine: "CoroutineType[Any, Any, Any]", gate: Gate) -> Any:
    import trio

    async def main() -> Any:
        token = trio.lowlevel.current_trio_token()

        def cancel_soon() -> None:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(lambda: gate.spend() and scope.cancel())

        with trio.CancelScope() as scope:
            gate.cancel_soon = cancel_soon
            return await coroutine
        raise Interrupted

    return trio.run(main)


def _on_asyncio(coroutine: "CoroutineType[Any, Any, Any]", gate: Gate) -> Any:
    import asyncio

    async def main() -> Any:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task is not None

        def cancel_soon() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(lambda: gate.spend() and task.cancel())

        gate.cancel_soon = cancel_soon
        try:
            return await coroutine
        except asyncio.CancelledError:
            if gate.is_cancelled:
                raise Interrupted from None
            raise

    return asyncio.run(main())
