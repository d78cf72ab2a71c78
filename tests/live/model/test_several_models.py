"""Several models in one checkpoint, each with its own layout, ties, config and optimizers."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.optim.swa_utils import AveragedModel
from transformers import AutoModelForCausalLM

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny

TOKENS = torch.arange(12).reshape(2, 6)


def build(seed, layouts):
    torch.manual_seed(seed)
    policy = tiny("LlamaForCausalLM", tie_word_embeddings=True)
    for parameter in policy.parameters():
        nn.init.normal_(parameter, std=0.1)
    critic, ema = nn.Sequential(nn.Embedding(12, 4), nn.Linear(4, 1)), AveragedModel(nn.Linear(4, 6))
    wrappers = {"fsdp": fully_shard, "ddp": nn.parallel.DistributedDataParallel, "plain": lambda model: model}
    models = {"policy": wrappers[layouts[0]](policy), "critic": wrappers[layouts[1]](critic), "ema": ema}
    if layouts[0] != "plain":
        fully_shard(ema.module)
    return models, [
        torch.optim.SGD(critic.parameters(), 0.1, momentum=0.9),
        torch.optim.AdamW(policy.parameters(), 0.01),
    ]


def train(models, optimizers, steps):
    for _ in range(steps):
        loss = models["policy"](TOKENS, labels=TOKENS).loss + models["critic"](TOKENS).square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step(), optimizer.zero_grad()
        models["ema"].n_averaged += 1
        yield loss.item()


def stop_and_go_on(path, layouts, resumes):
    models, optimizers = build(int(resumes), layouts)
    if resumes:
        report = unshard.load(path, models, optimizers[::-1], rng=False)
        assert report.extra == {"step": 3} and not report.inexact
    else:
        list(train(models, optimizers, 3))
        unshard.save(path, models, optimizers, extra={"step": 3}, background=True).result()
    assert hasattr(models["ema"].module.weight, "placements") == dist.is_initialized()
    average = unshard.state_dict(models["ema"], everywhere=True)
    return list(train(models, optimizers, 5)), int(models["ema"].n_averaged), average["weight"].tolist()


@pytest.mark.parametrize("name", ["step-3", "step-3.pt"])
def test_each_goes_on_in_another_layout(tmp_path, name):
    unbroken = run_ranks(2, stop_and_go_on, tmp_path / name, ("fsdp", "ddp"), False)[0]
    assert run_ranks(4, stop_and_go_on, tmp_path / name, ("ddp", "fsdp"), True)[0] == unbroken
    assert stop_and_go_on(tmp_path / name, ("plain", "plain"), True) == unbroken


@pytest.mark.parametrize("name", ["step-3", "step-3.pt"])
def test_a_key_gives_one_with_its_config_and_optimizer(tmp_path, name):
    models, optimizers = build(0, ("plain", "plain"))
    list(train(models, optimizers, 3))
    unshard.save(path := tmp_path / "run" / name, models, optimizers, keep=1)
    assert unshard.verify(tmp_path / "run").ok and unshard.inspect(path)["models"] == list(models)
    unshard.convert(tmp_path / "run", tmp_path / "served", key="policy")
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path / "served")(TOKENS).logits, models["policy"].eval()(TOKENS).logits
    )
    fresh, others = build(1, ("plain", "plain"))
    unshard.load(path, fresh["critic"], others[0], key="critic")
    assert_same_tensors(others[0].state_dict()["state"][0], optimizers[0].state_dict()["state"][0])
    unshard.convert(path, tmp_path / "copy", to="sharded", part="all")
    assert unshard.diff(path, tmp_path / "copy", key="critic", part="all").equal
    for call in (lambda: unshard.convert(path, tmp_path / "out.pt"), lambda: unshard.load(path, fresh["policy"])):
        with pytest.raises(unshard.AmbiguityError, match="several models: 'policy', 'critic', 'ema'"):
            call()


def test_nothing_changes_unless_all_of_them_fit(tmp_path):
    unshard.save(tmp_path / "saved", {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)})
    before = (first := nn.Linear(2, 2)).weight.clone()
    for name, other in (("b", nn.Linear(2, 3)), ("c", nn.Linear(2, 2))):
        with pytest.raises((unshard.MismatchError, unshard.AmbiguityError)):
            unshard.load(tmp_path / "saved", {"a": first, name: other})
    assert torch.equal(first.weight, before)


def test_what_cannot_be_saved_as_several(tmp_path):
    models = {"a": nn.Linear(2, 2), "b": nn.Linear(2, 2)}
    spanning = torch.optim.SGD(nn.ModuleDict(models).parameters())
    for arguments, words in (
        ((tmp_path / "saved", models, spanning), "nn.ModuleDict"),
        ((tmp_path / "saved.safetensors", models), "holds one model"),
        ((tmp_path / "saved", {"a.b": models["a"]}), "without dots"),
    ):
        with pytest.raises(unshard.UsageError, match=words):
            unshard.save(*arguments)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["step-3", "step-3.pt"])
def test_the_model_that_the_checkpoint_has_nothing_for_is_named(tmp_path, name):
    models, optimizers = build(0, ("plain", "plain"))
    unshard.save(path := tmp_path / name, models, optimizers[0])
    with pytest.raises(unshard.MismatchError, match=r"no model 'reward'\. It has: 'policy', 'critic', 'ema'"):
        unshard.load(path, models | {"reward": nn.Linear(1, 1)})
    with pytest.raises(unshard.MismatchError, match="no optimizer state for the model 'policy'"):
        unshard.load(path, models, optimizers)


def test_optimizers_in_a_file_from_torch_save_are_told_apart_by_their_shapes(tmp_path):
    def start(width):
        models = {"generator": nn.Linear(2, 3), "judge": nn.Linear(2, width)}
        return models, [torch.optim.Adam(model.parameters()) for model in models.values()]

    def saved(width):
        models, optimizers = start(width)
        for model, optimizer in zip(models.values(), optimizers, strict=True):
            model(torch.rand(2)).sum().backward(), optimizer.step()
        states = {name: model.state_dict() for name, model in models.items()}
        torch.save(states | {"optimizers": [one.state_dict() for one in optimizers]}, tmp_path / "gan.pt")
        return [one.state_dict()["state"] for one in optimizers]

    want, (models, optimizers) = saved(1), start(1)
    unshard.load(tmp_path / "gan.pt", models, optimizers)
    torch.testing.assert_close([one.state_dict()["state"] for one in optimizers], want, rtol=0, atol=0)
    saved(3)
    with pytest.raises(unshard.MismatchError, match="do not tell which"):
        unshard.load(tmp_path / "gan.pt", *start(3))
