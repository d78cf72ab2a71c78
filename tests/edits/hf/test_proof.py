"""Whatever has happened to a source, its export gives the trained model's outputs or is refused."""

import json
import random
import shutil
from pathlib import Path

import diffusers
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.pretrained import served
from tests.support.tiny import adapted, randomised, tiny
from unshard.edits.recipes.architectures import CLASSES, causal_skeleton

TOKENS = torch.arange(3, 11)[None]
TEXT, PAIR = {"input_ids": TOKENS}, {"input_ids": TOKENS, "decoder_input_ids": TOKENS}
IMAGE = {"pixel_values": torch.linspace(-1, 1, 768).view(1, 3, 16, 16)}
LATENT = torch.linspace(-1, 1, 192).view(1, 3, 8, 8)
TRANSFORMERS = {
    **dict.fromkeys(CLASSES.values(), TEXT),
    **dict.fromkeys(("GPTNeoXForCausalLM", "OlmoeForCausalLM", "Starcoder2ForCausalLM", "CohereForCausalLM"), TEXT),
    **dict.fromkeys(("BertForMaskedLM", "RobertaForSequenceClassification", "DistilBertModel"), TEXT),
    **dict.fromkeys(("T5ForConditionalGeneration", "BartForConditionalGeneration"), PAIR),
    "ViTForImageClassification": IMAGE,
}
_SMALL = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1, "sample_size": 8}
_DIT = {"num_attention_heads": 2, "attention_head_dim": 4, "in_channels": 3, "num_layers": 2, "sample_size": 8}
DIFFUSERS = {
    "UNet2DModel": (
        _SMALL | {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)},
        {"sample": LATENT, "timestep": 3},
    ),
    "AutoencoderKL": (_SMALL, {"sample": LATENT}),
    "DiTTransformer2DModel": (
        _DIT | {"num_embeds_ada_norm": 10},
        {"hidden_states": LATENT, "timestep": torch.tensor([3]), "class_labels": torch.tensor([1])},
    ),
}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "layers_per_block")


def build(name, seed):
    if name in TRANSFORMERS:
        return tiny(name, seed)
    torch.manual_seed(seed)
    return randomised(getattr(diffusers, name)(**DIFFUSERS[name][0]))


@torch.no_grad()
def outputs(model):
    name = type(model).__name__
    return model.eval()(**(TRANSFORMERS.get(name) or DIFFUSERS[name][1]))[0]


def matrix(state, rng):
    """A square one would transpose unseen, and a tied one is whole under its other name."""
    pointers = [tensor.data_ptr() for tensor in state.values()]
    names = [name for name, t in state.items() if t.dim() > 1 and t.shape[0] != t.shape[1] and "embed" not in name]
    return rng.choice([name for name in names if pointers.count(state[name].data_ptr()) == 1])


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def prefixed(state, rng):
    prefix = rng.choice(["pretrained_model.", "module.net.", "_orig_mod.policy."])
    return {prefix + name: tensor for name, tensor in state.items()}


def with_side_files(state, rng):
    Path("given/train_args.json").write_text('{"api_key": "abcd1234"}')
    torch.save({name: tensor + 1 for name, tensor in state.items()}, "given/old.pt")
    return state


def with_missing(state, rng):
    lost = matrix(state, rng)
    return {name: tensor for name, tensor in state.items() if name != lost}


def with_extra(state, rng):
    return state | {matrix(state, rng).rpartition(".")[0] + ".gate.weight": torch.ones(3, 3)}


def transposed(state, rng):
    return state | {(name := matrix(state, rng)): state[name].transpose(0, 1).contiguous()}


def resized(state, rng):
    return state | {(name := matrix(state, rng)): state[name][:, :-1].clone()}


def with_other_depth(state, rng):
    config = json.loads(Path("given/config.json").read_text())
    model, change = config.get("text_config", config), rng.choice([-1, 1])
    for key in {"layers_block_type", "layer_types"} & model.keys():
        model[key] = (model[key] * 2)[: len(model[key]) + change]
    if key := next((key for key in DEPTHS if key in model), None):
        model[key] += change
    Path("given/config.json").write_text(json.dumps(config))
    return state


def without_class(state, rng):
    edit_config("given", architectures=...)
    return state


HARMLESS = (lambda state, _: state, prefixed, with_side_files)
HARMFUL = (with_missing, with_extra, transposed, resized, with_other_depth)


@pytest.mark.parametrize("name", [*TRANSFORMERS, *DIFFUSERS])
def test_an_export_gives_the_trained_outputs_or_is_refused(name):
    rng, trained = random.Random(name), build(name, 1)
    build(name, 0).save_pretrained("base")
    expected = outputs(trained)
    for number, disturb in enumerate((*HARMLESS, without_class, *HARMFUL)):
        shutil.rmtree("given", ignore_errors=True)
        shutil.copytree("base", "given", ignore=shutil.ignore_patterns(rng.choice(["*.safetensors", "none"])))
        state = disturb(trained.state_dict(), rng)
        torch.save(prefixed(state, rng) if disturb in HARMFUL and rng.random() < 0.3 else state, "trained.pt")
        try:
            unshard.convert("trained.pt", out := f"out{number}", config="given")
        except (unshard.MismatchError, unshard.AmbiguityError, unshard.UnsupportedError):
            assert disturb not in HARMLESS and not Path(out).exists()
            continue
        assert disturb not in HARMFUL
        assert_same_tensors((loaded := type(trained).from_pretrained(out)).state_dict(), trained.state_dict())
        torch.testing.assert_close(outputs(loaded), expected)  # a kernel may go by how its memory is aligned
        assert not {"old.pt", "train_args.json"} & {path.name for path in Path(out).iterdir()}


