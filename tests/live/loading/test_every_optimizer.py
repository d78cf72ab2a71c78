"""Whatever `torch.save` of a state dict resumes exactly, unshard resumes exactly. On another layout it may refuse."""

import io
import random
import warnings
from collections import Counter
from copy import deepcopy

import numpy
import pytest
import pytorch_optimizer
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim import lr_scheduler

import unshard
from tests.support.ranks import run_ranks

BEFORE, AFTER = 6, 5
OPTIMIZERS = {
    f"torch.{name}": kind
    for name, kind in vars(torch.optim).items()
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
} | {
    kind.__name__: kind
    for kind in pytorch_optimizer.optimizer.OPTIMIZERS.values()
    if kind.__module__.startswith("pytorch_opt")
}
WRAPPERS = ("Lookahead", "OrthoGrad", "TRAC", "ScheduleFreeWrapper", "Magma")
SHARPNESS_AWARE = ("SAM", "FriendlySAM", "LookSAM", "SSAM")
# What a class needs to be built at all, and settings that make it use all of its state within a few steps.
SETTINGS = {
    "torch.SGD": {"momentum": 0.9},
    "BSAM": {"num_data": 6},
    "Ranger21": {"num_iterations": 100},
    "GaLore": {"rank": 2, "update_proj_gap": 4, "scale": 1.0, "projection_type": "std"},
    "Fira": {"rank": 2, "update_proj_gap": 4, "scale": 1.0, "projection_type": "std"},
}
REPLICATING = ("DeMo", "DistributedMuon")  # these exchange whole tensors themselves
NAMES = sorted({*OPTIMIZERS, *WRAPPERS, *SHARPNESS_AWARE})


def seed(number):
    torch.manual_seed(number), random.seed(number), numpy.random.seed(number)


def optimizer_for(name, model):
    kind, settings = OPTIMIZERS.get(name) or getattr(pytorch_optimizer, name), SETTINGS.get(name, {})
    if name in WRAPPERS:
        return kind(torch.optim.AdamW(model.parameters(), lr=0.01))
    if name in SHARPNESS_AWARE:
        return kind(model.parameters(), torch.optim.AdamW, lr=0.01)
    attempts = [model.parameters(), [{"params": list(model.parameters()), "use_muon": True}], model]
    for parameters in attempts[:-1]:
        try:
            return kind(parameters, **settings)
        except Exception:
            pass
    return kind(attempts[-1], **settings)


def build(name, wrap=lambda model: model):
    seed(0)
    has_bias = "Muon" not in name and name != "SpectralSphere"  # which take only matrices
    width = 6 if name == "DistributedMuon" else 12  # gloo gathers only tensors of one shape
    model = nn.Sequential(nn.Linear(6, width, has_bias), nn.Tanh(), nn.Linear(width, 6, has_bias))
    if name == "torch.SparseAdam":
        model = nn.Sequential(nn.Embedding(6, 6, sparse=True))
    optimizer = optimizer_for(name, wrapped := wrap(model))
    getattr(optimizer, "train", lambda: None)()
    return wrapped, optimizer


def train(model, optimizer, steps):
    inputs = torch.arange(6) if isinstance(next(unshard.unwrap(model).children()), nn.Embedding) else torch.eye(6)
    losses = []

    @torch.enable_grad()
    def closure():
        optimizer.zero_grad()
        loss = (model(inputs) - torch.eye(6).flip(0)).square().mean()
        loss.backward(create_graph=type(optimizer).__name__ in ("AdaHessian", "SophiaH"))
        return loss

    for _ in range(steps):
        losses.append(closure().item())
        needs_closure = type(optimizer).__name__ in ("LBFGS", "AliG", "BSAM", *SHARPNESS_AWARE)
        optimizer.step(closure) if needs_closure else optimizer.step()
    return losses


def random_state():
    return torch.get_rng_state(), random.getstate(), numpy.random.get_state()


def reference(name, wrap, path):
    """Saves to `path`. Returns the losses of the unbroken run, and whether `torch.save` gives the same."""
    try:
        model, optimizer = build(name, wrap)
        train(model, optimizer, BEFORE)
    except Exception:
        return None, False
    try:
        torch.save((model.state_dict(), optimizer.state_dict(), random_state()), file := io.BytesIO())
    except Exception:
        file = None
    try:
        unshard.save(path, model, optimizer, sync=False)
    except unshard.UnsupportedError as error:
        return error, False
    unbroken = train(model, optimizer, AFTER)
    try:
        model, optimizer = build(name, wrap)
        weights, state, (of_torch, of_python, of_numpy) = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        model.load_state_dict(weights), optimizer.load_state_dict(state)
        torch.set_rng_state(of_torch), random.setstate(of_python), numpy.random.set_state(of_numpy)
        return unbroken, train(model, optimizer, AFTER) == unbroken
    except Exception:
        return unbroken, False


def outcomes_in_one_layout(folder):
    warnings.simplefilter("ignore")
    wrap = nn.parallel.DistributedDataParallel if dist.is_initialized() else lambda model: model
    outcomes = {}
    for name in NAMES:
        unbroken, is_exact = reference(name, wrap, folder / name)
        if isinstance(unbroken, Exception):
            outcomes[name] = f"not saved: {unbroken}"
        elif not is_exact:
            outcomes[name] = "does not step" if unbroken is None else "torch.save is not exact"
        else:
            try:
                unshard.load(folder / name, *(job := build(name, wrap)))
                outcomes[name] = "equal" if train(*job, AFTER) == unbroken else "different"
            except Exception as error:
                outcomes[name] = repr(error)
    return outcomes


