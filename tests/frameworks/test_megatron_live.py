"""A Megatron job stops, and goes on under other tensor, pipeline and data parallelism, with its real optimizers.

Its kernels need a GPU, so gradients come from a formula: a function of each weight and of the step. That is the same
in every layout, and makes each step depend on the masters, both moments, the count and the learning rate.
"""

import pytest
import torch

import unshard
from tests.frameworks.megatron_jobs import build, without_cuda
from tests.support.compare import assert_same_tensors
from tests.support.ranks import run_ranks


def start(kind, layout, dtype, distributed, lr=0.01):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    model = build(kind, **layout).to(dtype)
    config = DistributedDataParallelConfig(use_distributed_optimizer=distributed, grad_reduce_in_fp32=True)
    ddp = DistributedDataParallel(model.config, config, model)
    precision = {"bf16": dtype is torch.bfloat16, "fp16": dtype is torch.float16, "params_dtype": dtype}
    scaling = {"initial_loss_scale": 4.0, "loss_scale_window": 4}
    settings = OptimizerConfig(
        lr=lr, min_lr=0.0, clip_grad=0.0, use_distributed_optimizer=distributed, **precision, **scaling
    )
    optimizer = get_megatron_optimizer(settings, [ddp])
    return ddp, optimizer, OptimizerParamScheduler(optimizer, 0.0, lr, 0.0, 2, 20, "linear", 0.1, 0.1, 20, "constant")


def train(ddp, optimizer, scheduler, steps):
    for step in steps:
        for parameter in ddp.parameters():
            parameter.main_grad.copy_(parameter.detach().float() * (step + 1) + 0.25)
        optimizer.step()
        scheduler.step(1)


def snapshot(path, ddp, optimizer, scheduler):
    unshard.save(path, ddp, optimizer, extra={"scheduler": scheduler})
    unshard.save(f"{path}-working.pt", working_copies(ddp))


def working_copies(ddp):
    for parameter in ddp.parameters():
        vars(parameter).pop("main_param", None), vars(parameter).pop("main_param_sharded", None)
    return ddp.module


def first_job(root, kind, layout, dtype, distributed):
    with without_cuda():
        job = start(kind, layout, dtype, distributed)
        unshard.load(root / "initial", job[0])
        train(*job, range(3))
        unshard.save(root / "step-3", *job[:2], extra={"scheduler": job[2]})
        train(*job, range(3, 8))
        snapshot(root / "unbroken", *job)


def second_job(root, kind, layout, dtype, distributed):
    with without_cuda():
        job = start(kind, layout, dtype, distributed)
        report = unshard.load(root / "step-3", *job[:2], extra={"scheduler": job[2]}, rng=False)
        train(*job, range(3, 8))
        snapshot(root / "resumed", *job)
    return report.inexact


def save_initial(path, kind):
    with without_cuda():
        model = build(kind)
        for parameter in model.parameters():
            parameter.data.normal_()
        unshard.save(path, model)


def tensors(path):
    checkpoint = unshard.open(path)
    return {name: tensor.torch() for name, tensor in (checkpoint.model | checkpoint.optimizer).items()}


@pytest.mark.parametrize(
    ("kind", "dtype", "before", "after"),
    [
        ("dense", torch.bfloat16, (4, {"tp": 2}, True), (2, {"pp": 2}, True)),
        ("dense", torch.bfloat16, (2, {"pp": 2}, False), (3, {}, True)),
        ("dense", torch.float16, (3, {}, True), (4, {"tp": 2, "pp": 2}, False)),
        ("dense", torch.float32, (2, {}, True), (4, {"tp": 2}, True)),
        ("experts", torch.bfloat16, (4, {"ep": 2}, True), (1, {}, False)),
        ("experts", torch.float32, (1, {}, False), (2, {"ep": 2}, False)),
    ],
)
def test_five_more_steps_in_another_layout(tmp_path, kind, dtype, before, after):
    run_ranks(1, save_initial, tmp_path / "initial", kind)
    run_ranks(before[0], first_job, tmp_path, kind, before[1], dtype, before[2])
    assert run_ranks(after[0], second_job, tmp_path, kind, after[1], dtype, after[2])[0] == []
    for ending in ("", "-working.pt"):
        assert_same_tensors(tensors(tmp_path / f"resumed{ending}"), tensors(tmp_path / f"unbroken{ending}"))
    assert not unshard.diff(tmp_path / "resumed", tmp_path / "step-3").equal


def load_weights_and_step(path, distributed):
    with without_cuda():
        ddp, optimizer, _ = start("dense", {"tp": 2}, torch.bfloat16, distributed, lr=0.0)
        if distributed:
            with pytest.raises(unshard.UsageError, match="would undo the load"):
                unshard.load(path, ddp.module)
        unshard.load(path, ddp)
        optimizer.step()
        return unshard.state_dict(working_copies(ddp))


@pytest.mark.parametrize("distributed", [False, True])
def test_a_load_of_weights_alone_survives_the_next_step(tmp_path, distributed):
    run_ranks(1, save_initial, tmp_path / "initial", "dense")
    got = run_ranks(4, load_weights_and_step, tmp_path / "initial", distributed)[0]
    want = {name: tensor.bfloat16() for name, tensor in tensors(tmp_path / "initial").items()}
    assert_same_tensors({name: got[name] for name in want}, want)


class Quantized(torch.Tensor):
    """As Transformer Engine's FP8 parameters do, it has no memory of its own, and every operation gives a copy."""

    def __new__(cls, values):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)

    def __init__(self, values):
        self.values = values

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        if operation is torch.ops.aten.detach.default:
            return cls(args[0].values)
        return operation(*(one.values.clone() if isinstance(one, cls) else one for one in args), **(kwargs or {}))


def load_into_quantized(path):
    with without_cuda():
        layer = (model := build("dense", tp=2)).decoder.layers[0].self_attention.linear_proj
        layer.weight = torch.nn.Parameter(Quantized(layer.weight.detach()))
        with pytest.raises(unshard.UnsupportedError, match="linear_proj"):
            unshard.load(path, model)


def test_a_parameter_without_memory_of_its_own_is_refused(tmp_path):
    run_ranks(1, save_initial, tmp_path / "initial", "dense")
    run_ranks(2, load_into_quantized, tmp_path / "initial")
