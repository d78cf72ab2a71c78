"""Each command calls its verb, prints the result and returns the exit code."""

import time
from dataclasses import asdict
from typing import Any

import unshard
from unshard.cli import launch, printing
from unshard.cli.progress import progress_bar


def convert(paths: list[str], output: str | None, no_sync: bool, **options: Any) -> int:
    if output is None:
        if len(paths) != 2:
            raise unshard.UnshardError("Give SOURCE and DEST; or, for several sources, name DEST with -o.")
        paths, output = paths[:1], paths[1]
    started = time.monotonic()
    with progress_bar("Converting", shown=launch.is_leader()):
        result = launch.convert(paths, output, sync=not no_sync, **options)
    printing.conversion(result, None if options["dry_run"] else time.monotonic() - started)
    return 0


def inspect(paths: list[str], json: bool, **options: Any) -> int:
    (printing.as_json if json else printing.description)(unshard.inspect(paths, **options))
    return 0


def verify(paths: list[str], **options: Any) -> int:
    with progress_bar("Verifying"):
        result = unshard.verify(paths, **options)
    printing.verification(result)
    return int(not result.ok)


def diff(paths: list[str], json: bool, **options: Any) -> int:
    if len(paths) != 2:
        raise unshard.UnshardError("Give two checkpoints, A and B.")
    a, b = paths
    with progress_bar("Comparing"):
        result = unshard.diff(a, b, **options)
    if json:
        printing.as_json({"equal": result.equal, **asdict(result)})
    else:
        printing.comparison(result, a, b)
    return int(not result.equal)
