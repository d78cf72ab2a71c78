import copy
import random

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from peft.optimizers import create_lorafa_optimizer
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.layouts import adam, new_net, shard, single_process, start
from tests.support.models import Net, batch, train
from tests.support.pretrained import TOKENS
from tests.support.ranks import run_ranks
from tests.support.tiny import adapted, tiny


def saved_as(path, state):
    torch.save(state, path)
    return path


def test_names_and_shapes_are_checked_before_anything_changes(tmp_path):
    net, state = Net(1), Net().state_dict()
    cases = {
        r"checkpoint lacks 1 tensor: 'gate\.weight'": {k: v for k, v in state.items() if k != "gate.weight"},
        "model lacks 1 tensor: 'spare'": state | {"spare": torch.ones(1)},
        r"shape of 'gate\.weight'": state | {"gate.weight": torch.ones(2, 10)},
        "their values differ": state | {"head.weight": state["head.weight"] + 1},
    }
    for message, wrong in cases.items():
        with pytest.raises(unshard.MismatchError, match=message):
            unshard.load(saved_as(tmp_path / "wrong.pt", wrong), net)
        assert_same_tensors(net.state_dict(), Net(1).state_dict())
    report = unshard.load(
        saved_as(tmp_path / "part.pt", {"gate.weight": state["gate.weight"], "a.b": torch.ones(1)}), net, strict=False
    )
    assert report.unexpected == ["a.b"] and set(report.missing) == set(state) - {"gate.weight"}
    assert_same_tensors(net.state_dict(), Net(1).state_dict() | {"gate.weight": state["gate.weight"]})


def test_matching_nothing_is_an_error_that_names_the_prefix(tmp_path):
    path, net = saved_as(tmp_path / "prefixed.pt", {f"model.{k}": v for k, v in Net().state_dict().items()}), Net(1)
    with pytest.raises(unshard.MismatchError, match=r"No name.*rename=\{r'\^model\\\.': ''\}"):
        unshard.load(path, net, strict=False)
    unshard.load(path, net, rename={r"^model\.": ""})
    assert_same_tensors(net.state_dict(), Net().state_dict())


def test_wrappers_and_real_children_named_module_need_no_editing(tmp_path):
    def nested(seed, wrap):
        return nn.ModuleDict({"module": nn.ModuleDict({"encoder": wrap(Net(seed))})})

    for saving, loading in ((nn.DataParallel, lambda m: m), (lambda m: m, nn.DataParallel)):
        model = nested(1, loading)
        unshard.load(saved_as(tmp_path / "model.pt", nested(0, saving).state_dict()), model)
        assert_same_tensors(model.state_dict(), nested(0, loading).state_dict())


def test_a_tie_that_the_file_omits_and_another_dtype_are_loaded(tmp_path):
    save_file({k: v for k, v in Net().state_dict().items() if k != "embed.weight"}, tmp_path / "model.safetensors")
    net = Net(1).bfloat16()
    assert "with rounding" in unshard.load(tmp_path / "model.safetensors", net).notices[0]
    assert_same_tensors(net.state_dict(), Net().bfloat16().state_dict())


def with_cache():
    net = Net()
    net.register_buffer("cache", torch.arange(4.0), persistent=False)
    return net


def load_into_meta(path):
    def on_meta():
        with torch.device("meta"):
            model = with_cache()
        return shard(model) if dist.is_initialized() else model

    model = on_meta()
    optimizer = adam(model.parameters())
    with pytest.raises(unshard.UsageError, match=r"'cache' would stay uninitialised.*init="):
        unshard.load(path, model, device="cpu")
    assert model.gate.weight.is_meta
    with pytest.raises(unshard.UsageError, match="init= left 'cache' uninitialised"):
        unshard.load(path, on_meta(), device="cpu", init=lambda module: module.cache[:2].zero_())
    with pytest.raises(unshard.UsageError, match=r"'gate\.weight'.* would stay uninitialised"):
        unshard.load(path, on_meta(), device="cpu", exclude="gate.*")
    unshard.load(path, model, optimizer, device="cpu", init=lambda module: module.cache.copy_(torch.arange(4.0)))
    assert model.head.weight is model.embed.weight and model.cache.tolist() == [0, 1, 2, 3]
    return train(model, optimizer, range(2, 5))


def test_a_meta_model_gets_memory_and_keeps_its_optimizer(tmp_path):
    net = Net()
    optimizer = adam(net.parameters())
    train(net, optimizer, range(2))
    unshard.save(tmp_path / "saved", net, optimizer)
    want = train(net, optimizer, range(2, 5))
    assert load_into_meta(tmp_path / "saved") == want
    assert run_ranks(3, load_into_meta, tmp_path / "saved")[0] == pytest.approx(want, rel=1e-5)


