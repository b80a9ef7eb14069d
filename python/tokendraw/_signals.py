"""Telling a signal handler's exception from that of the callback in which it happened to run."""

import signal
import traceback
from types import FrameType, TracebackType


def is_from_handler(trace: TracebackType | None) -> bool:
    """Whether one of these frames is a signal handler's."""
    handlers = map(signal.getsignal, signal.valid_signals())
    installed = {getattr(handler, "__code__", None) for handler in handlers if callable(handler)}
    return any(
        frame.f_code in installed or _was_given_its_caller(frame)
        for frame, _ in traceback.walk_tb(trace)
    )


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler is given the frame that it interrupts, even if it is wrapped or since removed."""
    for value in frame.f_locals.values():
        for argument in value[:4] if type(value) is tuple else (value,):
            if argument is frame.f_back is not None:
                return True
    return False
