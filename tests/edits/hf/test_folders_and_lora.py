"""Folders that from_pretrained opens, and LoRA merged as PEFT merges it."""

import json
import shutil
from collections import OrderedDict
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import converted, not_converted, prefixed, refused, saved, saved_dcp, succeeds
from tests.support.pretrained import TOKENS, config_of, served
from tests.support.ranks import run_ranks
from tests.support.tiny import adapted

SIZES = {"vocab_size": 23, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}


def llama(tied=True):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES, intermediate_size=13, tie_word_embeddings=tied, attention_bias=True)
    return transformers.LlamaForCausalLM(config).eval()


def gpt2():
    torch.manual_seed(0)
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0)).eval()


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def test_a_sharded_folder_as_source():
    llama(tied=False).save_pretrained("base", max_shard_size="2kB")
    Path("base/model-00001-of-00099.safetensors").write_text("stale")
    for source in ("base", "base/model.safetensors.index.json"):
        assert_same_tensors(converted(source), llama(tied=False).state_dict())
    second = next(Path("base").glob("model-00002-*"))
    not_converted("only one shard", second)
    second.unlink()
    not_converted("model-00002.*missing", "base")


def test_the_config_follows_the_dtype_and_companions_come_along():
    llama().save_pretrained("base")
    Path("base/tokenizer.json").write_text("{}")
    source = saved_dcp("run", {"model": llama().state_dict()})
    succeeds("convert", source, "out", "--like", "base", "--dtype", "bfloat16", "--max-shard-size", "1kB")
    assert config_of("out") == config_of("base") | {"dtype": "bfloat16"}
    assert Path("out/tokenizer.json").exists() and Path("out/generation_config.json").exists()
    model = served("out")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_tensors(model.state_dict(), {name: t.bfloat16() for name, t in llama().state_dict().items()})


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize("options", [[], ["--like", "base"]])
def test_a_head_that_drifted_from_the_embedding_is_untied(make, options):
    model = make()
    model.save_pretrained("base")
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach() + torch.eye(23, 8).flip(0, 1))
    shutil.copy("base/config.json", saved_dcp("run", model.state_dict()))
    succeeds("convert", "run", "out", *options)
    assert config_of("out")["tie_word_embeddings"] is False
    assert torch.equal(served("out")(TOKENS).logits, model(TOKENS).logits)


def test_a_tied_head_is_written_where_the_config_has_it_apart():
    llama(tied=False).config.save_pretrained("run")
    succeeds("convert", saved("run/model.pt", llama().state_dict()), "out")
    assert torch.equal(served("out").lm_head.weight, llama().lm_head.weight)


def test_a_padded_vocabulary():
    model = llama()
    model.save_pretrained("base")
    model.resize_token_embeddings(32, mean_resizing=False)
    shutil.copy("base/config.json", saved_dcp("run", model.state_dict()))
    assert "32 rows, so config.json now has that vocab_size" in succeeds("convert", "run", "padded").err
    assert torch.equal(served("padded")(TOKENS).logits, model(TOKENS).logits)
    succeeds("convert", "run", "out", "--like", "base", "--trim-padding")
    assert torch.equal(served("out")(TOKENS).logits, llama()(TOKENS).logits)


def saved_whole(model, prefix="module."):
    model.peft_config["default"].save_pretrained("whole")
    return saved("whole/model.pt", prefixed(prefix, model.state_dict()))