@pytest.mark.parametrize("name", CLASSES.values())
@pytest.mark.parametrize("tied", [False, True])
def test_a_table_is_what_save_pretrained_writes(name, tied):
    tiny(name, tie_word_embeddings=tied).save_pretrained("saved")
    skeleton = causal_skeleton(json.loads(Path("saved/config.json").read_text()))
    shapes = {key: tuple(tensor.shape) for key, tensor in unshard.open("saved").model.items()}
    assert {key: shape for key, shape in skeleton.shapes.items() if key not in skeleton.ties} == {
        key: shape for key, shape in shapes.items() if key not in skeleton.ties
    }


def test_what_a_checkpoint_records_wins_over_a_base():
    def llama(theta):
        return tiny("LlamaForCausalLM", rope_parameters={"rope_type": "default", "rope_theta": theta})

    llama(1e4).save_pretrained("base")
    unshard.save("step", trained := llama(50.0))
    unshard.convert("step", "kept", config="base")
    unshard.convert("step", "changed", config="base", same_config=False)
    assert torch.equal(outputs(transformers.LlamaForCausalLM.from_pretrained("kept")), outputs(trained))
    assert torch.equal(outputs(transformers.LlamaForCausalLM.from_pretrained("changed")), outputs(llama(1e4)))


def test_a_dry_run_reads_no_tied_head(monkeypatch):
    model = tiny("LlamaForCausalLM", tie_word_embeddings=True)
    model.config.save_pretrained("config")
    torch.save({name: tensor.clone() for name, tensor in model.state_dict().items()}, "copies.pt")
    compared = []
    monkeypatch.setattr("unshard.api.references.are_equal", lambda *pair: compared.append(pair) or True)
    unshard.convert("copies.pt", "out", config="config", dry_run=True)
    assert not compared
    unshard.convert("copies.pt", "out", config="config")
    assert len(compared) == 1


@pytest.mark.parametrize("name", DIFFUSERS)
def test_a_saved_diffusers_model_replaces_a_component(name):
    build(name, 0).save_pretrained("component", safe_serialization=False)
    unshard.save("step", trained := build(name, 1))
    unshard.convert("step", "component", overwrite=True)
    assert sorted(path.name for path in Path("component").iterdir())[1:] == ["diffusion_pytorch_model.safetensors"]
    assert torch.equal(outputs(type(trained).from_pretrained("component")), outputs(trained))


@pytest.mark.parametrize("prefix", ["", "model."])
@pytest.mark.parametrize(
    "base, trained, settings",
    [
        ("BertModel", "BertForSequenceClassification", {"id2label": dict(enumerate("abc"))}),
        ("BertForMaskedLM", "BertForSequenceClassification", {}),
        ("LlamaForCausalLM", "LlamaForSequenceClassification", {"id2label": {0: "reward"}}),
        ("Wav2Vec2ForPreTraining", "Wav2Vec2ForCTC", {"vocab_size": 45}),
    ],
)
def test_a_new_head_is_found_behind_a_wrapper(base, trained, settings, prefix):
    small = {"conv_dim": (8,) * 7, "num_conv_pos_embedding_groups": 2} if "Wav" in base else {}
    tiny(base, **small).save_pretrained("base")
    state = tiny(trained, 1, **small, **settings).state_dict()
    torch.save({prefix + name: tensor for name, tensor in state.items()}, "trained.pt")
    unshard.convert("trained.pt", "out", config="base")
    model = served("out")
    assert type(model).__name__ == trained
    assert_same_tensors(model.state_dict(), state)


@pytest.mark.parametrize("spelling", [("lora_A", "lora_B"), ("lora.down", "lora.up")])
def test_a_pipelines_lora_is_merged_by_the_scale_in_its_header(spelling):
    build("AutoencoderKL", 0).save_pretrained("vae")
    model = adapted(build("AutoencoderKL", 0), target_modules=["to_q"])
    factors = {
        name.replace("base_model.model", "vae").replace("lora_A", spelling[0]).replace("lora_B", spelling[1]): tensor
        for name, tensor in peft.get_peft_model_state_dict(model).items()
    }
    header = {"lora_adapter_metadata": json.dumps({"vae.r": 3, "vae.lora_alpha": 5})}
    save_file(factors, "pytorch_lora_weights.safetensors", header)
    unshard.convert("pytorch_lora_weights.safetensors", "out", merge_lora=True, fill_from="vae")
    torch.testing.assert_close(
        outputs(diffusers.AutoencoderKL.from_pretrained("out")), outputs(model.merge_and_unload())
    )
