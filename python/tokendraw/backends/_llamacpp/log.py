"""llama.cpp's log, of which a process has one.

llama-cpp-python's own callback has the levels out of order, so it prints warnings and hides errors.
"""

import functools
import logging
import sys
import threading
from typing import Any

_LEVELS = {1: logging.DEBUG, 2: logging.INFO, 3: logging.WARNING, 4: logging.ERROR}
_CONTINUED = 5


class Log(threading.local):
    """Prints what the level of llama-cpp-python's logger asks for, and keeps a thread's errors."""

    def __init__(self) -> None:
        self._level, self._errors = logging.DEBUG, ""

    def write(self, level: int, data: bytes, _: Any) -> None:
        text = data.decode(errors="replace")
        if level != _CONTINUED:
            self._level = _LEVELS.get(level, logging.INFO)
        if self._level == logging.ERROR:
            self._errors = (self._errors + text)[-1000:]
        if self._level >= (logging.getLogger("llama-cpp-python").level or logging.ERROR):
            print(text, end="", file=sys.stderr, flush=True)

    def take_errors(self) -> str:
        """The errors since the last call, on one line."""
        errors, self._errors = self._errors, ""
        return " ".join(errors.split()) or "it gave no reason"


@functools.cache
def installed_log(api: Any) -> tuple[Log, Any]:
    """Also returns the C callback, so that the cache keeps it alive."""
    log = Log()
    callback = api.llama_log_callback(log.write)
    api.llama_log_set(callback, None)
    return log, callback
