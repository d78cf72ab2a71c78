"""A user's recipe, as a file, a function and an entry point: both ways, on slices, and with optimizer state."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.distributed.fsdp import fully_shard

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.docs import run_example
from tests.support.files import converted, refused, saved, succeeds
from tests.support.folders import ROOT
from tests.support.pretrained import TOKENS, outputs, served, tensors_of
from tests.support.ranks import run_ranks
from tests.support.tiny import randomised, tiny
from unshard.recipes import AddOne, Interleave, Rename, Renumber, Reorder, Split, Transpose, Within

EXAMPLE = ROOT / "examples/nanogpt.py"
SIZES = {"n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16, "vocab_size": 50}


class GPT(nn.Module):
    """It has nanoGPT's names and shapes."""

    def __init__(self, bias):
        super().__init__()

        def block():
            attention = {"c_attn": nn.Linear(16, 48, bias), "c_proj": nn.Linear(16, 16, bias)}
            mlp = {"c_fc": nn.Linear(16, 64, bias), "c_proj": nn.Linear(64, 16, bias)}
            norms = {name: nn.LayerNorm(16, bias=bias) for name in ("ln_1", "ln_2")}
            return nn.ModuleDict({"attn": nn.ModuleDict(attention), "mlp": nn.ModuleDict(mlp), **norms})

        tables = {"wte": nn.Embedding(50, 16), "wpe": nn.Embedding(16, 16), "ln_f": nn.LayerNorm(16, bias=bias)}
        self.transformer = nn.ModuleDict({**tables, "h": nn.ModuleList([block(), block()])})
        self.lm_head = nn.Linear(16, 50, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    def forward(self, tokens):
        x = self.transformer.wte(tokens) + self.transformer.wpe.weight
        for block in self.transformer.h:
            heads = block.attn.c_attn(block.ln_1(x)).view(1, 16, 3, 2, 8).permute(2, 0, 3, 1, 4)
            mixed = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
            x = x + block.attn.c_proj(mixed.transpose(1, 2).flatten(2))
            x = x + block.mlp.c_proj(nn.functional.gelu(block.mlp.c_fc(block.ln_2(x))))
        return self.lm_head(self.transformer.ln_f(x))


def trained(bias=False):
    transformers.GPT2Config(**SIZES, activation_function="gelu").save_pretrained("config")
    model = randomised(GPT(bias))
    state = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"model": state, "iter_num": 5}, "ckpt.pt")
    return model


@pytest.mark.parametrize("bias", [False, True])
def test_the_example_leads_there_and_back(bias):
    model = trained(bias)
    refused("c_attn.* needs a --recipe", "convert", "ckpt.pt", "served", "--config", "config")
    succeeds("convert", "ckpt.pt", "served", "--recipe", EXAMPLE, "--config", "config")
    torch.testing.assert_close(outputs(served("served")), model(TOKENS), atol=1e-4, rtol=0)
    assert_same_tensors(converted("served", "--recipe", EXAMPLE, "--like", "ckpt.pt"), model.state_dict())
    assert converted("served", "--recipe", EXAMPLE)["transformer.h.0.mlp.c_fc.weight"].shape == (64, 16)
    assert unshard.diff("ckpt.pt", "served", recipe=EXAMPLE).equal


def test_the_docs_take_nanogpt_there_and_back():
    model = trained()
    shutil.rmtree("config")
    Path("examples").symlink_to(EXAMPLE.parent)
    run_example("nanoGPT")
    torch.testing.assert_close(outputs(served("served")), model(TOKENS), atol=1e-4, rtol=0)
    assert_same_tensors(torch.load("again.pt"), model.state_dict())


