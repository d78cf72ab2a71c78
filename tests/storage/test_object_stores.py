"""The file verbs on S3, and on other fsspec file systems."""

import functools
import http.server
import io
import itertools
import subprocess
import sys
import threading
import traceback
import uuid

import fsspec
import pytest
import safetensors.torch
import torch

import unshard
from tests.support.command import command
from tests.support.compare import assert_same_tensors
from tests.support.folders import files_of
from tests.support.s3 import KEY_ID, SECRET
from tests.support.stored_weights import LAYERS, large_weights, weights
from tests.support.threads import many_threads
from unshard.engine.progress import watched
from unshard.storage import Storage
from unshard.storage.remote import s3_objects, upload
from unshard.storage.threads import UploadMemory

LITTLE_MEMORY = "11MB"  # parts of 5 MiB, one at a time


@pytest.fixture
def large_file(tmp_path):
    torch.save(large_weights(), tmp_path / "large.pt")
    return tmp_path / "large.pt"


def received(bucket):
    return sum(request.received for request in bucket.proxy.of_kind("get"))


def told(caught):
    return "".join(traceback.format_exception(caught.value))


def test_model_comes_out_in_few_requests_and_little_more_than_its_bytes(bucket, dcp_folder):
    source = bucket.upload(dcp_folder, "run")
    unshard.convert(source, f"{bucket.url}/model.safetensors")
    assert_same_tensors(safetensors.torch.load(bucket.get("model.safetensors")), weights())
    model_bytes = sum(tensor.nbytes for tensor in weights().values())
    assert len(bucket.proxy.requests) < 40 < 4 * LAYERS
    # Each chunk is an archive of its own, with 1.6 kB around the tensor.
    assert received(bucket) < 1.1 * (model_bytes + 1600 * 4 * LAYERS) + (dcp_folder / ".metadata").stat().st_size


def test_inspect_fetches_only_metadata(bucket, dcp_folder):
    found = unshard.inspect(bucket.upload(dcp_folder, "run"))
    assert found["model"] == unshard.inspect(dcp_folder)["model"]
    assert received(bucket) < (dcp_folder / ".metadata").stat().st_size + 50_000


def test_slice_verify_and_diff(bucket, dcp_folder):
    source = bucket.upload(dcp_folder, "run")
    rows = unshard.open(source).model["embed.weight"][370:380].torch()
    assert torch.equal(rows, weights()["embed.weight"][370:380])
    bucket.proxy.requests.clear()
    assert unshard.verify(source).ok
    assert len(bucket.proxy.requests) < 60
    assert unshard.diff(source, dcp_folder).equal


def test_damage_in_a_remote_chunk_is_found(bucket, dcp_folder, tmp_path):
    source = bucket.upload(dcp_folder, "run")
    data = bytearray(bucket.get("run/__1_0.distcp"))
    data[data.index(weights()["layers.7.weight"][20].numpy().tobytes())] ^= 1
    bucket.put("run/__1_0.distcp", bytes(data))
    assert "layers.7.weight" in unshard.verify(source).problems[0]
    with pytest.raises(unshard.DamageError, match="CRC mismatch"):
        unshard.convert(source, f"{bucket.url}/out", max_shard_size="200kB")
    assert bucket.names("out") == []


def test_many_files_are_listed_in_pages_and_sniffed_side_by_side(bucket, tmp_path):
    want = {f"layers.{index}.weight": torch.full((3000, 2), float(index)) for index in range(40)}
    for index, (name, tensor) in enumerate(want.items()):
        torch.save({name: tensor}, file := io.BytesIO())
        bucket.put(f"run/stage_{index}.pt", file.getvalue())
    bucket.proxy.page_size = 17
    # The heads of these files are served only when all are asked for at once.
    together = threading.Barrier(8, timeout=60)
    held = {f"/{bucket.name}/run/stage_{index}.pt" for index in range(2, 10)}

    def hold(request):
        if request.kind == "get" and request.path in held:
            held.discard(request.path)
            together.wait()

    bucket.proxy.spoil = hold
    unshard.convert(f"{bucket.url}/run", tmp_path / "out.pt")
    assert_same_tensors(torch.load(tmp_path / "out.pt"), want)
    assert not held and not together.broken
    assert len(bucket.proxy.of_kind("head")) <= 3
    assert any("continuation-token" in request.query for request in bucket.proxy.of_kind("list"))


