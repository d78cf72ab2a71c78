"""The model, and starting ranks on loopback."""

import os
import socket
import warnings

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch import nn

from tests.support.device import take_device

WIDTH, HIDDEN, VOCABULARY = 2048, 5632, 32000


class Llama(nn.Module):
    """It is only saved and loaded, so it has no forward pass."""


def llama(layers=8, vocabulary=VOCABULARY):
    """Llama's shapes, on the meta device. By default 2.17 GB of float32."""

    def layer():
        shapes = dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), (WIDTH, WIDTH))
        shapes |= {"gate_proj": (WIDTH, HIDDEN), "up_proj": (WIDTH, HIDDEN), "down_proj": (HIDDEN, WIDTH)}
        modules = {name: nn.Linear(*shape, bias=False) for name, shape in shapes.items()}
        return nn.ModuleDict(modules | {name: nn.RMSNorm(WIDTH) for name in ("input_norm", "post_attention_norm")})

    with torch.device("meta"):
        model = Llama()
        model.embed_tokens = nn.Embedding(vocabulary, WIDTH)
        model.layers = nn.ModuleList(layer() for _ in range(layers))
        model.norm = nn.RMSNorm(WIDTH)
        model.lm_head = nn.Linear(WIDTH, vocabulary, bias=False)
    return model


def randomised(tensor):
    """Repeats one run of random numbers, which is much faster than drawing them all."""
    flat, run = tensor.detach().view(-1), torch.randn(min(tensor.numel(), 1_000_003)).to(tensor.device)
    for part in flat.split(max(len(run), 1)):
        part.copy_(run[: len(part)])
    return tensor


def fork_ranks(world_size, main, *args):
    """Calls `main` with a rank, the world size, a store's port and `args`, in a process for each rank."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    ranks = mp.start_processes(main, (world_size, port, *args), world_size, join=False, start_method="fork")
    # Only now, or a rank could be forked while the store's thread holds the resolver's lock.
    _store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )
    while not ranks.join():
        pass


def on_ranks(world_size, function, *args, device="cpu"):
    fork_ranks(world_size, _rank, device, function, args)


def _rank(rank, world_size, port, device, function, args):
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(LOCAL_WORLD_SIZE=str(world_size))
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)  # as torchrun does
    torch.manual_seed(rank)
    backend = take_device(device, rank, world_size)
    dist.init_process_group(backend, store=dist.TCPStore("127.0.0.1", port), rank=rank, world_size=world_size)
    function(*args)
    dist.barrier()
    dist.destroy_process_group()
