"""A running DeepSpeed engine, against DeepSpeed's own accessors and against one process."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

import unshard
from tests.frameworks import deepspeed_jobs as jobs
from tests.frameworks.deepspeed_jobs import DENSE, MOMENTS, adam, grouped, start_engine, train_engine, truth_of
from tests.support import layouts
from tests.support.compare import assert_same_tensors
from tests.support.editing import assert_close, edit, edit_plain, plain_gradients
from tests.support.models import Net, batch, loss_of, train
from tests.support.ranks import run_ranks

CASES = {case: layout for case, layout in DENSE.items() if case not in ("zero2-elastic", "zero2-bf16")} | {
    "zero0-flat": (0, {}, jobs.BF16),
    "zero2-fp32-gradients": (2, {}, jobs.BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}),
    "zero3-hpz": (3, {"zero_hpz_partition_size": 3, "stage3_param_persistence_threshold": 12}, {}),
}
EDITABLE = [case for case in CASES if "offload" not in case]


def new_net(seed=0):
    return Net(seed, batch_norm=False)


def started(case, seed=0, **more):
    stage, zero, settings = CASES[case]
    net = new_net(seed)
    optimizer = adam(grouped(net))
    if case != "zero0-flat":
        return start_engine(net, optimizer, stage, zero, **settings, **more)
    # DeepSpeed flattens only for its FusedAdam, whose kernel would have to be compiled.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jobs.import_deepspeed().runtime.engine, "FusedAdam", torch.optim.AdamW)
        return start_engine(net, optimizer, stage, zero, **settings)


def backward(engine, step):
    loss = loss_of(engine(batch(step)[0]).float(), batch(step)[1])
    # Under ZeRO 0, this release's step divides by the loss scale although its backward pass does not multiply by it.
    unscaled = engine.fp16_enabled() and not engine.zero_optimization()
    engine.backward(loss * engine.optimizer.loss_scale if unscaled else loss)
    return loss.item()


def losses(engine, steps):
    return [(backward(engine, step), engine.step())[0] for step in steps]


def read(path):
    checkpoint = unshard.open(path)
    return {name: tensor.torch() for name, tensor in (checkpoint.model | checkpoint.optimizer).items()}


def truth(engine):
    if getattr(engine.optimizer, "round_robin_gradients", False):  # the accessors are linked as if without the shuffle
        with mock.patch.object(engine.optimizer, "bit16_groups", engine.optimizer.round_robin_bit16_groups):
            engine.optimizer._link_all_hp_params()
    found = truth_of(engine)
    if engine.zero_optimization_stage() == 0:  # which has no accessors
        found.moments = {}
        names = {parameter: name for name, parameter in engine.module.named_parameters()}
        for group, working in zip(engine.basic_optimizer.param_groups, grouped(engine.module), strict=True):
            for kind in (None, *MOMENTS):
                stepped = [engine.basic_optimizer.state[p][kind] if kind else p.detach() for p in group["params"]]
                runs = torch.cat([t.flatten() for t in stepped]).split([p.numel() for p in working["params"]])
                for parameter, run in zip(working["params"], runs, strict=True):
                    target, suffix = (found.moments, f".{kind}") if kind else (found.model, "")
                    target[names[parameter] + suffix] = run.view(parameter.shape)
        found.model["head.weight"] = found.model["embed.weight"]
    return found


def save_and_resume(case, root):
    engine = started(case)
    train_engine(engine, range(2))
    unshard.save(root / case, engine, engine.optimizer, sync=False)
    result = {"truth": truth(engine), "state": unshard.state_dict(engine), "stream": dict(unshard.stream(engine))}
    result["unbroken"] = losses(engine, range(2, 5))
    unshard.load(root / case, engine, engine.optimizer)
    result["rewound"] = losses(engine, range(2, 5))
    fresh = started(case, seed=1)
    with torch.no_grad():
        fresh(batch(0)[0])  # leaves ZeRO-3 with gathered copies
    unshard.load(root / case, fresh, fresh)
    return result | {"resumed": losses(fresh, range(2, 5))}


def edit_gradients(case):
    engine, seen = started(case), None
    if case not in EDITABLE:
        backward(engine, 0)
        with (
            pytest.raises(unshard.UnsupportedError, match="out of reach with offload_optimizer"),
            unshard.gradients(engine),
        ):
            pass
        return None
    for step in range(2):
        with pytest.raises(unshard.UsageError, match="no gradients yet"), unshard.gradients(engine):
            pass
        backward(engine, step)
        with unshard.gradients(engine) as grads:
            seen = seen or {name: grad.float().clone() for name, grad in grads.items()}
            edit(grads)
        engine.step()
    return seen, truth(engine)


def three_ranks(root):
    results = {case: save_and_resume(case, root) | {"edited": edit_gradients(case)} for case in CASES}
    engine = started("zero3")
    train_engine(engine, range(2))
    engine.save_checkpoint(root / "own")
    return results


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("deepspeed-live")
    return root, run_ranks(3, three_ranks, root, timeout=550)[0]


@pytest.mark.parametrize("case", CASES)
def test_the_masters_and_their_moments_are_saved(job, case):
    root, results = job
    want = results[case]["truth"]
    assert_same_tensors(results[case]["state"], want.model)
    assert_same_tensors(results[case]["stream"], want.model)
    saved = {name: tensor for name, tensor in read(root / case).items() if not name.endswith(".step")}
    assert_same_tensors(saved, want.model | want.moments)
    assert saved["embed.weight"].dtype == torch.float32


@pytest.mark.parametrize("case", CASES)
def test_losses_after_a_load_are_those_of_an_unbroken_run(job, case):
    result = job[1][case]
    assert result["resumed"] == result["rewound"] == result["unbroken"]


@pytest.mark.parametrize("case", EDITABLE)
def test_an_edit_trains_as_in_one_process(job, case):
    seen, trained = job[1][case]["edited"]
    net, first = new_net(), None
    optimizer = adam(grouped(net))
    for step in range(2):
        optimizer.zero_grad()
        loss_of(net(batch(step)[0]), batch(step)[1]).backward()
        first = first or {name: grad.clone() for name, grad in plain_gradients(net).items()}
        edit_plain(net)
        optimizer.step()
    moments = {
        f"{name}.exp_avg": optimizer.state[p]["exp_avg"] for name, p in net.named_parameters() if p.requires_grad
    }
    got = {name: trained.moments[name] for name in moments}
    assert not got["layers.1.fc.weight.exp_avg"].any()
    if CASES[case][2]:  # 16 bits
        assert_close(seen, first, atol=0.03, rtol=0.05)
        assert_close(got, moments, atol=3e-4, rtol=0.05)
    else:
        assert_close(seen, first, atol=1e-5)
        assert_close(got, moments, atol=1e-7)
        assert_close(trained.model, net.state_dict())


def resume_on_two_ranks(root):
    results = {}
    for source in ("own", "zero3"):
        model = layouts.shard(new_net(seed=1), layouts.init_device_mesh("cpu", (2,)))
        optimizer = adam(grouped(model))
        unshard.load(root / source, model, optimizer)
        train(model, optimizer, [2])
        results[f"fsdp2 from {source}"] = unshard.state_dict(model)
    for case in ("zero1", "zero3"):
        engine = started(case, seed=1)
        unshard.load(root / "plain.pt", engine, engine)
        train_engine(engine, [2])
        plain = unshard.gather(engine, into=new_net)
        results[f"{case} from one process"] = plain and plain.state_dict()
    load_without_an_optimizer(root)
    refuse_what_would_be_wrong(root)
    return results


@torch.no_grad()
def load_without_an_optimizer(root):
    engine, plain, tokens = start_engine(new_net(seed=1), None, 3), new_net(), batch(0)[0]
    engine(tokens)
    unshard.load(root / "plain.pt", engine)
    plain.load_state_dict(torch.load(root / "plain.pt")["model_state_dict"])
    assert torch.equal(engine(tokens), plain(tokens))


def refuse_what_would_be_wrong(root):
    for case in ("zero0-fp16", "zero1"):
        engine = started(case)
        with pytest.raises(unshard.UsageError, match="pass the DeepSpeed engine"):
            unshard.load(root / "plain.pt", engine.module)
        engine.destroy()
        assert_same_tensors(unshard.state_dict(engine.module, everywhere=True), engine.module.state_dict())
    for case in ("zero1", "zero3"):
        engine = started(case, gradient_accumulation_steps=2)
        with pytest.raises(unshard.UsageError, match="pass the DeepSpeed engine"):
            unshard.state_dict(engine.module.embed)
        with pytest.raises(unshard.UsageError, match="alone=True is refused"):
            unshard.state_dict(engine, alone=True)
        backward(engine, 0)
        with pytest.raises(unshard.UnsupportedError, match="last micro-batch"), unshard.gradients(engine):
            pass
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer as split_groups
    from deepspeed.pipe import PipelineModule

    mixture = jobs.Mixture(ep_size=2)
    with pytest.raises(unshard.UnsupportedError, match="expert parallelism"):
        unshard.state_dict(start_engine(mixture, adam(split_groups(grouped(mixture))), 0))
    jobs.forget_groups()
    stages = PipelineModule([jobs.Block(), jobs.Block()], dist.get_world_size(), loss_fn=loss_of)
    with pytest.raises(unshard.UnsupportedError, match="pipeline parallelism"):
        unshard.state_dict(start_engine(stages, adam(grouped(stages)), 0))


@pytest.fixture(scope="module")
def resumed(job):
    net = new_net()
    optimizer = adam(grouped(net))
    train(net, optimizer, range(2))
    unshard.save(job[0] / "plain.pt", net, optimizer)
    train(net, optimizer, [2])
    return run_ranks(2, resume_on_two_ranks, job[0], timeout=550)[0], net.state_dict()


@pytest.mark.parametrize(
    "way", ["fsdp2 from own", "fsdp2 from zero3", "zero1 from one process", "zero3 from one process"]
)
def test_the_next_adam_step_in_another_layout_is_that_of_one_process(resumed, way):
    results, want = resumed
    assert_close(results[way], want, atol=2e-5, rtol=0)


def rewind_to_the_start(root):
    reports = {}
    for case in ("zero1", "zero3"):
        engine = started(case)
        unshard.save(root / case, engine, engine.optimizer, sync=False)
        untrained = unshard.load(root / case, engine, engine.optimizer).inexact
        first = losses(engine, range(3))
        trained = unshard.load(root / case, engine, engine.optimizer).inexact
        reports[case] = untrained, trained, first, losses(engine, range(3))
    return reports


def test_a_load_says_when_it_empties_the_moments(tmp_path):
    for untrained, trained, first, again in run_ranks(2, rewind_to_the_start, tmp_path, timeout=200)[0].values():
        assert not untrained
        assert ["is empty" in line for line in trained] == [True]
        assert again == first


def scheduled_engine(stage, has_loss_scale):
    schedule = {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 12, "warmup_type": "linear"}}
    scaling = {"enabled": has_loss_scale, "initial_scale_power": 18, "hysteresis": 1, "loss_scale_window": 3}
    return start_engine(net := new_net(), adam(grouped(net)), stage, scheduler=schedule, fp16=scaling)


def course(engine, steps):
    return [(*losses(engine, [step]), *engine.get_lr(), getattr(engine.optimizer, "loss_scale", 1)) for step in steps]


def stop_and_go_on(path, stage, has_loss_scale, resumes):
    engine = scheduled_engine(stage, has_loss_scale)
    if resumes:
        assert unshard.load(path, engine, engine).extra == {}
    else:
        course(engine, range(7))
        unshard.save(path, engine, engine)
    return course(engine, range(7, 12)), engine.global_steps, engine.skipped_steps


@pytest.mark.parametrize(("stage", "has_loss_scale"), [(0, False), (2, True), (3, True)])
def test_counters_loss_scale_and_scheduler_go_on_with_other_ranks(tmp_path, stage, has_loss_scale):
    unbroken = run_ranks(2, stop_and_go_on, tmp_path / "step-7", stage, has_loss_scale, False)[0]
    resumed = run_ranks(4, stop_and_go_on, tmp_path / "step-7", stage, has_loss_scale, True)[0]
    assert resumed == unbroken and bool(unbroken[2]) == has_loss_scale
