"""A LightningModule with awkward tensors and hyperparameters, and the jobs that train it."""

import contextlib
import enum
from argparse import Namespace
from dataclasses import dataclass

import lightning as L
import torch
import torch.distributed as dist
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader

from tests.support.models import Net, batch, loss_of
from unshard import UnshardError
from unshard.integrations.lightning import UnshardCheckpointIO, UnshardStrategy

STEPS = 2  # in an epoch
FROZEN = "net.layers.0.fc.bias"


class Mode(enum.Enum):
    FAST = 1


@dataclass
class Recipe:
    warmup: int


ODD = {
    "mode": Mode.FAST,
    "recipe": Recipe(5),
    "options": AttributeDict(depth=2, inner=AttributeDict(mode=Mode.FAST)),
    "arguments": Namespace(sizes=(1, 2)),
    "by_mode": {Mode.FAST: 1},
    "shape": torch.Size([2, 3]),
    "lookalike": {"unshard.pickled": 1},
}


class Task(L.LightningModule):
    """Every rank sees the same batches, so any number of ranks takes the steps of one process."""

    def __init__(self, layers=2, seed=0, odd=None):
        super().__init__()
        self.save_hyperparameters()
        self.net = Net(seed, layers, batch_norm=False)
        self.steps, self.loaded = [], None

    def configure_model(self):
        if self.device_mesh is not None:
            for module in (*self.net.layers.values(), self.net):
                fully_shard(module, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        vectors, matrices = ([p for p in self.parameters() if p.ndim == ndim] for ndim in (1, 2))
        optimizer = torch.optim.AdamW([{"params": vectors, "weight_decay": 0}, {"params": matrices}], 0.01, eps=1e-4)
        return [optimizer], [torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 2], 0.5)]

    def train_dataloader(self):
        return DataLoader(range(STEPS), batch_size=None)

    val_dataloader = test_dataloader = train_dataloader

    def loss(self, step):
        tokens, targets = batch(step)
        return loss_of(self.net(tokens), targets)

    def training_step(self, _):
        self.steps.append(self.global_step)
        return self.loss(self.global_step)

    def validation_step(self, _):
        self.log("loss", self.loss(100), batch_size=1)

    test_step = validation_step

    def on_save_checkpoint(self, checkpoint):
        checkpoint["note"] = ("saved at", self.global_step)

    def on_load_checkpoint(self, checkpoint):
        self.loaded = {key: checkpoint.get(key) for key in ("note", "saved_with", "hyper_parameters")}


class TwoDimensional(Task):
    """FSDP2 over tensor parallelism, with wrappers that change names."""

    def configure_model(self):
        for name, block in self.net.layers.items():
            plan = {"fc": ColwiseParallel(use_local_output=False), "proj": RowwiseParallel()}
            parallelize_module(block, self.device_mesh["tensor_parallel"], plan)
            self.net.layers[name] = torch.compile(checkpoint_wrapper(block), backend="eager")
        fully_shard(self.net, mesh=self.device_mesh["data_parallel"])


class Editing(Task):
    """Leaves its frozen weight out of checkpoints, and changes others on the way out and in."""

    def __init__(self, seed=0):
        super().__init__(seed=seed)
        self.strict_loading = False

    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"][FROZEN]
        checkpoint["state_dict"]["net.gate.weight"] = checkpoint["state_dict"]["net.gate.weight"] * 2

    def on_load_checkpoint(self, checkpoint):
        checkpoint["state_dict"][FROZEN] = torch.arange(13.0)
        checkpoint["state_dict"]["net.norm.bias"] = checkpoint["state_dict"]["net.norm.bias"] + 1


class Dropping(Task):
    def on_save_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.gate.weight"]

    def on_load_checkpoint(self, checkpoint):
        del checkpoint["state_dict"]["net.gate.weight"]


class Shadow(L.Callback):
    """Keeps a sharded copy of a weight, as an average would, beside a tensor that is each rank's own."""

    def on_train_end(self, trainer, task):
        self.state = {"copy": task.net.embed.weight.detach().clone(), "rank": torch.tensor(trainer.global_rank)}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Drifting(Task):
    def on_train_end(self):
        self.net.scale.fill_(self.global_rank)