def load_after_evaluating(path):
    outputs = []
    for layout in ("fsdp1", "fsdp2"):
        model = start(layout, seed=1).model
        with torch.no_grad():
            model(batch(0)[0])
            unshard.load(path, model)
            outputs.append(model(batch(0)[0]))
    return outputs


def test_gathered_copies_do_not_hide_a_load(tmp_path):
    for output in run_ranks(2, load_after_evaluating, saved_as(tmp_path / "model.pt", new_net().state_dict()))[1]:
        assert torch.equal(output, new_net()(batch(0)[0]))


def save_pipeline_with_dcp(folder):
    job = start("gpipe")
    job.train(range(2))
    model, optimizer = get_state_dict(job.modules[0], job.optimizer)
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)


def resume_as_fsdp2(folder):
    job = start("fsdp2", seed=1)
    job.optimizer.param_groups[0]["lr"] = 5.0
    unshard.load(folder, job.model, job.optimizer)
    return job.train(range(2, 5))


def test_a_pipelines_dcp_checkpoint_resumes_in_another_layout(tmp_path):
    run_ranks(2, save_pipeline_with_dcp, tmp_path)
    want = train(*single_process(range(2)), range(2, 5))
    assert run_ranks(3, resume_as_fsdp2, tmp_path)[0] == pytest.approx(want, rel=1e-4)


def grouped(net, kind, **options):
    decayed = [p for p in net.parameters() if p.ndim > 1]
    return kind(
        [{"params": decayed, "weight_decay": 0.1}, {"params": [p for p in net.parameters() if p.ndim <= 1]}], **options
    )


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (torch.optim.SGD, {"lr": 0.1, "momentum": 0.9}),
        (torch.optim.Adam, {"lr": torch.tensor(0.01), "amsgrad": True, "foreach": False}),
        (torch.optim.AdamW, {"fused": True}),
        (torch.optim.NAdam, {}),
        (torch.optim.Adagrad, {}),
        (torch.optim.Adafactor, {}),
        (torch.optim.ASGD, {}),
    ],
)
def test_stock_optimizers_resume_exactly(tmp_path, kind, options):
    def fresh(seed):
        net = Net(seed)
        net.scale = nn.Parameter(net.scale)  # without dimensions
        optimizer = grouped(net, kind, **copy.deepcopy(options))
        return net, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)

    def run(net, optimizer, scheduler, steps):
        return [(train(net, optimizer, [step]), scheduler.step()) for step in steps]

    first, second = fresh(0), fresh(1)
    run(*first, range(2))
    unshard.save(tmp_path / "saved", *first[:2], extra={"scheduler": first[2]})
    unshard.load(tmp_path / "saved", *second[:2], extra={"scheduler": second[2]})
    assert run(*second, range(2, 6)) == run(*first, range(2, 6))


def test_optimizer_state_that_does_not_fit_is_refused(tmp_path):
    net = Net()
    optimizer = grouped(net, torch.optim.AdamW)
    train(net, optimizer, range(1))
    unshard.save(tmp_path / "named", net, optimizer)
    unshard.save(tmp_path / "weights", net)
    by_position = saved_as(tmp_path / "stock.pt", {"model": net.state_dict(), "optimizer": optimizer.state_dict()})
    other = Net(1)
    backwards = grouped(other, torch.optim.AdamW)
    backwards.param_groups[0]["params"].reverse()
    cases = [
        (by_position, adam(other.parameters()), "keyed by position, and does not fit: its groups"),
        (by_position, backwards, "the state at position 0"),
        (tmp_path / "named", adam(other.parameters()), "saved with different 'weight_decay'"),
        (tmp_path / "named", grouped(other, torch.optim.SGD), "another kind of optimizer"),
        (tmp_path / "named", adam(Net().parameters()), "parameters that the model lacks"),
        (tmp_path / "weights", backwards, "holds no optimizer state"),
    ]
    for path, wrong, message in cases:
        with pytest.raises(unshard.UsageError if "model lacks" in message else unshard.MismatchError, match=message):
            unshard.load(path, other, wrong)
        assert_same_tensors(other.state_dict(), Net(1).state_dict())
        assert not wrong.state
    unshard.load(tmp_path / "named", other, backwards)  # names make the order irrelevant
    assert train(other, backwards, range(1, 4)) == train(net, optimizer, range(1, 4))


class Loader:
    def __init__(self, position):
        self.position = position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def draws():
    return torch.rand(1).item(), random.random(), random.gauss(0, 1), numpy.random.rand()


