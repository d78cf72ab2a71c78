"""Flips a bit in, cuts short and removes each file of a checkpoint. The result must be exact, or refused by a check."""

import random
import shutil
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import unshard
from unshard.errors import Unexpected


@contextmanager
def only_deliberate_errors():
    """Fails if a parser trips over its input instead of checking it, even where the error is put aside for later."""
    made = []

    def note(error, *args, **fields):
        unshard.UnshardError.__init__(error, *args, **fields)
        made.append(error)

    try:
        with mock.patch.object(Unexpected, "__init__", note):
            yield
    finally:
        if made:
            raise AssertionError(f"No check caught this: {made[0]}") from made[0]


def _result(source, scratch, part, options):
    unshard.convert(source, scratch, part=part, overwrite=True, sync=False, **options)
    checkpoint = unshard.open(scratch)
    return {
        name: (t.dtype, t.shape, t.numpy().tobytes()) for name, t in (checkpoint.model | checkpoint.optimizer).items()
    }


def _damaged(data, generator, flips):
    yield "removed", None
    for length in {0, len(data) // 2, len(data) - 1}:
        yield "cut", data[:length]
    for _ in range(flips if data else 0):
        flipped = bytearray(data)
        flipped[generator.randrange(len(data))] ^= 1 << generator.randrange(8)
        yield "flipped", bytes(flipped)


def sweep(source, scratch, *, flips=25, part="model", **options):
    """Counts of (file's name, damage, outcome), where the outcome is exact, refused or wrong."""
    copy, out = scratch / "copy" / source.name, scratch / "out.safetensors"
    shutil.rmtree(copy.parent, ignore_errors=True)
    copy.parent.mkdir()
    (shutil.copytree if source.is_dir() else shutil.copyfile)(
        source, copy, **({"copy_function": shutil.copyfile} if source.is_dir() else {})
    )
    want, counts, generator = _result(copy, out, part, options), Counter(), random.Random(0)
    for path in sorted(path for path in copy.parent.rglob("*") if path.is_file()):
        original = path.read_bytes()
        for damage, data in _damaged(original, generator, flips):
            path.unlink() if data is None else path.write_bytes(data)
            try:
                with only_deliberate_errors():
                    outcome = "exact" if _result(copy, out, part, options) == want else "wrong"
            except unshard.UnshardError:
                outcome = "refused"
            counts[path.name, damage, outcome] += 1
        path.write_bytes(original)
    return counts


def totals(counts):
    return dict(Counter(outcome for *_, outcome in counts.elements()))


def wrong_results(counts):
    return {(name, damage) for name, damage, outcome in counts if outcome == "wrong"}


def unnoticed(source, scratch, record_property, **options):
    """The damage that gave a wrong model, for a framework's checkpoint."""
    counts = sweep(source, scratch, flips=10, **options)
    record_property("damage", totals(counts))
    assert "refused" in totals(counts)
    return wrong_results(counts)
