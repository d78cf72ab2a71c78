"""Measures unshard, its peers and the machine's floor, and rewrites the docs' figures. Needs Linux and 65 GB."""

import argparse
import compileall
import json
import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

from benchmarks import RESULTS, files, measure, report

ROWS = [*files.ROWS, "live", "large job"]
parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("rows", nargs="*", metavar="ROW", help=f"by default all: {', '.join(ROWS)}")
parser.add_argument("--runs", type=int, default=5)
parser.add_argument("--folder", type=Path, default=Path(".bench"), help="for the checkpoints, which are kept")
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


folder = arguments.folder.resolve()
folder.mkdir(exist_ok=True)
os.environ["DS_ACCELERATOR"] = "cpu"
compileall.compile_dir(Path(find_spec("unshard").origin).parent, quiet=1)  # as an installation does
results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {"rows": {}, "large job": {}}
for row in arguments.rows or ROWS:
    scratch, found = folder / "scratch", {}
    if row == "live":
        measure.evict(folder)
        scratch.mkdir(exist_ok=True)
        measure.run([sys.executable, "-m", "benchmarks.live", scratch, arguments.runs])
        found = json.loads((scratch / "live.json").read_text())
    elif row == "large job":
        for ranks in (64, 256, 1024):
            command = [sys.executable, "-m", "benchmarks.large_job", scratch / str(ranks), str(ranks)]
            measure.back_free_memory()
            results[row][str(ranks)] = json.loads(subprocess.check_output(command))
        print(report.growth(results[row]))
    else:
        found = {row: files.measure_row(folder, row, arguments.runs, not arguments.quick)}
    measure.remove(scratch)
    for name, contenders in found.items():
        print(
            f"{name}: "
            + "; ".join(f"{k} {v['seconds']:.2f} s, {v['bytes'] / 1e6:.0f} MB" for k, v in contenders.items()),
            flush=True,
        )
    results["rows"] |= found
    if not arguments.quick:
        RESULTS.write_text(json.dumps(results | {"machine": machine()}, indent=1) + "\n")
if not arguments.quick:
    report.main()
