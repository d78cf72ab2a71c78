"""Conversions, each contender in a new process, whose time includes its imports."""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks import FLOORS, MODEL_BYTES, PEER_RUNS, measure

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
import os, sys, glob, mmap, threading
from zlib_ng.zlib_ng import crc32
out, blocks, at = os.open(sys.argv[2], os.O_WRONLY | os.O_CREAT), [], 0
steps = sorted(glob.glob(sys.argv[1] + "/step-*")) or [sys.argv[1]]  # all are read, and one is written
for name in sorted(glob.glob("**/*.*", root_dir=steps[0], recursive=True)):
    files, size = [os.open(f"{step}/{name}", os.O_RDONLY) for step in steps], os.path.getsize(f"{steps[0]}/{name}")
    blocks += [(files, start, at + start) for start in range(0, size, 2 << 20)]
    at += size
os.posix_fallocate(out, 0, at)
def copy(queue=iter(blocks)):
    buffer = memoryview(mmap.mmap(-1, 2 << 20, mmap.MAP_PRIVATE))  # some processors copy slowly to an unaligned one
    for files, start, to in queue:
        for file in files:
            crc32(data := buffer[: os.preadv(file, [buffer], start)])
        os.pwrite(out, data, to)
        if syncs and (to >> 21) % 8 == 7:  # starts the disk, so that the fsync finds little left to do
            os.posix_fadvise(out, max(to - (16 << 20), 0), 16 << 20, os.POSIX_FADV_DONTNEED)
helper, syncs = threading.Thread(target=copy), "--sync" in sys.argv
helper.start(), copy(), helper.join()
syncs and os.fsync(out)
"""
BARE_CHUNKS = """
import os, sys, glob
from zlib_ng.zlib_ng import crc32
with open(sys.argv[1] + "/.metadata", "rb") as metadata:
    while metadata.read(1 << 20):
        pass
for name in glob.glob(sys.argv[1] + "/*.distcp"):
    file, size = os.open(name, os.O_RDONLY), os.path.getsize(name) // 3300  # a third of the chunks are the model's
    for number in range(1100):
        crc32(os.pread(file, size, number * size))
    os.close(file)