@pytest.mark.parametrize("to", ["hf", "dcp", "sharded"])
def test_folders_equal_local_ones_and_are_replaced_whole(bucket, dcp_folder, tmp_path, to):
    options = {"to": to, "part": "model" if to == "hf" else "all"}
    unshard.convert(dcp_folder, f"{bucket.url}/a b/out[1]", max_shard_size="2MB", **options)
    unshard.convert(dcp_folder, tmp_path / "first", max_shard_size="2MB", **options)
    assert bucket.files("a b/out[1]") == files_of(tmp_path / "first")
    assert not bucket.proxy.of_kind("copy")
    with pytest.raises(unshard.UsageError, match="exists"):
        unshard.convert(dcp_folder, f"{bucket.url}/a b/out[1]", **options)

    bucket.put("a b/out[1]/notes.txt", b"mine")
    options |= {"max_shard_size": "1MB", "dtype": "bfloat16"}
    unshard.convert(dcp_folder, f"{bucket.url}/a b/out[1]/", overwrite=True, **options)
    unshard.convert(dcp_folder, tmp_path / "second", **options)
    assert bucket.files("a b/out[1]") == files_of(tmp_path / "second") | {"notes.txt": b"mine"}
    assert unshard.diff(f"{bucket.url}/a b/out[1]", tmp_path / "second").equal


def test_a_failed_overwrite_leaves_the_old_checkpoint_or_can_be_finished(bucket, flat_file, tmp_path):
    dest, options = f"{bucket.url}/out", {"max_shard_size": "400kB", "overwrite": True}
    unshard.convert(flat_file, dest, **options)
    old = bucket.files("out")
    torch.save({name: -tensor for name, tensor in torch.load(flat_file).items()}, flat_file)
    bucket.proxy.spoil = lambda request: 500 if request.kind == "put" and "00004-of" in request.path else None
    with pytest.raises(unshard.StorageError, match="500"):
        unshard.convert(flat_file, dest, **options)
    assert bucket.files("out") == old

    bucket.proxy.spoil = lambda request: 500 if request.kind == "copy" and "00003-of" in request.path else None
    with pytest.raises(unshard.StorageError, match="same command"):
        unshard.convert(flat_file, dest, **options)
    assert unshard.diff(dest, flat_file).equal and "out/model.safetensors.index.json" not in bucket.names()
    bucket.proxy.spoil = lambda request: None
    bucket.proxy.requests.clear()
    unshard.convert(flat_file, dest, **options)
    assert not [request for request in bucket.proxy.of_kind("put") if request.path.endswith(".safetensors")]
    unshard.convert(flat_file, tmp_path / "want", **options)
    assert bucket.files("out") == files_of(tmp_path / "want")


def test_large_objects_are_copied_in_parts(bucket, large_file, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_objects, "_COPIED_PART", 5 << 20)
    bucket.put("out/model.safetensors", b"old")
    unshard.convert(large_file, f"{bucket.url}/out", overwrite=True)
    assert bucket.names() == ["out/model.safetensors"]
    assert_same_tensors(safetensors.torch.load(bucket.get("out/model.safetensors")), large_weights())
    assert sum("x-amz-copy-source" in request.headers for request in bucket.proxy.of_kind("part")) == 3


def test_a_second_writer_is_noticed(bucket, flat_file):
    def intrude(done, total):
        bucket.put("out/.unshard-partial/plan", b'[["model.safetensors"], true, "another"]')

    with pytest.raises(unshard.StorageError, match="Another process"), watched(intrude):
        unshard.convert(flat_file, f"{bucket.url}/out", max_shard_size="400kB")
    assert "out/model.safetensors.index.json" not in bucket.names()


def test_parts_travel_side_by_side(bucket, large_file):
    together = threading.Barrier(2, timeout=60)

    def hold(request):
        if request.kind == "part":
            together.wait()

    bucket.proxy.spoil = hold
    unshard.convert(large_file, f"{bucket.url}/model.pt")
    assert not together.broken and len(bucket.proxy.of_kind("part")) == 2
    assert_same_tensors(torch.load(io.BytesIO(bucket.get("model.pt"))), large_weights())


@pytest.mark.parametrize("shard", ["1MB", "7MB", "1GB"])
def test_memory_bounds_uploads(bucket, large_file, tmp_path, monkeypatch, shard):
    held, take = [], UploadMemory.take

    def recording(allowance, size):
        take(allowance, size)
        held.append(allowance.total - allowance._free if size > 10_000 else 0)

    monkeypatch.setattr(UploadMemory, "take", recording)
    unshard.convert(large_file, f"{bucket.url}/out", to="dcp", memory="17MB", max_shard_size=shard)
    assert 3_000_000 < max(held) <= 8_500_000
    unshard.convert(large_file, tmp_path / "out", to="dcp", max_shard_size=shard)
    assert bucket.files("out") == files_of(tmp_path / "out")


