"""Every error says what was found, where, and what to do next."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager

from unshard.messages import in_python, printable


class UnshardError(Exception):
    """The base of every error that unshard raises."""

    def __str__(self) -> str:
        return in_python(self._for_command_line())

    def _for_command_line(self) -> str:
        return "\n".join(map(printable, super().__str__().split("\n")))


class DamageError(UnshardError):
    """The checkpoint is not what was saved: a part is missing, cut short, altered or contradicts another."""


_SURPRISES = (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError, struct.error)


@contextmanager
def parsing(what: object) -> Iterator[None]:
    """Around code that walks a file's contents, where any field may be absent or of any type."""
    try:
        yield
    except _SURPRISES as error:
        raise DamageError(
            f"{what} is damaged, or is laid out in a way that unshard does not know "
            f"({type(error).__name__}: {str(error)[:200]}). Try another copy of it."
        ) from error