def save_everything(folder):
    rank = dist.get_rank()
    torch.manual_seed(rank), random.seed(rank), numpy.random.seed(rank)
    draws()
    scaler = torch.amp.GradScaler("cpu", init_scale=8.0)
    extra = {"step": 7, "scaler": scaler, "ema": shard(Net(5))}
    unshard.save(folder, shard(Net()), extra=extra, per_rank={"loader": Loader(10 + rank), "seen": rank})
    return draws()


def load_everything(folder):
    model, loader, scaler, ema = DistributedDataParallel(Net(1)), Loader(0), torch.amp.GradScaler("cpu"), shard(Net(6))
    arguments = {"extra": {"scaler": scaler, "ema": ema}, "per_rank": {"loader": loader}}
    if dist.get_world_size() == 2:
        report = unshard.load(folder, model, **arguments)
    else:
        with pytest.raises(unshard.MismatchError, match=r"saved by 2 ranks.*loaded by 3.*if_resized='skip'"):
            unshard.load(folder, model, **arguments)
        assert_same_tensors(model.module.state_dict(), Net(1).state_dict())
        assert unshard.load(folder, model, **arguments, if_resized="skip").all_ranks == []
        report = unshard.load(folder, model, **arguments, if_resized="all")
    drawn = draws()
    assert scaler.get_scale() == 8 and report.extra == {"step": 7} and report.saved_with.step == 7
    assert_same_tensors(unshard.state_dict(ema, everywhere=True), Net(5).state_dict())
    return report, loader.position, drawn


def test_other_state_comes_back_or_is_accounted_for(tmp_path):
    unbroken = run_ranks(2, save_everything, tmp_path)
    for rank, (report, position, drawn) in enumerate(run_ranks(2, load_everything, tmp_path)):
        assert (report.inexact, report.per_rank, position, drawn) == ([], {"seen": rank}, 10 + rank, unbroken[rank])
    for report, position, _ in run_ranks(3, load_everything, tmp_path):
        assert position == 0 and report.saved_with.world_size == 2
        assert report.all_ranks == [{"loader": {"position": 10 + rank}, "seen": rank} for rank in range(2)]
        assert [text.split(" is not")[0] for text in report.inexact] == ["The per_rank state", "The RNG state"]


def test_an_optimizer_that_keys_its_own_state_resumes_with_frozen_parameters_and_adapters(tmp_path):
    def start_with(seed):
        model = adapted(tiny("LlamaForCausalLM"), target_modules=["q_proj"])
        torch.manual_seed(seed)
        for name, parameter in model.named_parameters():
            if "lora_A" in name:
                nn.init.normal_(parameter)
        return model, create_lorafa_optimizer(model, r=3, lora_alpha=5, lr=0.01)

    def step(model, optimizer):
        optimizer.zero_grad()
        model(TOKENS).logits.square().mean().backward()
        optimizer.step()
        return model.state_dict()

    step(*(first := start_with(0)))
    unshard.save(tmp_path / "step", *first, trainable_only=True)
    unshard.load(tmp_path / "step", *(second := start_with(1)), trainable_only=True)
    assert_same_tensors(step(*second), step(*first))


def test_loading_weights_alone_leaves_the_generators(tmp_path):
    unshard.save(tmp_path, Net())
    saved = draws()
    unshard.load(tmp_path, Net())
    assert draws() != saved
    unshard.load(tmp_path, Net(), rng=True)
    assert draws() == saved
    with pytest.raises(unshard.MismatchError, match="no entry 'loader'"):
        unshard.load(tmp_path, Net(), extra={"loader": Loader(0)})


def large():
    torch.manual_seed(0)
    return nn.Linear(2048, 2048 + 513, bias=False)


def load_damaged(paths):
    for sound, damaged in paths:
        model = fully_shard(large())
        assert unshard.load(sound, model).notices == []
        with pytest.raises(unshard.DamageError, match=r"CRC mismatch.*partly overwritten"):
            unshard.load(damaged, model)


def test_checksums_are_checked_even_where_no_rank_reads_all_that_they_cover(tmp_path):
    for name in ("sound", "damaged"):
        unshard.save(tmp_path / name, large(), sync=False)
        torch.save(large().state_dict(), tmp_path / f"{name}.pt")
    for path in (tmp_path / "damaged.pt", *(tmp_path / "damaged").glob("*.safetensors")):
        data = bytearray(path.read_bytes())
        data[len(data) * 3 // 4] ^= 1
        path.write_bytes(data)
    run_ranks(2, load_damaged, [(tmp_path / f"sound{end}", tmp_path / f"damaged{end}") for end in ("", ".pt")])
