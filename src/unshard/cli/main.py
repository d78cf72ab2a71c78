"""Runs a command, and turns whatever ends it into one message and an exit code."""

import gc
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from unshard.cli import commands
from unshard.cli.arguments import parse
from unshard.cli.signals import Terminated, raise_on_signals
from unshard.errors import UnshardError
from unshard.messages import notices_printed_by
from unshard.options import spelled_as_flags


def _print_notice(message: str) -> None:
    print(f"notice: {message}", file=sys.stderr)


def run(arguments: Sequence[str]) -> int:
    """Runs the command that the arguments name, and returns its exit code, which is 2 after an error."""
    try:
        try:
            name, options = parse(list(arguments))
        except SystemExit:  # after the help
            return 0
        with spelled_as_flags(), notices_printed_by(_print_notice):
            return int(getattr(commands, "list_run" if name == "list" else name)(**options))
    except UnshardError as error:
        print(f"error: {error}", file=sys.stderr)
    except MemoryError:
        print("error: Out of memory. Pass a smaller --memory, or use a larger machine.", file=sys.stderr)
    return 2


def _silence_output() -> None:
    """Points stdout and stderr at the null device. Python flushes both at its exit, and would fail again."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def main() -> NoReturn:
    """Sets up the process, runs the command in `sys.argv`, and exits with its code."""
    # numpy's BLAS would start a thread per core, and nothing here multiplies large matrices.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(200_000)  # nearly all that a command makes lives until its end
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed, and the next file to be opened would get its number
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
        getattr(sys, name).reconfigure(errors="backslashreplace")
    try:
        raise_on_signals()
        code = run(sys.argv[1:])
        sys.stdout.flush()
    except Terminated as stop:
        print("Interrupted.", file=sys.stderr)
        code = 128 + stop.args[0]
    except BrokenPipeError:  # as in `unshard inspect ... | head`
        _silence_output()
        code = 128 + signal.SIGPIPE
    except OSError as error:  # a full disk behind stdout or stderr. Python's own exit code, 1, would mean damage.
        with suppress(OSError):
            print(f"error: Cannot print to stdout or stderr: {error}.", file=sys.stderr, flush=True)
        _silence_output()
        code = 2
    signal.setitimer(signal.ITIMER_REAL, 0)  # a signal that is still put off has come too late
    gc.freeze()  # spares the exit a walk over the whole catalog
    sys.exit(code)
