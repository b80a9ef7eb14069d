"""The thread that runs an engine's passes for asyncio tasks."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from .. import _native


class Worker:
    """Steps while any task waits, and wakes only the tasks whose requests have output."""

    def __init__(self, engine: _native.Engine) -> None:
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "tokendraw-engine")
        self._lock = threading.Lock()
        # By request id. A step is under way or due exactly while this is not empty.
        self._waiting: dict[int, Future[None]] = {}

    def output_of(self, handle: _native.RequestHandle, clock: Callable[[], float]) -> Future[None]:
        """Done once the request has output. Cancelling it has no effect."""
        with self._lock:
            if handle.id not in self._waiting:
                if not self._waiting:
                    self._thread.submit(self._step, clock)
                self._waiting[handle.id] = Future()
                self._waiting[handle.id].set_running_or_notify_cancel()
                self._engine.watch(handle)
            return self._waiting[handle.id]

    def _step(self, clock: Callable[[], float]) -> None:
        try:
            woken = self._engine.step_watched(clock)
            with self._lock:
                for request in filter(self._waiting.__contains__, woken):
                    self._waiting.pop(request).set_result(None)
                # One step at a time, so that the thread stops when the interpreter exits.
                if self._waiting:
                    self._thread.submit(self._step, clock)
        except BaseException as error:
            with self._lock:
                while self._waiting:
                    self._waiting.popitem()[1].set_exception(error)
