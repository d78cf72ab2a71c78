"""Seeded random shapes, dtypes, strides and shardings, through every writer, bit for bit."""

import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import saved
from tests.support.ranks import run_ranks
from tests.support.readers import ORACLES

SEEDS = range(4)
DTYPES = ["float64", "float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2"]
DTYPES += ["int64", "int32", "int16", "int8", "uint8", "bool"]


def random_tensor(rng, shape):
    """Of random bits, so with every kind of NaN."""
    dtype = getattr(torch, rng.choice(DTYPES))
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    size = [(math.prod(shape) + 1) * dtype.itemsize]
    data = torch.randint(2 if dtype is torch.bool else 256, size, dtype=torch.uint8, generator=generator)
    return data.view(dtype)[1:].reshape(shape).clone()


def random_model(seed):
    rng = random.Random(seed)
    shapes = [[rng.choice([0, 1, 1, 2, 3, 5, 8, 13]) for _ in range(rng.randrange(5))] for _ in range(24)]
    shapes += [[rng.randrange(500, 700), rng.randrange(500, 700)], [3, 2, 100_003]]  # of several blocks
    return {f"layer{index}.weight": random_tensor(rng, shape) for index, shape in enumerate(shapes)}


def random_view(rng, tensor):
    tensor = tensor.permute(rng.sample(range(tensor.ndim), tensor.ndim))
    tensor = tensor[tuple(slice(rng.randrange(2), None, rng.choice([1, 1, 2, 3])) for _ in tensor.shape)]
    return tensor.expand(2, *tensor.shape) if rng.random() < 0.2 else tensor


def write_shardings(folder):
    meshes = [init_device_mesh("cpu", shape) for shape in ((4,), (2, 2), (1, 4))]
    for seed in SEEDS:
        rng, sharded = random.Random(seed), {}
        for name, tensor in random_model(seed).items():
            mesh = rng.choice(meshes)
            placements = rng.choices([Replicate(), *map(Shard, range(tensor.ndim))], k=mesh.ndim)
            local = distribute_tensor(tensor, mesh, placements, src_data_rank=None).to_local().clone()
            sharded[name] = DTensor.from_local(local, mesh, placements, shape=tensor.shape, stride=tensor.stride())
        saved(folder / f"ranks-{seed}/rank{dist.get_rank()}.pt", sharded)
        dcp.save(sharded, checkpoint_id=folder / f"dcp-{seed}")


@pytest.fixture(scope="module")
def shardings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shardings")
    run_ranks(4, write_shardings, folder)
    return folder


def assert_every_writer_gives(wanted, source, seed):
    options = {"memory": "1MiB", "max_shard_size": "300kB"} if seed % 2 else {}
    for to, oracle in ORACLES.items():
        unshard.convert(source, to, to=to, sync=False, **options)
        assert_same_tensors(oracle(to), wanted)
        assert_same_tensors({name: lazy.torch() for name, lazy in unshard.open(to).model.items()}, wanted)
    assert_same_tensors(torch.load("torch", weights_only=True, mmap=True), wanted)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("form", ["ranks", "dcp"])
def test_shardings(shardings, form, seed):
    assert_every_writer_gives(random_model(seed), shardings / f"{form}-{seed}", seed)


@pytest.mark.parametrize("seed", SEEDS)
def test_strides(seed):
    rng = random.Random(seed)
    views = {name: random_view(rng, tensor) for name, tensor in random_model(100 + seed).items()}
    assert_every_writer_gives(views, saved("views.pt", views, _use_new_zipfile_serialization=seed < 2), seed)
