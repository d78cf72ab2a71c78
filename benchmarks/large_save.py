"""Rank 0's work in a large job's `save`, simulated in one process: `python -m benchmarks.large_save FOLDER`.

It prints its row as JSON. Every rank has one row of each tensor. Messages are pickled and unpickled, but not sent.
"""

import argparse
import json
import pickle
import resource
import time
from array import array
from collections import Counter
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace

from zlib_ng.zlib_ng import crc32

from benchmarks import measure
from benchmarks.large_checkpoint import TENSORS, WIDTH, names_of
from unshard.catalog import Box, Catalog, Held, OptimizerState, Origin, Piece, Skeleton, Tensor
from unshard.catalog.catalog import RUNNING_JOB
from unshard.catalog.collector import collector_paused
from unshard.catalog.dtypes import DTYPES
from unshard.edits.settings import Edits
from unshard.engine import Budget, Reader, write_files
from unshard.formats.sharded.places import WrittenShare
from unshard.formats.sharded.writer import ShardFiles
from unshard.info import Info
from unshard.live.job.catalog import Merger
from unshard.live.job.description import Description
from unshard.live.job.packing import pack
from unshard.live.saving import sharded
from unshard.live.saving.reuse import Assignment, PlanReuse
from unshard.options import Options
from unshard.storage import Storage

RANKS = 1024
FIRST, LATER, FLOOR = "unshard, the first time", "unshard, after that", "bare CRC and write of the manifest"


class Memory:
    """In place of the ranks' memory, and of their team. The rows count up from tensor to tensor."""

    def __init__(self, ranks):
        self.team = SimpleNamespace(ranks=range(ranks), exchange=self._exchange, gather=self._gather)
        self.views, self.mixed_sizes, self.last_checksums = {}, frozenset(), {}

    def lend(self, held):
        return None

    def buffer(self, size):
        return None

    def read(self, transfers):
        for (held, *_), out in transfers:
            out.view("f4").fill(held.key * len(self.team.ranks) + held.rank)

    def checksums(self, keys):
        self.last_checksums = dict.fromkeys(keys, 0)
        return self.last_checksums

    def _gather(self, work):
        return list(map(pickle.loads, [pickle.dumps(work())] * len(self.team.ranks)))

    def _exchange(self, work, answer):
        return answer(self._gather(work))[0]


def _row(rank):
    return Box((rank, 0), (1, WIDTH))


def description_of(rank, ranks, names, adam, first_key=0):
    keys, row = count(first_key), _row(rank)

    def held(shape=(ranks, WIDTH), box=row):
        return Tensor(shape, DTYPES["float32"], [Piece(box, Held(rank, next(keys)))])

    def whole(*shape):
        return held(shape, Box.whole(shape))

    model = {name: held() for name in names}
    part = Catalog(Info(RUNNING_JOB, ranks), model, per_rank=[{}], plain=True, origin=Origin(f"rank {rank}"))
    part.rng = [{"torch": whole(1264), "python": (3, whole(1250), None), "numpy": ("MT19937", whole(1248), 0, 0, 0.0)}]
    if adam:
        state = {name: {"step": whole(), "exp_avg": held(), "exp_avg_sq": held()} for name in names}
        part.optimizers = [OptimizerState(state, [{"lr": 0.1, "betas": (0.9, 0.99), "params": names}], ordered=True)]
    return Description([part], 1, False, set(), (f"node {rank // 8}", ""), [frozenset()])


@collector_paused()
def save(path, ranks, tensors=TENSORS, adam=False, with_files=False, like=False):
    """Returns rank 0's processor seconds."""
    seconds, memory, names, folder = Counter(), Memory(ranks), names_of(tensors), Storage().locate(path)

    @contextmanager
    def timed(label):
        started = time.process_time()
        yield
        seconds[label] += time.process_time() - started

    own = description_of(0, ranks, names, adam)
    reuse = PlanReuse(memory, Options(), own)
    packed, messages = pack(own), []
    for rank in range(ranks):  # they differ in their boxes, their labels and their generators
        shares = [tuple((_row(rank) if box == _row(0) else box, step) for box, step in one) for one in packed.shares]
        rest = pack(description_of(rank, ranks, [], False, packed.first_keys[-1] + 1)).description
        messages.append(pickle.dumps(packed._replace(description=rest, shares=shares)))
    with timed(FIRST):
        reuse.recall()
        merger = Merger(lambda: Edits(reference=Skeleton(dict.fromkeys(names, (ranks, WIDTH))) if like else None))
        compared = merger.merge(list(map(pickle.loads, messages)))
        messages = list(map(pickle.dumps, compared))
    messages = [pickle.dumps(memory.checksums(keys)) for keys in compared]
    with timed(FIRST):
        plan, clients = sharded.plan(merger.choose_replicas(list(map(pickle.loads, messages))).catalog, ranks, None)
        messages = list(map(pickle.dumps, plan.shares))
        reuse.remember(Assignment(plan, plan.shares[0], clients), [])

    shares = map(pickle.loads, messages)
    written = [pickle.dumps(_write(share, folder, memory) if with_files else _pretend(share)) for share in shares]
    with timed(FIRST):
        (folder / "unshard.json").write(plan.manifest(list(map(pickle.loads, written))), sync=False)
    with timed(LATER):
        plan = PlanReuse(memory, Options(), own).recall().plan
        (folder / "unshard.json").write(plan.manifest(list(map(pickle.loads, written))), sync=False)
    manifest = (path / "unshard.json").read_bytes()
    with timed(FLOOR):
        crc32(manifest)
        (path / "unshard.json").write_bytes(manifest)
    return seconds


def _write(share, folder, memory):
    own, reader = ShardFiles(share), Reader(Budget.of(), memory)
    return own.written(write_files(own.files, lambda name, size: (folder / name).create(size, sync=False), reader))


def _pretend(share):
    """Returns a report of the usual size, which spares the time of all ranks but rank 0."""
    starts = range(100_000, 100_000 + 64 * len(share.pieces), 64)
    file = {"name": share.file_name(0, is_weight=True), "size": starts.stop, "rank": share.rank, "header": [0, "0" * 8]}
    spelled = (form * len(starts) % tuple(starts) for form in (b"%d,", b'"%08x",'))
    return WrittenShare([file], array("I", [0] * len(starts)), *spelled)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.large_save", description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--adam", action="store_true")
    parser.add_argument("--like", action="store_true")
    arguments = parser.parse_args()
    seconds = save(arguments.path, RANKS, adam=arguments.adam, like=arguments.like)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    found = {label: measure.summary([(one, peak if label == FIRST else None)]) for label, one in seconds.items()}
    print(json.dumps({"save at 1,024 ranks" + ", Adam" * arguments.adam + ", like=" * arguments.like: found}))