def trainer(kind, epochs=1, callbacks=(), nodes=1, tp=1, **strategy_options):
    """`kind` is `plugin`, `strategy`, or Lightning's own: `stock` or `stock-sharded`."""
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    sharded = {"strategy": UnshardStrategy, "stock-sharded": ModelParallelStrategy}.get(kind)
    return L.Trainer(
        accelerator="cpu",
        devices=ranks // nodes,
        num_nodes=nodes,
        strategy=sharded(ranks // tp, tp, **strategy_options) if sharded else "ddp" if ranks > 1 else "auto",
        plugins=[_Launched(ranks // nodes), *[UnshardCheckpointIO()] * (kind == "plugin")],
        max_epochs=epochs,
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(callback, ModelCheckpoint) for callback in callbacks),
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        use_distributed_sampler=False,
        num_sanity_val_steps=0,
    )


class _Launched(LightningEnvironment):
    """The ranks exist already, `per_node` to a node."""

    creates_processes_externally = True

    def __init__(self, per_node):
        super().__init__()
        self._node, self._local = divmod(dist.get_rank() if dist.is_initialized() else 0, per_node)

    def node_rank(self):
        return self._node

    def local_rank(self):
        return self._local


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()


def weights(task):
    return {name: whole(tensor) for name, tensor in task.state_dict().items()}


def checkpoints(folder, **options):
    return ModelCheckpoint(folder, **{"save_last": True} | options)


def resumed(kind, path, epochs=3, callbacks=(), **options):
    task = Task(seed=1)
    trainer(kind, epochs, callbacks, **options).fit(task, ckpt_path=path)
    return {"weights": weights(task), "steps": task.steps, **task.loaded}


def message_of(action):
    try:
        action()
    except UnshardError as error:
        return str(error)
    return "nothing was refused"


def saved(kind, path, task, **options):
    run = trainer(kind, **options)
    run.fit(task)
    run.save_checkpoint(path)
    return run


def write_all(root):
    """Two epochs under each kind, each into a folder of its name. Then the special cases."""
    found = {}
    for name, kind, options in [
        ("plugin", "plugin", {"nodes": 2}),
        ("strategy", "strategy", {"nodes": 2}),
        ("strategy-file", "strategy", {"save_distributed_checkpoint": False}),
        ("stock", "stock", {}),
        ("stock-sharded", "stock-sharded", {}),
    ]:
        run = trainer(kind, 2, [checkpoints(root / name)], **options)
        run.fit(task := Task())
        state = run.optimizers[0].state
        moments = {f"{key}.exp_avg": whole(state[p]["exp_avg"]) for key, p in task.named_parameters() if p in state}
        found[name] = {"weights": weights(task), "moments": moments}

    saved("strategy", root / "odd.ckpt", Task(odd=ODD)).save_checkpoint(root / "odd-weights.ckpt", weights_only=True)
    saved("strategy", root / "edited.ckpt", task := Editing())
    found["before editing"] = weights(task)
    found["dropped on save"] = message_of(lambda: saved("strategy", root / "dropped.ckpt", Dropping()))
    found["drifted"] = message_of(lambda: saved("strategy", root / "dropped.ckpt", Drifting()))
    saved("strategy", root / "drifted.ckpt", Drifting(), replicas={"net.scale": "last"})
    saved("strategy", root / "shadow.ckpt", task := Task(), callbacks=[Shadow()])
    found["shadow"] = whole(task.net.embed.weight)
    task = Task()
    task.hparams["odd"] = task.net
    found["sharded object"] = message_of(lambda: saved("strategy", root / "dropped.ckpt", task))

    # One `last.ckpt` that is in turn Lightning's folder, ours, a file, a folder, a link, and a folder again.
    for epochs, (kind, last) in enumerate(
        [("stock-sharded", True), ("strategy", True), ("plugin", True), ("strategy", True), ("strategy", "link")], 1
    ):
        callback = checkpoints(root / "mixed", save_last=last, enable_version_counter=False)
        trainer(kind, epochs, [callback]).fit(task := Task(seed=epochs - 1), ckpt_path="last")
    saved("strategy", root / "mixed/last.ckpt", Task())
    found["mixed"] = task.steps

    own_disk = root / f"node{dist.get_rank()}"
    own_disk.mkdir()
    with contextlib.chdir(own_disk):
        saved("strategy", "last.ckpt", Task(), nodes=2, epochs=2)
        found["own disks"] = resumed("strategy", "last.ckpt", nodes=2)
    return found


def read_all(root, names):
    found = {}
    for kind in ("plugin", "strategy"):
        for name in names:
            found[kind, name] = resumed(kind, root / name / "last.ckpt")
        for verb in ("validate", "test"):
            evaluate = getattr(trainer(kind), verb)
            found[kind, verb] = evaluate(Task(seed=1), ckpt_path=root / kind / "last.ckpt", verbose=False)[0]["loss"]

    with torch.compiler.set_stance("force_eager"):
        run = trainer("strategy", 3, [checkpoints(root / "2d")], tp=2)
        run.fit(TwoDimensional(seed=1), ckpt_path=root / "strategy/last.ckpt")

    def validated(task, path, **options):
        trainer("strategy", **options).validate(task, ckpt_path=root / path, verbose=False)
        return task

    found["edited"] = weights(validated(Editing(seed=1), "edited.ckpt"))
    trainer("strategy", 2).fit(task := Editing(seed=1), ckpt_path=root / "edited.ckpt")
    found["steps without the frozen weight"] = task.steps
    validated(Task(), "shadow.ckpt", callbacks=[shadow := Shadow()])
    found["shadow"] = shadow.state
    found["odd"] = validated(Task(), "odd.ckpt", weights_only=False).loaded["hyper_parameters"]["odd"]
    found["untrusted"] = message_of(lambda: validated(Task(), "odd.ckpt"))
    found["dropped on load"] = message_of(lambda: validated(Dropping(), "strategy/last.ckpt"))
    found["other model"] = message_of(lambda: validated(Task(layers=3), "strategy/last.ckpt"))
    found["no optimizer"] = message_of(lambda: resumed("strategy", root / "odd-weights.ckpt"))
    return found