ADAPTERS = {
    "plain": (llama, {"target_modules": ["q_proj", "up_proj"]}),
    "rslora": (llama, {"target_modules": "all-linear", "use_rslora": True}),
    "patterns": (
        llama,
        {
            "target_modules": ["q_proj", "v_proj"],
            "rank_pattern": {"v_proj": 2},
            "alpha_pattern": {r"^model\.layers\.1.*q_proj": 11, "proj": 99, r"0\.self_attn\.v_proj": 1},
        },
    ),
    "biases": (llama, {"target_modules": ["q_proj"], "lora_bias": True, "bias": "all"}),
    "embedding": (lambda: llama(tied=False), {"target_modules": ["embed_tokens", "lm_head"]}),
    "modules_to_save": (llama, {"target_modules": ["q_proj"], "modules_to_save": ["lm_head", "norm"]}),
    "fan_in_fan_out": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "dora": (lambda: llama(tied=False), {"target_modules": ["q_proj", "up_proj", "embed_tokens"], "use_dora": True}),
    "dora on Conv1D": (gpt2, {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "use_dora": True}),
    "tokens": (llama, {"target_modules": ["q_proj"], "trainable_token_indices": [9, 1, 22, 2]}),
    "tokens by module": (
        lambda: llama(tied=False),
        {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [1], "lm_head": [0, 5]}},
    ),
    # PEFT's own merge is wrong for these, since it adds to the one tensor behind both names.
    "tied embedding": (llama, {"target_modules": ["embed_tokens"]}),
    "tied embedding saved": (llama, {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
    "tied head and Conv1D": (gpt2, {"target_modules": ["attn.c_proj", "lm_head"]}),
}


@pytest.mark.parametrize("kind", ADAPTERS)
def test_merged_lora(kind):
    make, settings = ADAPTERS[kind]
    make().save_pretrained("base")
    model = adapted(make(), **settings)
    model.save_pretrained("adapter", save_embedding_layers=False)
    succeeds("convert", "adapter", "filled", "--merge-lora", "--fill-from", "base", "--like", "base", "--no-sync")
    assert not torch.allclose(make()(TOKENS).logits, model(TOKENS).logits, atol=1e-4)
    torch.testing.assert_close(served("filled")(TOKENS).logits, model(TOKENS).logits)
    whole = converted(saved_whole(model), "--merge-lora")
    assert_same_tensors(whole, converted("filled"))
    if not kind.startswith("tied"):
        torch.testing.assert_close(whole, dict(model.merge_and_unload().state_dict()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lora_is_merged_block_by_block(dtype):
    layers = {"wide": nn.Linear(70_001, 3), "embed": nn.Embedding(900, 300), "conv": nn.Conv2d(90, 200, 3)}
    model = adapted(nn.Sequential(OrderedDict(layers)).to(dtype), target_modules=list(layers))
    got = converted(saved_whole(model), "--merge-lora", "--memory", "1MiB")
    torch.testing.assert_close(got, dict(model.float().merge_and_unload().to(dtype).state_dict()))


def test_lora_under_a_trainers_prefix_and_in_every_verb():
    llama().save_pretrained("base")
    model = adapted(llama(), target_modules=["q_proj"], alpha_pattern={r"^model\.layers\.0.*": 1})
    source = saved_whole(model, "net.")
    saved(source, {name: t for name, t in torch.load(source).items() if "lora_" in name})
    live = prefixed("net.", model.state_dict())
    assert_same_tensors(converted(source, "--fill-from", "base"), live)
    options = {"merge_lora": True, "fill_from": "base", "like": "base"}
    got = {name: lazy.torch() for name, lazy in unshard.open(source, **options).model.items()}
    merged = model.merge_and_unload().state_dict()
    torch.testing.assert_close(got, dict(merged))
    assert unshard.verify(source, **options).ok
    assert unshard.diff(source, saved("merged.pt", merged), atol=1e-6, **options).equal
    assert not unshard.diff(source, "base", atol=1e-6, **options).equal


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"init_lora_weights": "pissa"}, "changed the base"),
        ({"config": peft.LoHaConfig}, "LOHA"),
    ],
)
def test_adapters_that_are_not_merged(settings, message):
    llama().save_pretrained("base")
    adapted(llama(), target_modules=["q_proj"], **settings).save_pretrained("adapter")
    not_converted(message, "adapter", "--merge-lora", "--fill-from", "base")


def test_what_a_merge_needs():
    model = adapted(llama(), target_modules=["q_proj"])
    model.save_pretrained("adapter")
    not_converted("--fill-from", "adapter", "--merge-lora")
    not_converted("no layer in common", "adapter", "--merge-lora", "--fill-from", saved("gpt2.pt", gpt2().state_dict()))
    source = saved_whole(model)
    refused("--merge-lora", "convert", source, "unmerged")
    edit_json("whole/adapter_config.json", r=4)
    not_converted("rank 3.*says 4", source, "--merge-lora")
    Path("whole/adapter_config.json").unlink()
    not_converted("adapter_config.json", source, "--merge-lora")
    model.add_adapter("second", peft.LoraConfig(target_modules=["v_proj"]))
    not_converted("'default', 'second'", saved_whole(model), "--merge-lora")


def shard_and_save(original, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(original)
    for module in (*model.transformer.h, model):
        fully_shard(module)
    dcp.save({"model": model.state_dict()}, checkpoint_id=folder)


@pytest.mark.slow
def test_distilgpt2_from_three_ranks(tmp_path):
    name = "distilbert/distilgpt2"
    original = transformers.AutoModelForCausalLM.from_pretrained(name)
    run_ranks(3, shard_and_save, name, tmp_path / "run")
    original.config.save_pretrained("run")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained("run")
    succeeds("convert", "run", "out", "--no-sync")
    tokens = transformers.AutoTokenizer.from_pretrained("out")("The cluster is gone, but", return_tensors="pt")
    model = served("out")
    assert model.lm_head.weight is model.transformer.wte.weight
    assert torch.equal(model(**tokens).logits, original(**tokens).logits)
    for folder in ("run", "out"):
        shutil.rmtree(folder)
