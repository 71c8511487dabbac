"""Running one operation, by blocking or in an event loop.

Each operation is written once, as a generator that yields what it waits for. When time runs out,
or on Ctrl-C or cancellation, the generator is closed, and its `finally` cleans up.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
import weakref
from collections.abc import Callable, Generator
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from ._errors import Timeout
from ._native import Bell, Pending

T = TypeVar("T")
Steps: TypeAlias = Generator[Pending | Future[Any], None, T]


def seconds(timeout: float | None) -> float:
    """A timeout as a number."""
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise ValueError(f"the timeout must be None or at least 0, not {timeout}")
    return timeout


def finish(pending: Pending) -> Steps[None]:
    """Waits for it, and raises its error."""
    if not pending.done():
        yield pending
    pending.result()


def in_thread(call: Callable[[], T]) -> Steps[T]:
    """Makes a call that cannot be interrupted. If nobody waits any more, its result is dropped."""
    future: Future[T] = Future()

    def work() -> None:
        future.set_running_or_notify_cancel()
        try:
            future.set_result(call())
        except Exception as error:  # noqa: BLE001 (the waiter raises it)
            future.set_exception(error)

    # Not an executor's thread, which the interpreter would wait for at its exit.
    threading.Thread(target=work, name="mpxy-call", daemon=True).start()
    yield future
    return future.result()


def _timed_out(what: str, timeout: float | None) -> Timeout:
    return Timeout(f"gave up waiting for {what} after {timeout:.3g} s")


def run(steps: Steps[T], timeout: float | None, what: str) -> T:
    """Blocks until the end of `steps`."""
    deadline = time.monotonic() + seconds(timeout)
    try:
        while True:
            awaited = next(steps)
            left = max(0.0, deadline - time.monotonic())
            if isinstance(awaited, Pending):
                awaited.wait(left)
            else:
                with contextlib.suppress(TimeoutError):
                    awaited.exception(min(left, threading.TIMEOUT_MAX))
            if not awaited.done():
                raise _timed_out(what, timeout)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        steps.close()


class _Watcher:
    """Wakes the tasks of one event loop. It must not hold the loop, which is its weak key."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.bell = Bell()
        self.waiting: dict[asyncio.Future[None], Pending] = {}
        loop.add_reader(self.bell.fileno(), self.look)

    def look(self) -> None:
        self.bell.silence()
        for future, pending in self.waiting.items():
            if pending.done():
                _resolve(future)


_watchers: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, _Watcher]
_watchers = weakref.WeakKeyDictionary()


def _resolve(future: asyncio.Future[None]) -> None:
    if not future.done():
        future.set_result(None)


async def _wait(awaited: Pending | Future[Any], left: float) -> None:
    loop = asyncio.get_running_loop()
    watcher = _watchers.get(loop) or _watchers.setdefault(loop, _Watcher(loop))
    woken = loop.create_future()

    def wake(_: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(_resolve, woken)

    if isinstance(awaited, Future):
        awaited.add_done_callback(wake)
    elif awaited.watch(watcher.bell):
        return
    else:
        watcher.waiting[woken] = awaited
    timer = loop.call_later(left, _resolve, woken) if left < math.inf else None
    try:
        await woken
    finally:
        watcher.waiting.pop(woken, None)
        if timer is not None:
            timer.cancel()


async def run_async(steps: Steps[T], timeout: float | None, what: str) -> T:
    """The same as `run`, in an event loop."""
    deadline = time.monotonic() + seconds(timeout)
    try:
        while True:
            awaited = next(steps)
            await _wait(awaited, max(0.0, deadline - time.monotonic()))
            if not awaited.done():
                raise _timed_out(what, timeout)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        steps.close()