def test_the_docs_recipe_for_a_fused_llama():
    model = tiny("LlamaForCausalLM", num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    state = {name: tensor for name, tensor in model.state_dict().items() if not re.search("([qkv]|gate|up)_proj", name)}
    for index, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        qkv = torch.cat([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])
        state[f"blocks.{index}.attention.qkv.weight"] = qkv
        state[f"blocks.{index}.mlp.gate_up.weight"] = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    own_names = {name: name.replace("model.layers", "blocks").replace("self_attn", "attention") for name in state}
    torch.save({own_names[name]: tensor.detach() for name, tensor in state.items()}, "fused.pt")
    model.config.save_pretrained("config")
    unshard.convert("fused.pt", "served", recipe=run_example("A fused Llama")["steps"], config="config")
    assert_same_tensors(served("served").state_dict(), model.state_dict())


def start_train_and_export(folder):
    steps, model = runpy.run_path(EXAMPLE)["steps"], fully_shard(GPT(bias=True))
    unshard.load(folder / "served", model, recipe=steps)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    (before := model(TOKENS)).square().mean().backward()
    optimizer.step()
    unshard.save(folder / "step", model, optimizer)
    unshard.save(folder / "live", model, to="hf", recipe=steps, config=folder / "config")
    unshard.load(folder / "step", model, optimizer, recipe=steps, config=folder / "config")  # which needs none
    return before.detach(), model(TOKENS).detach()


def test_a_sharded_job_starts_and_exports_and_its_moments_follow(tmp_path):
    want = trained(bias=True)(TOKENS)
    unshard.convert("ckpt.pt", "served", recipe=EXAMPLE, config="config")
    before, after = run_ranks(3, start_train_and_export, tmp_path)[0]
    torch.testing.assert_close(before, want)
    torch.testing.assert_close(outputs(served("live")), after, atol=1e-4, rtol=0)
    start, model = served("served"), served("served")
    start(TOKENS).logits.square().mean().backward()
    unshard.load("step", model, optimizer := torch.optim.AdamW(model.parameters()), recipe=EXAMPLE)
    for name, parameter in model.named_parameters():
        torch.testing.assert_close(optimizer.state[parameter]["exp_avg"], start.get_parameter(name).grad / 10)


def test_a_recipe_that_no_shape_shows_goes_by_the_side_that_is_transformers():
    (model := tiny("LlamaForCausalLM")).save_pretrained("base")

    def steps(config):
        return [Reorder("q_proj", config["head_dim"]), Transpose("o_proj")]

    unshard.convert("base", "own.pt", recipe=steps)
    name = "model.layers.0.self_attn.o_proj.weight"
    assert torch.equal(torch.load("own.pt")[name], model.state_dict()[name].T)
    unshard.convert("own.pt", "back", recipe=steps, config="base")
    assert_same_tensors(tensors_of("back"), tensors_of("base"))
    unshard.load("own.pt", other := tiny("LlamaForCausalLM", seed=1), recipe=steps)
    assert_same_tensors(other.state_dict(), model.state_dict())


RECIPES = {
    "values": [Reorder("q_proj", 16)],
    "swapped": [Renumber("^model.layers.*", "^model.layers.*", {0: 1, 1: 0})],
    "shifted": [Renumber("^model.layers.*", "^model.layers.*", {1: 0, 2: 1})],
    "fused": [Split("gate_up", ("gate_proj", "up_proj")), Reorder("q_proj", 16)],
}


@pytest.mark.parametrize("kind", RECIPES)
def test_the_direction_is_right_or_refused(kind):
    (model := tiny("LlamaForCausalLM")).save_pretrained("base")
    options, want = {"recipe": lambda config: RECIPES[kind], "config": "base"}, tensors_of("base")
    unshard.convert("base", "own.pt", **options)
    own = torch.load("own.pt")
    assert own.keys() != want.keys() or not all(own[name].equal(want[name]) for name in want)
    shutil.copy("base/config.json", saved("run/ckpt.pt", {"model": own}).parent)
    for sources in (["own.pt", "base"], ["base", "own.pt"], ["base", "run"], ["run", "base"], ["own.pt", "run"]):
        unshard.average(sources, "mean", overwrite=True, **options)
        assert_same_tensors(tensors_of("mean"), want)

    torch.save(model.state_dict(), "hf.pt")
    for source, like, expected in (("hf.pt", None, own), ("hf.pt", "own.pt", own), ("own.pt", "hf.pt", want)):
        if kind in ("values", "swapped"):
            with pytest.raises(unshard.AmbiguityError, match="nothing shows which side"):
                unshard.convert(source, "out.pt", like=like, **options)
        else:
            unshard.convert(source, "out.pt", like=like, overwrite=True, **options)
            assert_same_tensors(torch.load("out.pt"), expected)


def test_an_installed_package_registers_one(tmp_path, monkeypatch):
    model = trained()
    (info := tmp_path / "site/lab-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[unshard.recipes]\nlab-gpt = lab_recipes:steps\n")
    (info.parent / "lab_recipes.py").write_text(EXAMPLE.read_text())
    monkeypatch.syspath_prepend(info.parent)
    refused("'litgpt', 'lab-gpt', and got 'lab'", "convert", "ckpt.pt", "served", "--recipe", "lab")
    succeeds("convert", "ckpt.pt", "served", "--recipe", "lab-gpt", "--config", "config")
    torch.testing.assert_close(outputs(served("served")), model(TOKENS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "text, message",
    [
        ("", "has no function steps"),
        ("def steps(config):\n    return config['heads']", "raised KeyError in line 2 of mine.py: 'heads'"),
        ("def steps(config:", "raised SyntaxError"),
        ("def steps(config):\n    pass", "must return a list of steps"),
    ],
)
def test_mistakes_in_the_file_are_named(text, message):
    trained()
    Path("mine.py").write_text(text)
    refused(message, "convert", "ckpt.pt", "served", "--recipe", "mine.py", "--config", "config")


@pytest.mark.parametrize("step", [AddOne, Interleave, Transpose, lambda words: Reorder(words, 16)])
@pytest.mark.parametrize("around", [lambda step: step, lambda step: Within("^model.layers", [step])])
def test_a_step_that_matches_nothing_is_refused_in_both_directions(step, around):
    tiny("LlamaForCausalLM").save_pretrained("base")

    def recipe(words):
        return lambda config: [around(step(words)), Rename("^top", "^lm_head")]

    unshard.convert("base", "own.pt", recipe=recipe("o_proj"))
    unshard.convert("own.pt", "norms.pt", recipe=recipe("o_proj"), config="base", include="*norm*")
    for call in (
        lambda: unshard.convert("base", "out.pt", recipe=recipe("oproj")),
        lambda: unshard.convert("own.pt", "out", recipe=recipe("oproj"), config="base"),
        lambda: unshard.load("own.pt", tiny("LlamaForCausalLM"), recipe=recipe("oproj")),
    ):
        with pytest.raises(unshard.UsageError, match=r"\('oproj'\) matches no tensor. Is 'o_proj' meant"):
            call()


def test_names_that_from_pretrained_converts_fit_a_config_without_a_class():
    (model := tiny("MixtralForCausalLM")).save_pretrained("base")
    torch.save({name.replace("block_sparse_moe", "moe"): t for name, t in tensors_of("base").items()}, "own.pt")
    transformers.MixtralConfig.from_pretrained("base", architectures=None).save_pretrained("config")
    unshard.convert("own.pt", "out", recipe=lambda config: [Rename("moe", "mlp")], config="config")
    torch.testing.assert_close(outputs(served("out")), outputs(model))


def test_what_is_left_over_is_listed_on_both_sides():
    trained(bias=True)
    steps = runpy.run_path(EXAMPLE)["steps"]
    with pytest.raises(unshard.MismatchError, match=r"no place for 2 tensors: .*last.* nothing for 2 .*ln_f") as error:
        unshard.convert(
            "ckpt.pt", "out", recipe=lambda config: [steps(config), Rename("ln_f", "last")], config="config"
        )
    assert len(error.value.missing) == len(error.value.unexpected) == 2 and not Path("out").exists()
