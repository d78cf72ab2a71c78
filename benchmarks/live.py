"""Saving and loading a running FSDP2 model: `python -m benchmarks.live FOLDER RUNS` writes FOLDER/live.json.

Contenders take turns within one job. A time is that of the slowest rank, and memory the most that any rank added.
"""

import argparse
import json
import os
import re
import time
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from zlib_ng.zlib_ng import crc32

import unshard
from benchmarks import FLOORS, MODEL_BYTES, PEER_RUNS, measure, report
from benchmarks.jobs import llama, on_ranks, randomised
from tests.support.device import KIND, device

HAS_MANAGER = find_spec("torch_checkpointing") is not None


@cache
def _group():
    """For DCP's messages and the measurements, which are on the CPU."""
    return None if KIND == "cpu" else dist.new_group(backend="gloo")


def _synchronize():
    if KIND != "cpu":
        torch.accelerator.synchronize()


def copier(shards):
    """Returns the floor for a snapshot: a plain copy into host memory that has been used before."""
    copies = [torch.zeros(shard.shape, dtype=shard.dtype, pin_memory=KIND != "cpu") for shard in shards]
    return lambda: [copy.copy_(shard, non_blocking=True) for copy, shard in zip(copies, shards, strict=True)]


def _memory(field):
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(found[1]) if found else 0


def timed(work):
    with suppress(OSError):  # a sandbox may lack it
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _memory("VmRSS")
    _synchronize()
    dist.barrier(_group())
    started = time.perf_counter()
    pending = work()
    _synchronize()
    found = torch.tensor([time.perf_counter() - started, _memory("VmHWM") - before], dtype=torch.float64)
    if hasattr(pending, "result"):
        pending.result()
    dist.all_reduce(found, dist.ReduceOp.MAX, _group())
    return found.tolist()


def compare(folder, row, runs, contenders, before=lambda label: None, after=lambda label: None):
    """The first round warms up, and counts only for memory, which later rounds may reuse."""
    samples = {label: [] for label in contenders}
    for number in range(runs + 1):
        for label, work in contenders.items():
            is_peer = not label.startswith(("unshard", *FLOORS))
            if is_peer and number > PEER_RUNS:
                continue
            before(label)
            if KIND == "cpu":
                _on_rank_0(partial(measure.back_free_memory, MODEL_BYTES * (1 + is_peer)))
            samples[label].append(timed(work))
            after(label)
    if dist.get_rank() == 0:
        path = folder / "live.json"
        found = {k: measure.summary(v[1:]) | {"bytes": measure.summary(v)["bytes"]} for k, v in samples.items()}
        path.write_text(json.dumps(json.loads(path.read_text()) | {row: found}))


def _on_rank_0(work):
    if dist.get_rank() == 0:
        work()
    dist.barrier(_group())


def sharded_llama(layers):
    model = fully_shard(llama(layers, 4000 * layers), mesh=init_device_mesh(KIND, (dist.get_world_size(),)))
    model.to_empty(device=device())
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


def _raw_checked_read(path, shards):
    with open(f"{path}.{dist.get_rank()}", "rb", buffering=0) as file:
        for block in (block.numpy() for shard in shards for block in shard.view(-1).split(1 << 19)):
            file.readinto(block)
            crc32(block)


def _raw_to_one_file(path, shards):
    """Rank 0 receives the other's shards a block at a time, and writes them with its own."""
    received = torch.empty(1 << 20)
    blocks = [block for shard in shards for block in shard.view(-1).split(len(received))]
    if dist.get_rank():
        for block in blocks:
            dist.send(block, 0, _group())
        return
    with open(path, "wb", buffering=0) as file:
        for block in blocks:
            arrival = dist.irecv(theirs := received[: len(block)], 1, _group())
            file.write(block.numpy())
            arrival.wait()
            file.write(theirs.numpy())


def saving(folder, runs, layers):
    model, shards = sharded_llama(layers)
    manager, on_host = HAS_MANAGER and _manager(), [shard.cpu() for shard in shards]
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
        "dcp.save": lambda: dcp.save(model.state_dict(), checkpoint_id=paths["dcp.save"], process_group=_group()),
        "torch-checkpointing": lambda: manager.save(str(paths["torch-checkpointing"]), {"model": model.state_dict()}),
        "raw write and fsync": lambda: _raw(paths["raw"], on_host, write=True),
    }
    if not manager:
        del contenders["torch-checkpointing"]
    compare(folder, "save", runs, contenders, clear_raw)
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
        "raw send and write": lambda: _raw_to_one_file(folder / "raw send and write", on_host),
    }
    compare(folder, "save to one file", runs, contenders, clear)
    if dist.get_rank() == 0:
        ours, durable, theirs = (load_file(folder / label) for label in list(contenders)[:3])
        assert all(torch.equal(ours[name], t) and torch.equal(durable[name], t) for name, t in theirs.items())
    for label in contenders:
        clear(label)

    def in_background(label):
        _on_rank_0(lambda: (measure.remove(folder / "background"), os.sync()))

    contenders = {
        "unshard": lambda: unshard.save(folder / "background", model, background=True),
        "unshard, overlap": lambda: unshard.save(folder / "background", model, background="overlap"),
        "dcp.async_save": lambda: dcp.async_save(
            model.state_dict(), checkpoint_id=folder / "background", process_group=_group()
        ),
        "memcpy": copier(shards),
    }
    compare(folder, "background pause", runs, contenders, in_background)
    in_background(None)


