"""The metadata of a large job, simulated in one process: `python -m benchmarks.large_job FOLDER RANKS` prints JSON.

The job has 1,000 tensors, of which each rank holds one row. Its files are real, and far more than may be open at once.
"""

import json
import pickle
import resource
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy

import unshard
from unshard.catalog import Box, Catalog, Held, Info, Origin, Piece, Tensor
from unshard.catalog.coverage import Prover
from unshard.catalog.dtypes import DTYPES
from unshard.collector import collector_paused
from unshard.edits.options import Edits
from unshard.edits.pipeline import assembled
from unshard.engine import Budget, Reader, write_files
from unshard.formats.writers.sharded import Plan
from unshard.storage import Storage

TENSORS, WIDTH = 1000, 16
NAMES = [f"layers.{number}.weight" for number in range(TENSORS)]


def part_of(rank, ranks):
    box, dtype = Box((rank, 0), (1, WIDTH)), DTYPES["float32"]
    model = {name: Tensor((ranks, WIDTH), dtype, [Piece(box, Held(rank, key))]) for key, name in enumerate(NAMES)}
    return Catalog(Info("running job", ranks), model, plain=True, origin=Origin(f"rank {rank}"))


def main(path, ranks):
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    seconds = {}

    @contextmanager
    def timed(label):
        started = time.perf_counter()
        yield
        seconds[label] = time.perf_counter() - started

    messages = [pickle.dumps(part_of(rank, ranks)) for rank in range(ranks)]
    with timed("save: rank 0 merges and plans"), collector_paused():
        catalog, prover = assembled(list(map(pickle.loads, messages)), Edits()), Prover()
        for name, tensor in catalog.tensors():
            prover.prove(name, tensor)
        plan = Plan(catalog, lambda tensor: [(p.source.rank, p.box, tensor.alone(p)) for p in tensor.pieces])
        messages = [pickle.dumps(plan.files[rank]) for rank in range(ranks)]
    folder, checksums = Storage().locate(path), {}
    for message in messages:
        with timed("save: any other rank"):
            reader = Reader(Budget.of(), lambda held, _, out: out.fill(held.rank * TENSORS + held.key))
            checksums |= write_files(
                pickle.loads(message), lambda name, n: (folder / name).create(n, sync=False), reader
            )
    with timed("save: rank 0 writes the manifest"):
        (folder / "unshard.json").write(plan.manifest(checksums), sync=False)
    del catalog, plan, messages, checksums

    with timed("load: a rank opens and reads its slices"):
        checkpoint = unshard.open(path)
        rows = [checkpoint.model[name][ranks - 1].numpy() for name in NAMES]
    assert [int(row.view("u4")[0]) for row in rows] == [(ranks - 1) * TENSORS + key for key in range(TENSORS)]
    del checkpoint
    with timed("convert"):
        unshard.convert(path, path / "plain.safetensors", sync=False)
    last = unshard.open(path / "plain.safetensors").model[NAMES[-1]].numpy().view("u4")[:, 0]
    assert (last == numpy.arange(1, ranks + 1) * TENSORS - 1).all()
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
