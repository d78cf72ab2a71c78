"""Turns Ctrl-C and other signals that end a command into an exception, so that temporary files are removed."""

import signal
from types import FrameType

_RETRY_SECONDS = 0.01


class Terminated(BaseException):
    """Unwinds like `KeyboardInterrupt`. Its argument is the signal's number."""


def raise_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)


def _terminate(number: int, frame: FrameType | None) -> None:
    """Raises `Terminated`, or tries again shortly if the interrupted code would swallow the exception."""
    signal.signal(number, signal.SIG_IGN)  # a second signal must not interrupt the clean-up
    if _lets_exceptions_through(frame):
        raise Terminated(number)
    signal.signal(signal.SIGALRM, lambda _, later: _terminate(number, later))
    signal.setitimer(signal.ITIMER_REAL, _RETRY_SECONDS)


def _lets_exceptions_through(frame: FrameType | None) -> bool:
    """Says whether the stack is outside any import, which may turn an exception into another, and any finalizer."""
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib") or frame.f_code.co_name == "__del__":
            return False
        frame = frame.f_back
    return True
