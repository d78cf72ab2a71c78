"""Reading DCP's metadata in bulk gives what Python's unpickler gives with torch's classes."""

import os
import pickle
import random
import tracemalloc
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import BytesStorageMetadata, ChunkStorageMetadata, Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.state_dict import get_state_dict

import unshard
from benchmarks.large_checkpoint import write_dcp
from tests.support.folders import DATA
from tests.support.layouts import start
from tests.support.ranks import run_ranks
from unshard.catalog import LazyPieces
from unshard.containers import pickle_runs
from unshard.containers.unpickle import unpickle
from unshard.formats.base import Request
from unshard.formats.dcp import metadata as dcp_metadata
from unshard.formats.dcp.bulk import Boxes, unpickle_in_bulk, unpickle_metadata
from unshard.formats.dcp.places import Places
from unshard.storage import Storage

KEYS = ["w", "layers.0.weight", "größe", "k" * 148, "k" * 300]
NUMBERS = [0, 1, 40, 148, 255, 256, 65535, 65536, 2**31 - 1, 2**31, 2**39 - 1, 2**39, 2**50]


def varied(seed, ranks, tensors):
    """Has every spelling of a number, a shape and a key. As in a job, each rank's places arrive in a pickle."""
    draw = random.Random(seed)
    keys = {f"{draw.choice(KEYS)}.{number}": draw.randrange(6) for number in range(tensors)}
    entries = {key: TensorStorageMetadata(TensorProperties(torch.float32), torch.Size(()), []) for key in keys}
    places = {MetadataIndex("step"): _StorageInfo("__0_0.distcp", 0, 1)}
    for rank in range(ranks):
        files, own = [f"__{rank}_{thread}.distcp" for thread in range(2)], {}
        for key, dims in keys.items():
            for _ in range(draw.choice([0, 1, 1, 3])):
                offsets, sizes = (torch.Size(draw.choices(NUMBERS, k=dims)) for _ in range(2))
                entries[key].chunks.append(ChunkStorageMetadata(offsets, sizes))
                index = MetadataIndex(key, offsets, draw.choice([None, rank]))
                own[index] = _StorageInfo(draw.choice(files), *draw.choices(NUMBERS, k=2))
        places |= pickle.loads(pickle.dumps(own))
    return Metadata(entries | {"step": BytesStorageMetadata()}, {key: (key,) for key in keys}, places)


def opened(data):
    Path(".metadata").write_bytes(data)
    return Storage().locate(".metadata").open()


def by_torch(data):
    metadata = pickle.loads(data)
    entries = metadata.state_dict_metadata.items()
    boxes = {key: [(c.offsets, c.sizes) for c in getattr(entry, "chunks", ())] for key, entry in entries}
    places = metadata.storage_data.items()
    return boxes, {(index.fqn, index.offset, at.relative_path, at.offset, at.length) for index, at in places}


def by_unshard(metadata, places=None):
    def extents(chunk):
        return chunk.extents if type(chunk) is Boxes else [(chunk.state["offsets"], chunk.state["sizes"])]

    entries = metadata.fields["state_dict_metadata"].items()
    boxes = {key: [box for c in entry.fields.get("chunks", ()) for box in extents(c)] for key, entry in entries}
    rows = {
        (index.state["fqn"], index.state.get("offset"), *map(at.state.get, ("relative_path", "offset", "length")))
        for index, at in metadata.fields["storage_data"].items()
    }
    if places:
        keys, corners, files = places.key_numbers.listed, places.corner_numbers.listed, places.file_numbers.listed
        columns = zip(places.keys, places.corners, places.files, places.starts, places.sizes, strict=True)
        rows |= {(keys[key], corners[corner], files[file], *place) for key, corner, file, *place in columns}
    return boxes, rows


@pytest.mark.parametrize("release", ["2.7", "2.16"])
def test_what_other_releases_wrote_is_read_in_bulk(release):
    data = (DATA / f"torch-{release}/dcp/.metadata").read_bytes()
    metadata, places = unpickle_in_bulk(opened(data))
    assert len(places.keys) == 4  # each file's first place spells its name out
    assert by_unshard(metadata, places) == by_unshard(unpickle(data)[0])


def save_with_adam(folder):
    job = start("fsdp2")
    job.train([0])
    model, optimizer = get_state_dict(job.model, job.optimizer)
    dcp.save({"model": model, "optimizer": optimizer, "step": 1}, checkpoint_id=folder)


