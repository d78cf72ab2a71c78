"""One job that saves the same model in every layout, with the tools that people use."""

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import StateDictType, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.support.files import saved
from tests.support.models import Block, Net

SHARDED = ("fsdp2", "hsdp", "tp", "fsdp2-tp")


def adam(model):
    parameters = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    matrices, vectors = ([pair for pair in parameters if (pair[1].ndim == 2) == wanted] for wanted in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "weight_decay": 0.0, "lr": 0.01}])


def step(model, optimizer):
    """Gradients that follow from the weights, so that every layout takes bit for bit the same step."""
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.grad = parameter.detach() * 0.5
    optimizer.step()
    return model, optimizer


def stepped(model):
    return step(model, adam(model))


def _sharded(layout):
    model = Net()
    if "tp" in layout:
        mesh = init_device_mesh("cpu", (1, 4) if layout == "tp" else (2, 2), mesh_dim_names=("dp", "tp"))
        for block in model.layers.values():
            parallelize_module(block, mesh["tp"], {"fc": ColwiseParallel(), "proj": RowwiseParallel()})
        mesh = mesh["dp"]
    else:
        shape, names = ((2, 2), ("replicate", "shard")) if layout == "hsdp" else ((4,), ("shard",))
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
    if layout != "tp":
        for module in (*model.layers.values(), model):
            fully_shard(module, mesh=mesh)
    return model


def write_checkpoints(folder):
    rank = dist.get_rank()
    for layout in SHARDED:
        model, optimizer = stepped(_sharded(layout))
        saved(folder / f"{layout}-ranks/model_rank{rank}.pt", model.state_dict())
        saved(folder / f"{layout}-ranks/optim_rank{rank}.pt", optimizer.state_dict())
        weights, moments = get_state_dict(model, optimizer)
        tree = {"app": {"model": weights, "optim": moments}, "step": 7}
        dcp.save(tree, checkpoint_id=folder / f"{layout}-dcp")
        dcp.save(tree, checkpoint_id=folder / f"{layout}-alone", use_collectives=False)
    _write_sharded_safetensors(folder)
    _write_fsdp1(folder, rank)
    _write_for_one_group(folder)
    _write_ddp(folder, rank)
    _write_pipeline(folder, rank)


def _write_sharded_safetensors(folder):
    weights = stepped(_sharded("fsdp2"))[0].state_dict()
    weights = {name: t.clone() for name, t in weights.items() if isinstance(t, DTensor) and t.shape[0] > 9}
    dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "safetensors"), save_distributed=True))


def _write_fsdp1(folder, rank):
    plain = stepped(Net())[0].requires_grad_()
    plain.scale = plain.nothing = None
    model = FSDP(plain, device_id=torch.device("cpu"))
    for name, kind in (("fsdp1", StateDictType.SHARDED_STATE_DICT), ("flat", StateDictType.LOCAL_STATE_DICT)):
        with FSDP.state_dict_type(model, kind):
            saved(folder / f"{name}-ranks/rank{rank}.pt", model.state_dict())
    # What verl saves: the sharded weights, and the optimizer's own state dict.
    optimizer = step(model, torch.optim.Adam(model.parameters(), lr=0))[1]
    saved(folder / f"fsdp1-ranks/optim_rank{rank}.pt", optimizer.state_dict())


def _write_for_one_group(folder):
    """FSDP1 puts the root's parameters before those of the blocks. DDP and HSDP keep the order."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    wrappers = {
        "fsdp1": lambda model: FSDP(model, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([Block])),
        "ddp": DistributedDataParallel,
        "hsdp": lambda model: fully_shard(model, mesh=mesh),
    }
    for name, wrap in wrappers.items():
        model = wrap(torch.nn.Sequential(torch.nn.Linear(8, 8), Block(), Block(), torch.nn.Linear(8, 8)))
        optimizer = torch.optim.Adam(model.parameters())
        tree = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
        dcp.save(tree, checkpoint_id=folder / f"{name}-one-group")


def _write_ddp(folder, rank):
    model, _ = stepped(Net())
    model.layers["1"] = torch.compile(checkpoint_wrapper(model.layers["1"]))
    wrapped = DistributedDataParallel(model)
    saved(folder / f"ddp-ranks/rank{rank}.pt", wrapped.state_dict())
    saved(folder / f"ddp-module/rank{rank}.pt", DistributedDataParallel(stepped(Net())[0]))


def _write_pipeline(folder, rank):
    """Two stages, each sharded over two ranks."""
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    stage = fully_shard(stepped(Net(tied=False))[0].as_stage(rank // 2, 2), mesh=mesh["dp"])
    saved(folder / f"pipeline-ranks/rank{rank}.pt", stage.state_dict())
    dcp.save(stage.state_dict(), checkpoint_id=folder / "pipeline-dcp")
    dcp.save(stage.state_dict(), checkpoint_id=folder / "pipeline-alone", use_collectives=False)
    restarted = {name.replace("s.2.", "s.0.").replace("s.3.", "s.1."): t for name, t in stage.state_dict().items()}
    saved(folder / f"renumbered-ranks/rank{rank}.pt", restarted)
