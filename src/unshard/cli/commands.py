"""Each command calls its verb, prints the result and returns the exit code."""

import time
from dataclasses import asdict
from typing import Any

import unshard
from unshard.api.listing import list_checkpoints
from unshard.cli import launch, printing
from unshard.cli.progress import progress_bar
from unshard.storage import Storage, files_closed


def convert(paths: list[str], output: str | None, **options: Any) -> int:
    if output is None:
        if len(paths) != 2:
            raise unshard.UsageError("Give SOURCE and DEST; or, for several sources, name DEST with -o.")
        paths, output = paths[:1], paths[1]
    started = time.monotonic()
    with progress_bar("Converting", shown=launch.is_leader()):
        result = launch.convert(paths, output, **options)
    printing.conversion(result, None if options.get("dry_run") else time.monotonic() - started)
    return 0


def average(paths: list[str], output: str | None, **options: Any) -> int:
    if output is None:
        raise unshard.UsageError("Name DEST with -o.")
    if launch.is_leader():  # under torchrun, the others would write the same files
        started = time.monotonic()
        with progress_bar("Averaging"):
            result = unshard.average(paths, output, **options)
        printing.conversion(result, None if options.get("dry_run") else time.monotonic() - started)
    return 0


def inspect(paths: list[str], json: bool, **options: Any) -> int:
    (printing.as_json if json else printing.description)(unshard.inspect(paths, **options))
    return 0


@files_closed()
def list_run(paths: list[str], json: bool) -> int:
    if len(paths) != 1:
        raise unshard.UsageError("Give one folder, which holds the run's checkpoints.")
    checkpoints = list_checkpoints(paths[0], Storage(), must_exist=True)
    if json:
        printing.as_json([asdict(checkpoint) for checkpoint in checkpoints])
    else:
        printing.run(checkpoints, paths[0])
    return 0


def verify(paths: list[str], json: bool, **options: Any) -> int:
    with progress_bar("Verifying"):
        result = unshard.verify(paths, **options)
    if json:
        fields = ("path", "step", "ok", "problems", "non_finite", "unchecked")
        printing.as_json([{name: getattr(each, name) for name in fields} for each in result.checkpoints or [result]])
    else:
        printing.verification(result)
    return int(not result.ok)


def diff(paths: list[str], json: bool, **options: Any) -> int:
    if len(paths) != 2:
        raise unshard.UsageError("Give two checkpoints, A and B.")
    a, b = paths
    with progress_bar("Comparing"):
        result = unshard.diff(a, b, **options)
    if json:
        printing.as_json({"equal": result.equal, **asdict(result)})
    else:
        printing.comparison(result, a, b)
    return int(not result.equal)