def test_what_a_real_job_of_this_release_writes_is_read_in_bulk(tmp_path):
    run_ranks(3, save_with_adam, tmp_path / "dcp")
    data = (tmp_path / "dcp/.metadata").read_bytes()
    metadata, places = unpickle_in_bulk(opened(data))
    assert len(places.keys) > 2 * len(metadata.fields["storage_data"])  # the rest went one by one
    assert by_unshard(metadata, places) == by_torch(data)


def test_no_code_runs_between_the_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    metadata = varied(2, 8, 20)
    expected = by_torch(pickle.dumps(metadata))
    for entry in metadata.state_dict_metadata.values():
        entry.trap = Trap()
    assert by_unshard(*unpickle_in_bulk(opened(pickle.dumps(metadata, 4)))) == expected
    assert not (tmp_path / "ran").exists()


def test_metadata_that_is_cut_anywhere_is_refused():
    write_dcp(Path("dcp"), ranks=4, tensors=4)
    sound = Path("dcp/.metadata").read_bytes()
    for length in range(0, len(sound), 11):
        Path("dcp/.metadata").write_bytes(sound[:length])
        with pytest.raises(unshard.DamageError, match=r"\.metadata"):
            unshard.open("dcp")


@pytest.mark.parametrize(("protocol", "ranks", "tensors"), [(4, 3, 600), (5, 1100, 3)])
def test_records_of_every_spelling_across_frames_and_windows(protocol, ranks, tensors, monkeypatch):
    monkeypatch.setattr(pickle_runs, "_AHEAD", 20_000)
    data = pickle.dumps(varied(1, ranks, tensors), protocol)
    metadata, places = unpickle_in_bulk(opened(data))
    assert len(data) > 300_000 and len(places.keys) > 100
    assert by_unshard(metadata, places) == by_torch(data)


@pytest.mark.parametrize("oddity", ["protocol 2", "a long string", "a place kept twice", "places elsewhere"])
def test_what_does_not_fit_is_still_read(oddity):
    metadata = varied(2, 8, 20)
    if oddity == "a long string":
        metadata.state_dict_metadata["x" * 100_000] = BytesStorageMetadata()
    elif oddity == "a place kept twice":
        metadata.more = list(metadata.storage_data.values())
    elif oddity == "places elsewhere":
        metadata.more = varied(3, 8, 20).storage_data
    data = pickle.dumps(metadata, 2 if oddity == "protocol 2" else 4)
    assert by_unshard(*unpickle_metadata(opened(data))) == by_torch(data)


def test_damaged_metadata_gives_what_it_gives_the_general_reader(monkeypatch):
    def outcome(read):
        monkeypatch.setattr(dcp_metadata, "unpickle_metadata", read)
        with suppress(unshard.UnshardError):
            entries = dcp_metadata.Metadata(Storage().locate("dcp"), Request()).entries.items()
            return [
                (key, str(t), [(box, str(c.open_file()), c.start, c.size) for box, c in t.pieces]) for key, t in entries
            ]

    write_dcp(Path("dcp"), ranks=4, tensors=4)
    sound, draw, accepted = Path("dcp/.metadata").read_bytes(), random.Random(0), 0
    for _ in range(500):
        data = bytearray(sound)
        data[draw.randrange(len(data))] = draw.choice([draw.randrange(256), draw.choice(sound)])
        Path("dcp/.metadata").write_bytes(data)
        in_bulk = outcome(unpickle_metadata)
        assert in_bulk == outcome(lambda file: (unpickle(file.read_all())[0], Places()))
        accepted += in_bulk is not None
    assert 20 < accepted < 480


@pytest.mark.parametrize("dtype", [None, "float64"])
def test_a_conversion_makes_no_object_for_a_chunk(dtype, monkeypatch):
    write_dcp(Path("dcp"), ranks=50, tensors=6, adam=True)
    made, make = [], LazyPieces.__getitem__
    monkeypatch.setattr(LazyPieces, "__getitem__", lambda self, number: made.append(number) or make(self, number))
    unshard.convert("dcp", "plain", dtype=dtype, max_shard_size="10KB")
    assert set(made) <= {0}  # which may tell where the tensor's files are
    values = [tensor.torch()[:, 0] for tensor in unshard.open("plain").model.values()]
    assert torch.cat(values).tolist() == list(range(300))


def test_a_chunk_takes_a_few_dozen_bytes():
    def kept(tensors):
        write_dcp(folder := Path(str(tensors)), ranks=200, tensors=tensors)
        tracemalloc.start()
        try:
            checkpoint = unshard.open(folder)
            assert len(checkpoint.model) == tensors
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()

    kept(1)  # imports what is needed
    assert (kept(30) - kept(10)) / (200 * 20) < 80