def saving_replicas(folder, runs, layers):
    """Every rank has all the weights and Adam's moments, compares them with the others', and copies its share."""
    model = llama(max(layers // 4, 1), 1000 * layers).to_empty(device=device())
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.grad = randomised(parameter).detach()
    (optimizer := torch.optim.AdamW(model.parameters(), foreach=False)).step()
    optimizer.zero_grad()
    model = DistributedDataParallel(model)
    tensors = [t.detach() for p in model.parameters() for t in (p, *optimizer.state[p].values()) if t.dim()]
    copy_share = copier([t.chunk(dist.get_world_size())[dist.get_rank()] for t in tensors])
    contenders = {
        "unshard": lambda: unshard.save(folder / "replicas", model, optimizer, background=True),
        "memcpy of the rank's share": copy_share,
        "memcpy, and a CRC of all replicas": lambda: (copy_share(), [crc32(t.numpy()) for t in tensors]),
    }

    def clear(label):
        _on_rank_0(lambda: (measure.remove(folder / "replicas"), os.sync()))

    compare(folder, "background pause, DDP", runs, contenders, clear)
    clear(None)


def streaming(folder, runs, layers):
    model, _ = sharded_llama(layers)

    def consume(tensors):
        for _ in tensors:
            pass

    def gathered():
        return ((name, tensor.full_tensor()) for name, tensor in model.state_dict().items())

    for ours, theirs in zip(unshard.stream(model, everywhere=True, device=device()), gathered(), strict=True):
        assert ours[0] == theirs[0] and ours[1].equal(theirs[1])
    contenders = {
        "unshard": lambda: consume(unshard.stream(model, everywhere=True, device=device())),
        "unshard, to rank 0 only": lambda: consume(unshard.stream(model, device=device())),
        "loop of full_tensor()": lambda: consume(gathered()),
    }
    compare(folder, "stream", runs, contenders)


def loading(folder, runs, layers):
    model, shards = sharded_llama(layers)
    size = dist.get_world_size()
    paths = {"unshard": "unshard", "dcp.load": "dcp.save", "torch-checkpointing": "torch-checkpointing"}
    contenders = {
        "unshard": lambda: unshard.load(folder / "unshard", model),
        "dcp.load": lambda: dcp.load(model.state_dict(), checkpoint_id=folder / "dcp.save", process_group=_group()),
    }
    if size == 2 and HAS_MANAGER:  # its resharder needs CUDA
        manager, into = _manager(), {"model": model.state_dict()}
        contenders["torch-checkpointing"] = lambda: manager.load(str(folder / "torch-checkpointing"), into)
    if size == 2:
        contenders["raw read"] = lambda: _raw(folder / "raw", shards, write=False)
        contenders["raw read and CRC"] = lambda: _raw_checked_read(folder / "raw", shards)

    def check(label):
        assert _bits(shards) == int((folder / "bits").read_text()), f"{label} loaded other values"

    for row, treat in {f"load on {size} ranks": measure.warm, f"load on {size} ranks, cold": measure.evict}.items():

        def prepare(label, treat=treat):
            for shard in shards:
                shard.zero_()
            files = [folder / paths[label]] if label in paths else [folder / "raw.0", folder / "raw.1"]
            _on_rank_0(lambda: (os.sync(), list(map(treat, files))))

        compare(folder, row, runs, contenders, prepare, check)
        if size != 2:
            break


def loading_experts(folder, runs, layers):
    """The folder has a tensor for each expert's matrix, and the model stacks and fuses them."""
    import transformers

    sizes = {"hidden_size": 1024, "moe_intermediate_size": 512, "num_experts": 32, "vocab_size": 1000 * layers}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=layers, num_attention_heads=8, **sizes)
    with torch.device("meta"):
        plain, model = (transformers.Qwen3MoeForCausalLM(config) for _ in range(2))
    weights = plain.to_empty(device="cpu").parameters() if dist.get_rank() == 0 else [torch.zeros(0)]
    expected = _bits([randomised(weight).detach() for weight in weights])
    _on_rank_0(lambda: plain.save_pretrained(folder / "experts"))
    plain.to("meta")
    shards = [parameter.to_local().detach() for parameter in fully_shard(model).to_empty(device="cpu").parameters()]

    def check(label):
        assert _bits(shards) == expected, f"{label} loaded other values"

    contenders = {"unshard": lambda: unshard.load(folder / "experts", model)}
    compare(folder, "load experts", runs, contenders, lambda _: [shard.zero_() for shard in shards], check)
    _on_rank_0(lambda: measure.remove(folder / "experts"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.live", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("runs", type=int)
    parser.add_argument("--layers", type=int, default=8, help="of 271 MB each, with their part of the embeddings")
    folder, runs, layers = vars(parser.parse_args()).values()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "live.json").write_text("{}")
    for size, job in ((2, saving_replicas), (2, saving), (2, streaming), (2, loading), (3, loading)):
        on_ranks(size, job, folder, runs, layers)
    if find_spec("transformers"):
        on_ranks(2, loading_experts, folder, runs, layers)
    print(report.table(json.loads((folder / "live.json").read_text())))
