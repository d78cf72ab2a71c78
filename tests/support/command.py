"""Runs the `unshard` command in this process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from unshard.cli.main import run


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def command(*arguments):
    out, err = io.StringIO(), io.StringIO()
    with redirect_stdout(out), redirect_stderr(err):
        code = run([str(argument) for argument in arguments])
    return Outcome(code, out.getvalue(), err.getvalue())