def test_too_little_memory_is_refused_with_what_would_do(bucket, large_file):
    assert "--memory to 11MB" in command("convert", large_file, f"{bucket.url}/a.pt", "--memory", "10MB").err
    assert bucket.names() == []
    assert command("convert", large_file, f"{bucket.url}/a.pt", "--memory", "11MB").code == 0


@pytest.mark.parametrize("size", [0, 5 << 20, 80 * 10**9, 810 * 10**9, 10_000 * (8 << 20) + 1])
def test_parts_are_within_the_limits_of_s3(size):
    part = upload.part_size(size, 128 << 20, "it")
    assert 5 << 20 <= part <= 128 << 20 and size <= 10_000 * part


@pytest.mark.parametrize("fault", ["reset", 503, 500, "short", "lost reply", "stall"])
def test_passing_faults_change_nothing(bucket, large_file, tmp_path, fault):
    """The first request of every kind is spoiled, or for stalls that of a few kinds; and every third download."""
    bucket.put("large.pt", large_file.read_bytes())
    seen, downloads = set(), itertools.count()

    def spoil(request):
        first = request.kind not in seen
        seen.add(request.kind)
        if fault == "stall":
            return fault if first and request.kind in ("get", "part") else None
        return fault if first or (request.kind == "get" and next(downloads) % 3 == 2) else None

    bucket.proxy.spoil = spoil
    options = {"config_kwargs": {"read_timeout": 1.5}} if fault == "stall" else None
    unshard.convert(f"{bucket.url}/large.pt", f"{bucket.url}/out", to="sharded", storage_options=options)
    unshard.convert(large_file, tmp_path / "out", to="sharded")
    assert bucket.files("out") == files_of(tmp_path / "out")
    assert {"head", "list", "get", "begin", "part", "complete", "put", "delete"} <= seen
    assert bucket.unfinished_uploads() == []


@pytest.mark.parametrize(
    ("kind", "fault"), [("part", "reset"), ("complete", 503), ("get", "short"), ("part", "denied")]
)
def test_lasting_faults_leave_nothing(bucket, large_file, kind, fault):
    bucket.put("large.pt", large_file.read_bytes())
    proxy = bucket.proxy
    proxy.spoil = lambda request: fault if request.kind == kind and proxy.of_kind("begin") else None
    with pytest.raises(unshard.StorageError, match=rf"Cannot (read|write) {bucket.url}/") as caught:
        unshard.convert(f"{bucket.url}/large.pt", f"{bucket.url}/out", memory=LITTLE_MEMORY)
    assert SECRET not in told(caught) and KEY_ID not in told(caught)
    assert bucket.names() == ["large.pt"]
    assert proxy.of_kind("abort") and bucket.unfinished_uploads() == []


def test_an_object_that_is_replaced_while_it_is_read(bucket):
    bucket.put("model.safetensors", safetensors.torch.save(weights()))
    checkpoint = unshard.open(f"{bucket.url}/model.safetensors")
    bucket.put("model.safetensors", safetensors.torch.save(weights(seed=1)))
    with pytest.raises(unshard.StorageError, match="changed while it was being read"):
        checkpoint.model["embed.weight"].torch()


def test_denied_and_missing_are_errors_at_once(bucket):
    assert "does not exist" in command("inspect", f"{bucket.url}/nothing").err
    bucket.proxy.requests.clear()
    assert "the bucket does not exist" in command("inspect", f"{bucket.url}-not/run").err
    bucket.proxy.spoil = lambda request: "denied"
    outcome = command("inspect", f"{bucket.url}/run")
    assert outcome.code == 2 and "access is denied" in outcome.err and KEY_ID not in outcome.err
    assert len(bucket.proxy.requests) == 4


def test_credentials_in_a_url_are_not_shown(bucket):
    outcome = command("inspect", f"s3://{KEY_ID}:{SECRET}@{bucket.name}/run")
    assert "takes no credentials" in outcome.err and SECRET not in outcome.err


