"""As many threads as a large machine would give the engine, with blocks so small that all of them get some."""

import threading
from contextlib import contextmanager
from unittest.mock import patch

from unshard.engine import Budget, Reader

THREADS = 16


@contextmanager
def many_threads(block=8192):
    """Fails unless most of them have read something."""
    of, fill, seen = Budget.of, Reader.fill, set()

    def budget(*arguments, **options):
        return of(*arguments, **options)._replace(threads=THREADS, cores=THREADS, block=block, large_block=block)

    with (
        patch.object(Budget, "of", budget),
        patch.object(Reader, "threads_for", lambda *_: THREADS),
        patch.object(Reader, "fill", lambda *call: (seen.add(threading.get_ident()), fill(*call))),
    ):
        yield
    assert len(seen) > THREADS // 2