"""
READ_METADATA = "import sys, torch.distributed.checkpoint as dcp; dcp.FileSystemReader(sys.argv[1]).read_metadata()"


class Contender(NamedTuple):
    label: str
    command: list
    output: str | None = None  # what it writes
    is_model: bool = True  # whether that is compared with ours
    source: str | None = None  # another checkpoint than the row's

    @property
    def is_peer(self):
        return not self.label.startswith(("unshard", *FLOORS))


def ours(*options, label="unshard", output="ours.safetensors", **more):
    return Contender(label, [BIN / "unshard", "convert", "{source}", "{out}", *options], output, **more)


def quantizers(method):
    """For MXFP4, the script rounds a tie otherwise."""
    script = [sys.executable, "-m", "benchmarks.quantize", method, "{source}", "{out}"]
    peer = Contender("a script in torch", script, "script.safetensors", is_model=method == "fp8")
    return [ours("--no-sync", "--quantize", method, output="quantized"), peer]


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
INSPECT = Contender("unshard inspect", [BIN / "unshard", "inspect", "{source}"])
CHUNK_FLOOR = Contender("bare read and CRC of each chunk", [sys.executable, "-c", BARE_CHUNKS, "{source}"])
TORCH_METADATA = Contender("torch's read_metadata alone", [sys.executable, "-c", READ_METADATA, "{source}"])
ONE_RANKS_LOAD = Contender(
    "unshard load, one rank with torch", [sys.executable, "-m", "benchmarks.large_load", "{source}", "1024"]
)
FAST = ours("--no-sync")
AVERAGE = Contender(
    "unshard", [BIN / "unshard", "average", "{source}", "--last", "5", "-o", "{out}"], "mean.safetensors"
)
FIVE_FLOOR = FLOOR._replace(label="bare read and CRC of five, write of one")
DURABLE_AVERAGE = [AVERAGE, FIVE_FLOOR._replace(command=[*FLOOR.command, "--sync"])]
MODEL_ALONE = ours(
    "--no-sync", label="unshard, 2.2 GB model alone", output="alone.safetensors", is_model=False, source="rows"
)

# Each row's checkpoint, its contenders with ours first, and whether the cache is cold.
ROWS = {
    "cold durable": ("rows", [ours(), COPY, DCP_TO_TORCH, ACCELERATE], True),
    "durable": ("rows", [ours(), COPY], False),
    "rows": ("rows", [FAST, DCP_TO_TORCH, FLOOR], False),
    "bf16": ("rows", [ours("--no-sync", "--dtype", "bfloat16"), FLOOR], False),
    "columns": ("columns", [FAST, DCP_TO_TORCH, FLOOR], False),
    "with Adam": ("with_adam", [FAST, MODEL_ALONE], False),
    "small tensors": ("small_tensors", [FAST, DCP_TO_TORCH, FLOOR], False),
    "ZeRO-3": ("zero3", [FAST, ZERO_TO_FP32, FLOOR], False),
    "sharded safetensors": ("sharded_safetensors", [FAST, CONSOLIDATOR, FLOOR], False),
    "cold durable average": ("five_steps", DURABLE_AVERAGE, True),
    "durable average": ("five_steps", DURABLE_AVERAGE, False),
    "average": ("five_steps", [AVERAGE._replace(command=[*AVERAGE.command, "--no-sync"]), FIVE_FLOOR], False),
    "torchtitan": (
        "torchtitan",
        [
            ours("--no-sync", output="exported"),
            ours("--no-sync", label="unshard, its own layout", is_model=False),
            Contender("its adapter", [sys.executable, "-m", "benchmarks.torchtitan", "{source}", "{out}"], "adapted"),
        ],
        False,
    ),
    "fp8": ("plain_llama", quantizers("fp8"), False),
    "mxfp4": ("plain_gpt_oss", quantizers("mxfp4"), False),
    "1 GB tensors": ("one_huge_tensor", [FAST, FLOOR], False),
    "20 GB": ("twenty_gigabytes", [ours(), COPY], True),
    "start-up": (
        "tiny",
        [
            INSPECT,
            Contender("unshard --help", [BIN / "unshard", "--help"]),
            Contender("bare Python", [sys.executable, "-c", ""]),
        ],
        False,
    ),
    "128 ranks": ("ranks_128", [FAST, TORCH_METADATA, CHUNK_FLOOR], False),
    "1,024 ranks": ("ranks_1024", [FAST, INSPECT, ONE_RANKS_LOAD, CHUNK_FLOOR], False),
}
NOT_KEPT = ("with Adam", "average", "20 GB")  # the last rows of checkpoints that together would take 37 GB more


def checkpoint(folder, name):
    """Made once, and kept for later runs."""
    path = folder / name
    if not path.exists():
        measure.remove(partial := folder / "partial")
        ranks = name.removeprefix("ranks_")
        maker = ["benchmarks.large_checkpoint", ranks] if ranks.isdigit() else ["benchmarks.checkpoints", name]
        measure.run([sys.executable, "-m", *maker, partial])
        partial.rename(path)
    return path


def measure_row(folder, row, runs, peers=True):
    name, contenders, cold = ROWS[row]
    contenders = [one for one in contenders if peers or not one.is_peer]
    # Two rows take long. The Adam row compares two short times that differ by less than their noise.
    runs = {"20 GB": 1, "1,024 ranks": 1, "with Adam": 3 * runs}.get(row, runs)
    compared = any(contender.output and contender.is_model for contender in contenders[1:])
    samples = {contender.label: [] for contender in contenders}
    sources = {checkpoint(folder, contender.source or name) for contender in contenders}
    for other in set(folder.iterdir()) - sources:  # so that there is free memory
        measure.evict(other)
    for number in range(runs):
        reference = None
        for contender in contenders:
            if contender.is_peer and number >= PEER_RUNS:
                continue
            source, out = checkpoint(folder, contender.source or name), folder / (contender.output or "nothing")
            measure.remove(out)
            os.sync()  # so that no contender pays for another's writes
            (measure.evict if cold else measure.warm)(source)
            # The output, the source where it is cold, and a peer's own copy.
            size = measure.size(source)
            measure.back_free_memory(min(size, MODEL_BYTES) * (1 + contender.is_peer) + cold * size)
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
    if row in NOT_KEPT:
        measure.remove(folder / name)
    return {label: measure.summary(found) for label, found in samples.items()}
