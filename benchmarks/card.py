"""The live verbs on an accelerator, beside their floors and peers: `TEST_DEVICE=cuda python -m benchmarks.card FOLDER`.

One rank holds the model under FSDP2. A folder in /dev/shm shows the software's own limit, and any other that disk's.
"""

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import load_file

import unshard
from benchmarks import measure, report
from benchmarks.jobs import on_ranks
from benchmarks.live import compare, copier, sharded_llama, streaming
from tests.support.device import KIND, device

THREADS, BLOCK = 8, 16 << 20
BARE = f"bare loop on {THREADS} threads"


def bare_loop(folder, shards):
    """Returns the floor for `save` and `load`: a file, a stream and a pinned buffer for each thread."""
    blocks = [block for shard in shards for block in shard.view(-1).view(torch.uint8).split(BLOCK)]
    buffers = [torch.empty(BLOCK, dtype=torch.uint8, pin_memory=True) for _ in range(THREADS)]
    module = torch.get_device_module(KIND)

    def copy(number, writes):
        with module.stream(module.Stream(device())), open(folder / f"bare-{number}", "wb" if writes else "rb") as file:
            for block in blocks[number::THREADS]:
                buffer = buffers[number][: len(block)]
                if writes:
                    file.write(buffer.copy_(block).numpy())
                else:
                    file.readinto(buffer.numpy())
                    block.copy_(buffer)

    def run(writes):
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(copy, range(THREADS), [writes] * THREADS))

    return run


def saving_and_loading(folder, runs, layers):
    model, shards = sharded_llama(layers)
    path, bare = folder / "step", bare_loop(folder, shards)

    def clear(label):
        for old in [path] if label.startswith("unshard") else folder.glob("bare-*"):
            measure.remove(old)

    compare(
        folder,
        "card save",
        runs,
        {"unshard": lambda: unshard.save(path, model, sync=False), BARE: lambda: bare(True)},
        clear,
    )
    compare(folder, "card load", runs, {"unshard": lambda: unshard.load(path, model), BARE: lambda: bare(False)})
    clear(BARE)
    contenders = {
        "unshard": lambda: unshard.save(path, model, sync=False, background=True),
        "memcpy over the bus": copier(shards),
    }
    compare(folder, "card pause", runs, contenders, clear)
    contenders["unshard"] = lambda: unshard.save(path, model, sync=False, background="overlap")
    compare(folder, "card pause with overlap", runs, contenders, clear)
    clear("unshard")


def training_beside_a_save(folder, runs, layers):
    """The step is many short kernels, so that it shows any wait for Python's lock."""
    model, shards = sharded_llama(layers)
    square = next(shard for shard in shards if shard.dim() == 2)[:256, :256]

    def step():
        started = time.perf_counter()
        for _ in range(200):
            product = square @ square
        product.sum().item()
        return time.perf_counter() - started, None

    alone, beside = [step() for _ in range(20)][5:], []
    for _ in range(runs):
        saving = unshard.save(folder / "step", model, sync=False, background=True)
        steps = [step()]
        while not saving.done():
            steps.append(step())
        saving.result()
        beside.append((sum(seconds for seconds, _ in steps) / len(steps), None))
        measure.remove(folder / "step")
    row = {"unshard": measure.summary(beside), "bare step, without a save": measure.summary(alone)}
    (results := folder / "live.json").write_text(json.dumps(json.loads(results.read_text()) | {"card step": row}))


def _with_fastsafetensors(files, take):
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, str(device()), nogds=True)
    loader.add_filenames({0: files})
    loaded = loader.copy_files_to_device()
    take((name, loaded.get_tensor(name)) for name in loader.get_keys())
    loaded.close()
    loader.close()


def _with_instanttensor(files, take):
    from instanttensor import safe_open

    with safe_open(files, framework="pt", device=device().index) as opened:
        take(opened.tensors())


def loading_a_folder(folder, runs, layers):
    """A peer that is not installed is left out."""
    model, shards = sharded_llama(layers)
    unshard.save(path := folder / "hf", model, to="hf", max_shard_size="1GB", sync=False)
    files = sorted(map(str, path.glob("*.safetensors")))
    by_name = dict(zip(dict(model.named_parameters()), shards, strict=True))

    def take(tensors):
        for name, tensor in tensors:
            by_name[name].copy_(tensor)

    where = str(device()) if KIND == "cuda" else "cpu"  # safetensors knows no other kind
    contenders = {
        "unshard": lambda: unshard.load(path, model),
        "safetensors": lambda: [take(load_file(file, where).items()) for file in files],
    }
    if KIND == "cuda" and find_spec("fastsafetensors"):
        contenders["fastsafetensors"] = lambda: _with_fastsafetensors(files, take)
    if KIND == "cuda" and find_spec("instanttensor"):
        contenders["InstantTensor"] = lambda: _with_instanttensor(files, take)
    compare(folder, "card folder", runs, contenders)
    measure.remove(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.card", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--layers", type=int, default=16, help="of 271 MB each, with their part of the embeddings")
    folder, runs, layers = vars(parser.parse_args()).values()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "live.json").write_text("{}")
    for job in (saving_and_loading, training_beside_a_save, loading_a_folder, streaming):
        on_ranks(1, job, folder, runs, layers, device=KIND)
    print(torch.cuda.get_device_name() if KIND == "cuda" else KIND, f"with {os.cpu_count()} cores")
    print(report.table(json.loads((folder / "live.json").read_text()), report.CARD_ROWS))
