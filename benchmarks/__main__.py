"""Measures unshard, its peers and the machine's floor, and rewrites the docs' figures. Needs Linux and 55 GB."""

import argparse
import compileall
import json
import os
import platform
import re
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmarks import RESULTS, files, measure, object_store, report

ROWS = [*files.ROWS, "live", "Trainer", "large save", "S3"]
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all: {', '.join(ROWS)}")
parser.add_argument("--runs", type=int, default=3)
parser.add_argument(
    "--folder", type=Path, default=Path(".bench"), help="for the checkpoints, of which the smaller are kept"
)
parser.add_argument("--quick", action="store_true", help="no peers, and nothing is recorded")
arguments = parser.parse_args()
if unknown := set(arguments.rows) - set(ROWS):
    parser.error(f"unknown rows: {sorted(unknown)}")


def machine():
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    packages = ", ".join(
        f"{name} {version(name)}" for name in ("torch", "accelerate", "deepspeed", "torch-checkpointing")
    )
    return (
        f"{len(os.sched_getaffinity(0))} cores of an {processor[1] if processor else platform.machine()}, "
        f"{memory:.0f} GiB of memory; Python {platform.python_version()}, {packages}."
    )


def printed_by(module, *words):
    return json.loads(subprocess.check_output([sys.executable, "-m", f"benchmarks.{module}", *map(str, words)]))


def measured(row, scratch):
    """Returns the table's rows, of which some programs give several."""
    if row in files.ROWS:
        return {row: files.measure_row(folder, row, arguments.runs, not arguments.quick)}
    measure.evict(folder)
    if row == "live":
        measure.run([sys.executable, "-m", "benchmarks.live", scratch, arguments.runs])
        return json.loads((scratch / "live.json").read_text())
    if row == "Trainer":
        return printed_by("trainer", scratch, arguments.runs)
    if row == "large save":
        simulated = printed_by("large_save", scratch / "model") | printed_by("large_save", scratch / "all", "--adam")
        simulated |= printed_by("large_save", scratch / "like", "--like")
        return simulated | printed_by("large_job", scratch)
    if not object_store.is_available():
        print("S3 is not measured: it needs s3fs, and SeaweedFS's `weed` on PATH.")
        return {}
    return printed_by("object_store", files.checkpoint(folder, "rows"))


folder = arguments.folder.resolve()
folder.mkdir(exist_ok=True)
os.environ["DS_ACCELERATOR"] = "cpu"
compileall.compile_dir(Path(find_spec("unshard").origin).parent, quiet=1)  # as an installation does
results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"rows": {}, "machines": {}}
for row in arguments.rows or ROWS:
    started, scratch = time.monotonic(), folder / "scratch"
    measure.remove(scratch)
    found = measured(row, scratch)
    measure.remove(scratch)
    print(*report.table(found).splitlines()[2:], f"{row} took {time.monotonic() - started:.0f} s", sep="\n", flush=True)
    if not arguments.quick:
        results["rows"] |= found
        results["machines"] |= dict.fromkeys(found, machine())
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
if not arguments.quick:
    report.main()
