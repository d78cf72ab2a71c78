"""Runs a command, and turns whatever ends it into one message and an exit code."""

import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from unshard.cli.arguments import parse
from unshard.errors import UnshardError


class _Terminated(BaseException):
    """Unwinds like Ctrl-C, so that temporary files are removed."""


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(f"notice: {getattr(record, 'for_command_line', record.getMessage())}", file=sys.stderr)


def _terminate(number: int, _: object) -> NoReturn:
    signal.signal(number, signal.SIG_IGN)  # a second signal must not interrupt the clean-up
    raise _Terminated(number)


def run(arguments: Sequence[str]) -> int:
    logger, handler = logging.getLogger("unshard"), _Notices()
    logger.addHandler(handler)
    try:
        try:
            name, options = parse(list(arguments))
        except SystemExit:  # after the help
            return 0
        from unshard.cli import commands

        return int(getattr(commands, name)(**options))
    except UnshardError as error:
        print(f"error: {error._for_command_line()}", file=sys.stderr)
    except MemoryError:
        print("error: Out of memory. Pass a smaller --memory, or use a larger machine.", file=sys.stderr)
    finally:
        logger.removeHandler(handler)
    return 2


def main() -> NoReturn:
    # numpy's BLAS would start a thread per core, and nothing here multiplies large matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # nearly all that a command makes lives until its end
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:  # as under nohup
            signal.signal(number, _terminate)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except _Terminated as stop:
        print("Interrupted.", file=sys.stderr)
        code = 128 + stop.args[0]
    except BrokenPipeError:  # as in `unshard inspect ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 128 + signal.SIGPIPE
    gc.freeze()  # spares the exit a walk over the whole catalog
    sys.exit(code)
