"""Conversions, each contender in a new process, whose time includes its imports."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import measure

BIN = Path(sys.executable).parent
CONSOLIDATE = """
import sys, glob, os, safetensors
from torch.distributed.checkpoint._consolidate_hf_safetensors import consolidate_safetensors_files
source, dest = sys.argv[1:]
names = {name: 1 for file in glob.glob(source + "/*.safetensors") for name in safetensors.safe_open(file, "pt").keys()}
os.mkdir(dest)
consolidate_safetensors_files(source, dest, names, num_threads=2)
"""
BARE_COPY = """
import os, sys, glob, threading
from zlib_ng.zlib_ng import crc32
out, blocks, at = os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT), [], 0
for name in sorted(glob.glob(sys.argv[1] + "/*.distcp")):
    file, size = os.open(name, os.O_RDONLY), os.path.getsize(name)
    blocks += [(file, start, at + start) for start in range(0, size, 2 << 20)]
    at += size
os.posix_fallocate(out, 0, at)
def copy(queue=iter(blocks)):
    buffer = memoryview(bytearray(2 << 20))
    for file, start, to in queue:
        data = buffer[: os.preadv(file, [buffer], start)]
        crc32(data), os.pwrite(out, data, to)
helper = threading.Thread(target=copy)
helper.start(), copy(), helper.join()
"""


class Contender(NamedTuple):
    label: str
    command: list
    output: str | None = None  # what it writes
    is_model: bool = True  # whether that is compared with ours
    source: str | None = None  # another checkpoint than the row's


def ours(*options, label="unshard", output="ours.safetensors", **more):
    return Contender(label, [BIN / "unshard", "convert", "{source}", "{out}", *options], output, **more)


DCP_TO_TORCH = Contender(
    "dcp_to_torch",
    [sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", "{source}", "{out}"],
    "dcp_to_torch.pt",
)
ACCELERATE = Contender("accelerate merge-weights", [BIN / "accelerate", "merge-weights", "{source}", "{out}"], "merged")
FLOOR = Contender("bare read, CRC and write", [sys.executable, "-c", BARE_COPY, "{source}", "{out}"], "bare", False)
COPY = Contender("cp -r and sync", ["sh", "-c", 'cp -r "$0" "$1" && sync', "{source}", "{out}"], "copy", False)
ZERO_TO_FP32 = Contender(
    "zero_to_fp32.py", [sys.executable, "{source}/zero_to_fp32.py", "{source}", "{out}", "--safe_serialization"], "fp32"
)
CONSOLIDATOR = Contender(
    "consolidate_safetensors_files", [sys.executable, "-c", CONSOLIDATE, "{source}", "{out}"], "one"
)
FAST = ours("--no-sync")
MODEL_ALONE = ours(
    "--no-sync", label="unshard, 2.2 GB model alone", output="alone.safetensors", is_model=False, source="rows"
)

# Each row's checkpoint, its contenders with ours first, and whether the cache is cold.
ROWS = {
    "rows": ("rows", [FAST, DCP_TO_TORCH, ACCELERATE, FLOOR], False),
    "durable": ("rows", [ours(), COPY], False),
    "bf16": ("rows", [ours("--no-sync", "--dtype", "bfloat16"), DCP_TO_TORCH], False),
    "cold": ("rows", [FAST, DCP_TO_TORCH, FLOOR], True),
    "cold durable": ("rows", [ours(), COPY], True),
    "columns": ("columns", [FAST, DCP_TO_TORCH], False),
    "with Adam": ("with_adam", [FAST, MODEL_ALONE], False),
    "small tensors": ("small_tensors", [FAST, DCP_TO_TORCH], False),
    "ZeRO-3": ("zero3", [FAST, ZERO_TO_FP32], False),
    "sharded safetensors": ("sharded_safetensors", [FAST, CONSOLIDATOR], False),
    "1 GB tensors": ("one_huge_tensor", [FAST], False),
    "20 GB": (
        "twenty_gigabytes",
        [ours(), COPY, ours(label="unshard, 2.2 GB", output="2.safetensors", is_model=False, source="rows")],
        True,
    ),
    "start-up": (
        "tiny",
        [
            Contender("unshard inspect", [BIN / "unshard", "inspect", "{source}"]),
            Contender("unshard --help", [BIN / "unshard", "--help"]),
        ],
        False,
    ),
}


def checkpoint(folder, name):
    """Made once, and kept for later runs."""
    path = folder / name
    if not path.exists():
        measure.remove(partial := folder / "partial")
        measure.run([sys.executable, "-m", "benchmarks.checkpoints", name, partial])
        partial.rename(path)
    return path


def measure_row(folder, row, runs, peers=True):
    name, contenders, cold = ROWS[row]
    contenders = [one for one in contenders if peers or one.label.startswith(("unshard", "bare", "cp"))]
    # 20 GB takes long. The Adam row compares two short times that differ by less than their noise.
    runs = {"20 GB": 1, "with Adam": 5 * runs}.get(row, runs)
    compared = any(contender.output and contender.is_model for contender in contenders[1:])
    samples = {contender.label: [] for contender in contenders}
    sources = {checkpoint(folder, contender.source or name) for contender in contenders}
    for other in set(folder.iterdir()) - sources:  # so that there is free memory
        measure.evict(other)
    for number in range(runs):
        reference = None
        for contender in contenders:
            source, out = checkpoint(folder, contender.source or name), folder / (contender.output or "nothing")
            measure.remove(out)
            os.sync()  # so that no contender pays for another's writes
            (measure.evict if cold else measure.warm)(source)
            measure.back_free_memory()
            words = [
                str(word).replace("{source}", str(source)).replace("{out}", str(out)) for word in contender.command
            ]
            samples[contender.label].append(measure.run(words))
            if compared and number == 0 and contender is contenders[0]:
                reference = out
                continue
            if reference and contender.output and contender.is_model:
                subprocess.run([sys.executable, "-m", "benchmarks.equal", reference, out], check=True)
            measure.remove(out)
        if reference:
            measure.remove(reference)
    return {label: measure.summary(found) for label, found in samples.items()}
