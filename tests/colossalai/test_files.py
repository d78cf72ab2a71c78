import json

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import unshard
from tests.colossalai.booster_jobs import language_model, save_all
from tests.support.compare import assert_same_tensors
from tests.support.converted import converted, copied, cut_short, flat_state, refusal
from tests.support.damage import unnoticed
from tests.support.models import Net
from tests.support.ranks import run_ranks

OPTIMIZER = ("--part", "optimizer")
DAMAGE = pytest.mark.parametrize("damage", [cut_short, lambda file: file.unlink()], ids=["truncated", "missing"])


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("colossalai")
    return root, run_ranks(2, save_all, root)[0]


@pytest.mark.parametrize("name", ["sharded", "one-folder", "prefixed", "files", "mixed", "llama-tp", "llama-pp"])
def test_model_and_optimizer(job, name):
    root, truth = job
    weights, optimizer = truth.get(name, truth["ddp"])
    assert_same_tensors(converted(root / name), weights)
    assert_same_tensors(converted(root / name, *OPTIMIZER), flat_state(optimizer["state"]))
    assert unshard.open(root / name).param_groups == optimizer["param_groups"]


def test_each_folder_by_itself(job):
    root, truth = job
    assert_same_tensors(converted(root / "llama-pp" / "model"), truth["llama-pp"][0])
    assert_same_tensors(converted(root / "sharded" / "optimizer", *OPTIMIZER), flat_state(truth["ddp"][1]["state"]))
    assert "only one shard" in refusal(next((root / "llama-pp" / "model").glob("*stage-00002*")))


def test_interleaved_moments_are_refused_and_the_model_is_not(job):
    root, truth = job
    weights, optimizer = truth["gpt2-tp"]
    position = list(weights).index("transformer.h.0.attn.c_attn.weight")
    shards = [torch.load(file) for file in (root / "gpt2-tp" / "optimizer").glob("pytorch_optim-*")]
    stored = next(shard[position]["exp_avg"] for shard in shards if position in shard)
    assert not torch.equal(stored, optimizer["state"][position]["exp_avg"])
    assert_same_tensors(converted(root / "gpt2-tp"), weights)
    assert "c_attn" in refusal(root / "gpt2-tp", *OPTIMIZER)
    assert "fused QKV" in refusal(root / "gpt2-tp" / "optimizer", *OPTIMIZER)
    assert "fused QKV" in refusal(root / "gpt2-tp.bin", *OPTIMIZER)


def test_the_safetensors_shards_of_an_asynchronous_save(job, tmp_path):
    # Its writer needs an NVMe extension, so only the flattening here is ColossalAI's own.
    from colossalai.utils.safetensors import _flatten_optim_state_dict

    folder = copied(job[0] / "sharded", tmp_path) / "optimizer"
    for file in list(folder.glob("pytorch_optim-*")):
        tensors, metadata = _flatten_optim_state_dict({k: {**s, "step": 2} for k, s in torch.load(file).items()})
        name = file.name.replace("pytorch_optim", "optimizer").replace(".bin", ".safetensors")
        save_file(tensors, folder / name, {key: json.dumps(value) for key, value in metadata.items()})
        index = folder / "pytorch_optim.bin.index.json"
        index.write_text(index.read_text().replace(file.name, name))
        file.unlink()
    index.rename(folder / "optimizer.safetensors.index.json")
    state = {key: {**own, "step": torch.tensor(2)} for key, own in job[1]["ddp"][1]["state"].items()}
    assert_same_tensors(converted(folder.parent, *OPTIMIZER), flat_state(state))


def test_colo_tensors(tmp_path):
    from colossalai.tensor import ColoTensor

    weights = {"fc.weight": torch.randn(3, 2), "fc.bias": torch.randn(3)}
    torch.save({"epoch": 3, "model": {k: ColoTensor(t) for k, t in weights.items()}}, tmp_path / "epoch_3_model.pth")
    assert_same_tensors(converted(tmp_path), weights)


@DAMAGE
@pytest.mark.parametrize("pattern", ["*stage-00002-shard-00001.bin", "*.index.json"])
def test_damage_to_the_model_is_refused_by_name(job, tmp_path, pattern, damage):
    folder = copied(job[0] / "llama-pp", tmp_path)
    file = next((folder / "model").glob(pattern))
    damage(file)
    assert pattern[1:] in refusal(folder)
    assert pattern[1:] in refusal(folder / "model")


@DAMAGE
@pytest.mark.parametrize("name", ["pytorch_optim-00002.bin", "pytorch_optim_group.bin", ".index.json"])
def test_damage_to_the_optimizer_spares_the_model(job, tmp_path, name, damage):
    folder = copied(job[0] / "sharded", tmp_path)
    damage(next((folder / "optimizer").glob(f"*{name}")))
    assert name in refusal(folder, *OPTIMIZER)
    assert_same_tensors(converted(folder), job[1]["ddp"][0])


def test_dcp_folders_of_the_same_names_are_not_colossalai(tmp_path):
    weights, state = Net().state_dict(), {"embed.weight": {"exp_avg": torch.randn(23, 10)}}
    dcp.save(weights, checkpoint_id=tmp_path / "model", no_dist=True)
    optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": list(state)}]}
    dcp.save(optimizer, checkpoint_id=tmp_path / "optimizer", no_dist=True)
    assert_same_tensors(converted(tmp_path), weights)
    assert_same_tensors(converted(tmp_path, *OPTIMIZER), flat_state(state))


def test_a_hugging_face_variant_is_not_a_prefix(tmp_path):
    from transformers import LlamaForCausalLM

    model = language_model("llama")
    model.save_pretrained(tmp_path, max_shard_size="5KB")
    model.half().save_pretrained(tmp_path, max_shard_size="5KB", variant="fp16")
    assert_same_tensors(converted(tmp_path), LlamaForCausalLM.from_pretrained(tmp_path).state_dict())


@pytest.mark.parametrize("name", ["sharded", "llama-pp"])
def test_any_damage_gives_the_exact_model_or_a_refusal(job, name, tmp_path, record_property):
    assert not unnoticed(job[0] / name, tmp_path, record_property)