def require(outcomes, allowed, least, record_property):
    counts = Counter(outcomes.values())
    record_property("outcomes", dict(counts))
    print(dict(counts), [name for name, outcome in outcomes.items() if outcome == "does not step"])
    assert not {
        name: outcome for name, outcome in outcomes.items() if outcome not in ("equal", "does not step", *allowed)
    }
    assert counts["equal"] >= least


def test_in_one_process(tmp_path, record_property):
    require(outcomes_in_one_layout(tmp_path), ["torch.save is not exact"], 110, record_property)


@pytest.mark.slow
def test_under_ddp(tmp_path, record_property):
    require(run_ranks(2, outcomes_in_one_layout, tmp_path)[1], ["torch.save is not exact"], 105, record_property)


def save_sharded(folder):
    warnings.simplefilter("ignore")
    return {name: reference(name, fully_shard, folder / name) for name in NAMES if name not in REPLICATING}


def resume_sharded(folder, references):
    """Returns each outcome. The sums of three ranks round differently, so a resume by `torch.save` gives no bits."""
    warnings.simplefilter("ignore")
    outcomes = {}
    for name, (unbroken, is_exact) in references.items():
        if not is_exact:
            refused = isinstance(unbroken, unshard.UnshardError)
            outcomes[name] = "refused" if refused else "torch.save is not exact" if unbroken else "does not step"
            continue
        model, optimizer = build(name, fully_shard)
        before = deepcopy(unshard.state_dict(model, everywhere=True))
        try:
            unshard.load(folder / name, model, optimizer)
        except (unshard.MismatchError, unshard.UnsupportedError):
            after = unshard.state_dict(model, everywhere=True)
            outcomes[name] = "refused" if all(map(torch.equal, before.values(), after.values())) else "half loaded"
            continue
        is_equal = train(model, optimizer, AFTER) == pytest.approx(unbroken, rel=2e-6)
        fresh = train(*build(name, fully_shard), BEFORE + AFTER)[BEFORE:]
        outcomes[name] = (
            "equal" if is_equal else "different" if fresh == pytest.approx(unbroken, rel=2e-6) else "varies"
        )
    return outcomes


@pytest.mark.slow
def test_under_fsdp2_from_two_ranks_to_three(tmp_path, record_property):
    """One that `varies` computes something else on three ranks even without a resume."""
    references = run_ranks(2, save_sharded, tmp_path)[0]
    outcomes = run_ranks(3, resume_sharded, tmp_path, references)[0]
    require(outcomes, ["torch.save is not exact", "refused", "varies"], 60, record_property)


SCHEDULERS = {
    "LambdaLR": ([lambda step: 0.9**step, lambda step: 1 / (1 + step)],),
    "MultiplicativeLR": (lambda step: 0.9,),
    "StepLR": (4,),
    "MultiStepLR": ([3, 8],),
    "ConstantLR": (0.5, 8),
    "LinearLR": (0.1, 1.0, 9),
    "ExponentialLR": (0.9,),
    "PolynomialLR": (12,),
    "CosineAnnealingLR": (12,),
    "CosineAnnealingWarmRestarts": (4, 2),
    "CyclicLR": (0.001, 0.1, 4),
    "OneCycleLR": (0.1, 12),
    "ReduceLROnPlateau": ("max", 0.5, 3),
    "SequentialLR": None,
    "ChainedScheduler": None,
}


def test_no_scheduler_is_left_out():
    assert set(SCHEDULERS) == set(lr_scheduler.__all__) - {"LRScheduler"}


@pytest.mark.parametrize("to", ["sharded", "torch", "dcp"])
@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler(name, to, tmp_path):
    def job():
        model, _ = build("torch.SGD")
        optimizer = torch.optim.AdamW([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": 0.1}])
        if SCHEDULERS[name] is not None:
            return model, optimizer, getattr(lr_scheduler, name)(optimizer, *SCHEDULERS[name])
        inner = [
            lr_scheduler.LambdaLR(optimizer, lambda step: 0.1 + step / 9),
            lr_scheduler.ExponentialLR(optimizer, 0.9),
        ]
        if name == "SequentialLR":
            return model, optimizer, lr_scheduler.SequentialLR(optimizer, inner, [8])
        return model, optimizer, lr_scheduler.ChainedScheduler(inner)

    def go_on(model, optimizer, scheduler, steps):
        for _ in range(steps):
            (loss,) = train(model, optimizer, 1)
            scheduler.step(loss) if name == "ReduceLROnPlateau" else scheduler.step()
            yield loss

    model, optimizer, scheduler = old = job()
    list(go_on(*old, BEFORE))
    unshard.save(tmp_path / "saved", model, optimizer, extra={"scheduler": scheduler}, to=to, sync=False)
    model, optimizer, scheduler = new = job()
    unshard.load(tmp_path / "saved", model, optimizer, extra={"scheduler": scheduler})
    assert list(go_on(*new, AFTER)) == list(go_on(*old, AFTER))
