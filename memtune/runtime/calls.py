"""Calling a user's rewards and tools while the model writes.

`async` functions run together on an event loop of their own. Plain ones run on the calling thread, one at a time and in the
order in which they were asked for, since many libraries work nowhere else. The user may ask for threads.
"""

import asyncio
import collections
import contextlib
import functools
import inspect
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

_FIRST_PAUSE = 0.25  # seconds before a call is tried again. Each further pause is twice as long.
_PASSING_ERRORS = ("Timeout", "Connect", "URLError", "RateLimit", "Transport", "InternalServer", "Unavailable")


class CallLimits(NamedTuple):
    timeout: float = 60.0
    retries: int = 2
    concurrency: int = 64
    threads: int = 1
    group: int = 8  # the most answers in one call of a function that takes several


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class _OutOfTime(BaseException):
    """It is no `Exception`, so that the function which it interrupts does not catch it."""


def is_async(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def may_pass(error: BaseException) -> bool:
    """Whether an error is that of a slow or busy server. Each client library has its own classes, so this goes by their names."""
    status = getattr(error, "status_code", None) or getattr(getattr(error, "response", None), "status_code", None)
    status = status or getattr(error, "status", None)
    if isinstance(status, int):
        return status in (408, 429) or status >= 500
    return any(part in kind.__name__ for kind in type(error).__mro__ for part in _PASSING_ERRORS)


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for the life of the process, since a client that the user made stays tied to the first loop that used it."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="memtune-calls", daemon=True).start()
    return loop


def _late(seconds: float) -> TimeoutError:
    return TimeoutError(f"it took more than {seconds:g} seconds")


@contextlib.contextmanager
def _interrupted_after(seconds: float | None) -> Iterator[None]:
    """Only the main thread can be interrupted."""
    if seconds is None or threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise _OutOfTime

    handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _OutOfTime:
        raise _late(seconds) from None
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def _attempt(function: Callable[[], Any], timeout: float | None) -> Outcome:
    try:
        with _interrupted_after(timeout):
            return Outcome(function())
    except (Exception, SystemExit) as error:  # a reward may run the code that the model wrote
        return Outcome(error=error)


def _with_retries(function: Callable[[], Any], timeout: float | None, retries: int) -> Outcome:
    for attempt in range(retries):
        if (outcome := _attempt(function, timeout)).error is None or not may_pass(outcome.error):
            return outcome
        time.sleep(_FIRST_PAUSE * 2**attempt)
    return _attempt(function, timeout)


class Caller:
    """Starts calls, each of which gives an `Outcome`. `close` drops those that have not ended."""

    def __init__(self, limits: CallLimits) -> None:
        self.limits, self._places = limits, asyncio.Semaphore(limits.concurrency)
        self._thread_places = asyncio.Semaphore(limits.threads)
        self._queue = collections.deque[tuple[Future, Callable[[], Outcome]]]()
        self._threads: ThreadPoolExecutor | None = None
        self._started: list[Future] = []

    async def _awaited(self, function: Callable[[], Any], retries: int, places: asyncio.Semaphore) -> Outcome:
        """The time that it waits for one of the `places` does not count against its limit."""
        for attempt in range(retries + 1):
            try:
                async with places, asyncio.timeout(self.limits.timeout) as clock:
                    return Outcome(await function())
            except (Exception, SystemExit, asyncio.CancelledError) as raised:
                if (task := asyncio.current_task()) and task.cancelling():  # by `close`, and not by the function itself
                    raise
                error = _late(self.limits.timeout) if clock.expired() else raised
            if attempt == retries or not may_pass(error):
                break
            await asyncio.sleep(_FIRST_PAUSE * 2**attempt)
        return Outcome(error=error)

    def _in_a_thread(self, function: Callable[[], Any]) -> Future:
        self._threads = self._threads or ThreadPoolExecutor(self.limits.threads, "memtune-call")
        return self._threads.submit(function)

    def _on_the_loop(self, function: Callable[[], Any], retries: int, needs_a_thread: bool = False) -> Future:
        call = self._awaited(function, retries, self._thread_places if needs_a_thread else self._places)
        return asyncio.run_coroutine_threadsafe(call, _event_loop(os.getpid()))

    def start_reward(self, function: Callable[[], Any], is_thread_safe: bool = False) -> Future:
        """A reward may be tried again. A plain one has no time limit, since it may use the alarm signal itself."""
        plain = functools.partial(_with_retries, function, None, self.limits.retries)
        if is_async(function):
            return self._note(self._on_the_loop(function, self.limits.retries))
        if is_thread_safe or self.limits.threads > 1:
            return self._note(self._in_a_thread(plain))
        return self._queued(plain)

    def start_tool(self, function: Callable[[], Any]) -> Future:
        """A tool is never tried again, since it may have acted."""

        async def in_a_thread() -> Any:
            ended = Future[Outcome]()
            ended.set_running_or_notify_cancel()
            threading.Thread(target=lambda: ended.set_result(_attempt(function, None)), daemon=True).start()
            outcome = await asyncio.wrap_future(ended)
            if outcome.error:
                raise outcome.error
            return outcome.value

        if is_async(function):
            return self._note(self._on_the_loop(function, retries=0))
        if self.limits.threads > 1:  # a thread cannot be stopped, so one that is late is left to itself
            return self._note(self._on_the_loop(in_a_thread, retries=0, needs_a_thread=True))
        return self._queued(functools.partial(_attempt, function, self.limits.timeout))

    def run_now(self, function: Callable[[], Any]) -> Future:
        """For memtune's own work, which stays on this thread and raises its own errors."""
        future = Future[Outcome]()
        future.set_result(Outcome(function()))
        return future

    def _note(self, future: Future) -> Future:
        self._started.append(future)
        return future

    def _queued(self, function: Callable[[], Outcome]) -> Future:
        self._queue.append((future := Future[Outcome](), function))
        return future

    def run_queued(self) -> None:
        """Run the plain calls that wait for this thread."""
        while self._queue:
            future, function = self._queue.popleft()
            future.set_result(function())

    def outcome(self, future: Future) -> Outcome:
        """Wait for a call. A plain function may have returned a coroutine, as a decorator's wrapper does."""
        self.run_queued()
        outcome = future.result()
        if inspect.isawaitable(outcome.value):
            return self._on_the_loop(lambda: outcome.value, retries=0).result()
        return outcome

    def close(self) -> None:
        self._queue.clear()
        for future in self._started:
            future.cancel()
        if self._threads:
            self._threads.shutdown(wait=False, cancel_futures=True)