def test_a_remote_source_is_never_replaced(bucket, dcp_folder):
    source = bucket.upload(dcp_folder, "run")
    with pytest.raises(unshard.UsageError, match="is a source"):
        unshard.convert(source, source.replace("s3:", "s3a:") + "/", to="dcp", overwrite=True)


def test_what_is_written_or_removed_shows_at_once(bucket):
    folder = Storage().locate(f"{bucket.url}/run")
    assert folder.stat() is None and folder.children() == {}
    for data in (b"", b"first", b"second!"):
        (folder / "state/a").write(data, sync=True)
        assert (folder / "state/a").open().read_all() == data
    assert folder.is_folder() and folder.children()["state"].is_folder
    folder.remove(["state/a", "never"], sync=True)
    assert (folder / "state/a").stat() is None and bucket.names() == []


@pytest.mark.parametrize("to", ["hf", "sharded", "torch"])
def test_memory_file_system(dcp_folder, flat_file, to):
    root = f"memory://{uuid.uuid4().hex}"
    options = {"to": to, "max_shard_size": "500kB"}
    unshard.convert(flat_file, f"{root}/out[0]", **options)
    unshard.convert(dcp_folder, f"{root}/out[0]", overwrite=True, **options)
    unshard.convert(f"{root}/out[0]", f"{root}/model.safetensors")
    memory = fsspec.filesystem("memory")
    assert_same_tensors(safetensors.torch.load(memory.cat_file(f"{root}/model.safetensors")), weights())
    assert not [name for name in memory.find(root, withdirs=True) if "partial" in name]


def test_a_file_in_memory_that_is_replaced_while_it_is_read():
    memory, url = fsspec.filesystem("memory"), f"memory://{uuid.uuid4().hex}.safetensors"
    memory.pipe_file(url, safetensors.torch.save(weights()))
    checkpoint = unshard.open(url)
    memory.pipe_file(url, safetensors.torch.save(weights(seed=1)))
    with pytest.raises(unshard.StorageError, match="changed while it was being read"):
        checkpoint.model["embed.weight"].torch()


def test_a_web_server_without_ranges_is_refused_and_its_token_not_shown(flat_file):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=flat_file.parent)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://me:hunter22@127.0.0.1:{server.server_port}/flat.pt?token=0123456789"
        with pytest.raises(unshard.StorageError, match="cannot send part of a file") as caught:
            unshard.inspect(url)
        server.shutdown()
    assert "hunter22" not in told(caught) and "0123456789" not in told(caught)


def test_drivers_are_imported_on_first_use_and_named_when_missing(flat_file):
    script = f"""
import sys, unshard
unshard.convert({str(flat_file)!r}, {str(flat_file.parent / "out")!r})
assert "fsspec" not in sys.modules
sys.modules["s3fs"] = None
for url in ("s3://bucket/run", "nosuch://run"):
    try:
        unshard.inspect(url)
    except unshard.StorageError as error:
        print(error)
"""
    lines = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "Install s3fs" in lines and "No driver is known for nosuch://" in lines


def test_an_upload_goes_on_while_the_interpreter_exits(bucket, large_file):
    """As that of a background save does."""
    script = f"""
import os, threading, unshard
options = {{"endpoint_url": os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")}}
unshard.convert({str(large_file)!r}, "{bucket.url}/model.pt", dry_run=True, storage_options=options)

def late():
    threading.main_thread().join()
    unshard.convert({str(large_file)!r}, "{bucket.url}/model.pt", storage_options=options)

threading.Thread(target=late).start()
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == ""
    assert_same_tensors(torch.load(io.BytesIO(bucket.get("model.pt"))), large_weights())


@pytest.mark.parametrize("memory", ["11MB", None])
def test_a_header_with_checksums_is_uploaded_whether_or_not_its_part_can_wait(bucket, large_file, tmp_path, memory):
    unshard.convert(large_file, tmp_path / "want.safetensors")
    unshard.convert(large_file, f"{bucket.url}/out.safetensors", memory=memory)
    assert bucket.get("out.safetensors") == (tmp_path / "want.safetensors").read_bytes()
    assert (bucket.proxy.of_kind("part")[0].query["partNumber"] == ["1"]) == bool(memory)


@many_threads(block=1 << 16)
def test_sixteen_threads_read_and_write_a_store(bucket, dcp_folder):
    unshard.convert(dcp_folder, first := f"{bucket.url}/first", to="dcp")
    for to in ("safetensors", "torch", "sharded"):
        unshard.convert(first, second := f"{bucket.url}/{to}", to=to)
        assert unshard.diff(second, dcp_folder).equal
