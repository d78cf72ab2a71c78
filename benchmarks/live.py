"""Saving and loading a running FSDP2 model: `python -m benchmarks.live FOLDER RUNS` writes FOLDER/live.json.

Contenders take turns within one job. A time is that of the slowest rank, and memory the most that any rank added.
"""

import json
import os
import re
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import unshard
from benchmarks import measure
from benchmarks.jobs import llama, on_ranks, randomised


def _memory(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def _timed(work):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _memory("VmRSS")
    dist.barrier()
    started = time.perf_counter()
    pending = work()
    found = torch.tensor([time.perf_counter() - started, _memory("VmHWM") - before], dtype=torch.float64)
    if hasattr(pending, "result"):
        pending.result()
    dist.all_reduce(found, dist.ReduceOp.MAX)
    return found.tolist()


def _compare(folder, row, runs, contenders, before, after=lambda label: None):
    """The first round warms up, and does not count."""
    samples = {label: [] for label in contenders}
    for _ in range(runs + 1):
        for label, work in contenders.items():
            before(label)
            _on_rank_0(measure.back_free_memory)
            samples[label].append(_timed(work))
            after(label)
    if dist.get_rank() == 0:
        path = folder / "live.json"
        results = json.loads(path.read_text()) | {row: {k: measure.summary(v[1:]) for k, v in samples.items()}}
        path.write_text(json.dumps(results))


def _on_rank_0(work):
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def _model():
    model = fully_shard(llama())
    model.to_empty(device="cpu")
    return model, [randomised(parameter.to_local().detach()) for parameter in model.parameters()]


def _manager():
    from torch_checkpointing import CheckpointManager
    from torch_checkpointing.storage.filesystem import LocalFileSystemStorageConfig

    config = CheckpointManager.Config.with_sync_save()
    config.storage_config = LocalFileSystemStorageConfig(use_direct_io=False)
    return config.build()


def _bits(shards):
    """A sum over all ranks that any changed value would change."""
    total = sum(shard.view(torch.int32).sum() for shard in shards)
    dist.all_reduce(total)
    return int(total)


def _raw(path, shards, write):
    with open(f"{path}.{dist.get_rank()}", "wb" if write else "rb", buffering=0) as file:
        for shard in shards:
            (file.write if write else file.readinto)(shard.numpy())
        if write:
            os.fsync(file.fileno())


def saving(folder, runs):
    model, shards = _model()
    manager, copies = _manager(), [shard.clone() for shard in shards]
    paths = {label: folder / label for label in ("unshard", "dcp.save", "torch-checkpointing", "raw")}

    def clear(label):
        _on_rank_0(lambda: (measure.remove(folder / label), os.sync()))

    def clear_raw(label):
        if label.startswith("raw"):
            measure.remove(f"{paths['raw']}.{dist.get_rank()}")
        clear(label)

    contenders = {
        "unshard": lambda: unshard.save(paths["unshard"], model),
        "unshard, sync=False": lambda: unshard.save(folder / "unshard, sync=False", model, sync=False),
        "dcp.save": lambda: dcp.save(model.state_dict(), checkpoint_id=paths["dcp.save"]),
        "torch-checkpointing": lambda: manager.save(str(paths["torch-checkpointing"]), {"model": model.state_dict()}),
        "raw write and fsync": lambda: _raw(paths["raw"], shards, write=True),
    }
    _compare(folder, "save", runs, contenders, clear_raw)
    clear("unshard, sync=False")
    expected = _bits(shards)
    _on_rank_0(lambda: (folder / "bits").write_text(str(expected)))

    def gather_and_save():
        state = get_model_state_dict(model, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
        if dist.get_rank() == 0:
            save_file(state, folder / "gather and save_file")

    contenders = {
        "unshard, sync=False": lambda: unshard.save(
            folder / "unshard, sync=False", model, to="safetensors", sync=False
        ),
        "unshard, durable": lambda: unshard.save(folder / "unshard, durable", model, to="safetensors"),
        "gather and save_file": gather_and_save,
    }
    _compare(folder, "save to one file", runs, contenders, clear)
    if dist.get_rank() == 0:
        ours, durable, theirs = (load_file(folder / label) for label in contenders)
        assert all(torch.equal(ours[name], t) and torch.equal(durable[name], t) for name, t in theirs.items())
    for label in contenders:
        clear(label)

    def in_background(label):
        _on_rank_0(lambda: (measure.remove(folder / "background"), os.sync()))

    contenders = {
        "unshard": lambda: unshard.save(folder / "background", model, background=True),
        "dcp.async_save": lambda: dcp.async_save(model.state_dict(), checkpoint_id=folder / "background"),
        "memcpy": lambda: [copy.copy_(shard) for copy, shard in zip(copies, shards, strict=True)],
    }
    _compare(folder, "background pause", runs, contenders, in_background)
    in_background(None)


def loading(folder, runs):
    model, shards = _model()
    size, manager = dist.get_world_size(), _manager()
    paths = {"unshard": "unshard", "dcp.load": "dcp.save", "torch-checkpointing": "torch-checkpointing"}
    contenders = {
        "unshard": lambda: unshard.load(folder / "unshard", model),
        "dcp.load": lambda: dcp.load(model.state_dict(), checkpoint_id=folder / "dcp.save"),
    }
    if size == 2:  # its resharder needs CUDA
        into = {"model": model.state_dict()}
        contenders["torch-checkpointing"] = lambda: manager.load(str(folder / "torch-checkpointing"), into)
        contenders["raw read"] = lambda: _raw(folder / "raw", shards, write=False)

    def check(label):
        assert _bits(shards) == int((folder / "bits").read_text()), f"{label} loaded other values"

    for row, cache in {f"load on {size} ranks": measure.warm, f"load on {size} ranks, cold": measure.evict}.items():

        def prepare(label, cache=cache):
            for shard in shards:
                shard.zero_()
            files = [folder / paths[label]] if label in paths else [folder / "raw.0", folder / "raw.1"]
            _on_rank_0(lambda: (os.sync(), list(map(cache, files))))

        _compare(folder, row, runs, contenders, prepare, check)
        if size != 2:
            break


if __name__ == "__main__":
    folder, runs = Path(sys.argv[1]), int(sys.argv[2])
    (folder / "live.json").write_text("{}")
    on_ranks(2, saving, folder, runs)
    for size in (2, 3):
        on_ranks(size, loading, folder, runs)
