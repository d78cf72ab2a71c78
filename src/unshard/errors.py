"""The kinds of error. Every message says what was found, where, and what to do next."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from unshard.messages import printable


class UnshardError(Exception):
    """The base of every error that unshard raises. In a job, all ranks raise the same kind with the same fields.

    The message says what was found, where, and what to do next. A field that does not apply is None or empty.

    Attributes:
        path: The file, folder or URL that the error is about, or None.
        missing: For a model that does not fit, the names that the model has and the checkpoint lacks.
        unexpected: For a model that does not fit, the names that the checkpoint has and the model lacks.
        ranks: The global ranks that failed, never came, or whose files are absent, in ascending order.
    """

    def __init__(
        self,
        *args: object,
        path: object = None,
        missing: Iterable[str] = (),
        unexpected: Iterable[str] = (),
        ranks: Iterable[int] = (),
    ) -> None:
        super().__init__(*args)
        self.path = None if path is None else str(path)
        self.missing, self.unexpected, self.ranks = list(missing), list(unexpected), sorted(set(ranks))

    @property
    def message(self) -> str:
        """The raw text of the message. `str(error)` gives it with URL credentials removed and control codes escaped."""
        return super().__str__()

    def __str__(self) -> str:
        return "\n".join(map(printable, self.message.split("\n")))


class DamageError(UnshardError):
    """The checkpoint is not what was saved: some of it is missing, cut short, altered or contradicts the rest.

    Try another copy, or an earlier step.
    """


class AmbiguityError(UnshardError):
    """The source can be read in more than one way. The message names the option that chooses."""


class MismatchError(UnshardError):
    """The source is sound, but does not fit the model, the reference or the optimizer.

    Where names do not fit, `missing` and `unexpected` list them.
    """


class UnsupportedError(UnshardError):
    """The source or the model may well be sound, but it is of a kind that unshard cannot read or write."""


class Foreign(UnsupportedError):
    """The file is of a known kind that is no PyTorch checkpoint, such as an archive or a plain pickle."""


class Unexpected(UnsupportedError):
    """A parser failed other than by one of its checks. That may be our bug, so it proves nothing about the file."""


class StorageError(UnshardError):
    """A path is absent or changed while it was read, or the disk or the store failed or refused."""


class AccessDenied(StorageError):
    """This user or these credentials may not read or write there."""


class Changed(StorageError):
    """Another process is writing or removing what was being read."""


class RankError(UnshardError):
    """A rank died, did not make the call, disagrees with the others, or raised an exception that is not unshard's.

    `ranks` says which. An exception from your own code, such as a `state_dict` method, passes through unchanged on its
    rank, and is a `RankError` on the others.
    """


class LostRank(RankError):
    """A rank's process has died or left."""


class UsageError(UnshardError):
    """An argument is wrong, or the call cannot be made at this point."""


E = TypeVar("E", bound=UnshardError)


def reworded(error: E, message: str) -> E:
    """Returns an error of the same kind and with the same fields, for adding context to a message."""
    result = copy.copy(error)
    result.args = (message,)
    return result


class Malformed(Exception):
    """A parser's check has failed. The text is a clause, to which `parsing` adds the file."""


@contextmanager
def parsing(what: object) -> Iterator[None]:
    """Turns exceptions from code that parses the file `what` into errors that name that file.

    `Malformed` becomes `DamageError`. Any other failure of the parser may be a bug, and becomes `Unexpected`.
    """
    try:
        yield
    except Malformed as error:
        raise DamageError(
            f"{what} is damaged, or is laid out in a way that unshard does not know ({str(error)[:200]}). "
            "Try another copy of it.",
            path=what,
        ) from error
    except (UnshardError, MemoryError, OSError):
        raise
    except Exception as error:
        raise Unexpected(
            f"{what} is laid out in a way that unshard does not expect ({type(error).__name__}: {str(error)[:200]}). "
            "If its own framework loads it, this is a bug in unshard; please report it.",
            path=what,
        ) from error


@contextmanager
def tolerating_errors() -> Iterator[None]:
    """Suppresses every `UnshardError` of an optional read, except `Unexpected`, which may be a bug."""
    try:
        yield
    except Unexpected:
        raise
    except UnshardError:
        pass
