"""transformers' layouts in memory and on disk, against `save_pretrained`, `from_pretrained` and the outputs."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import refused, succeeds
from tests.support.pretrained import TOKENS, assert_serves, outputs, served, tensors_of
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny


def classes(ending, stems):
    return [stem + ending for stem in stems.split()]


WITHOUT_TORCH = [
    *classes("ForCausalLM", "Mixtral Qwen2Moe Qwen3Moe DeepseekV3 Olmoe Glm4Moe GraniteMoe Phimoe GPTNeoX"),
    *classes("ForCausalLM", "GptOss NemotronH Qwen3Next"),
    *classes("ForConditionalGeneration", "Gemma3 Llava Qwen2VL Qwen2_5_VL Mistral3 PaliGemma Qwen3_5 Qwen3_5Moe"),
    "ViTForImageClassification",
]
BY_TRANSFORMERS = [
    *classes("ForCausalLM", "Afmoe Cohere2Moe DeepseekV32 Ergo Ernie4_5_Moe ExaoneMoe FlexOlmo Fuyu Glm4MoeLite"),
    *classes("ForCausalLM", "GraniteMoeShared MiniMax MiniMaxM2 OlmoHybrid Qwen3_5 Qwen3_5Moe"),
    *classes("ForConditionalGeneration", "Aria AyaVision GotOcr2 InternVL Kimi_K25 LlavaNext LlavaOnevision"),
    *classes("ForConditionalGeneration", "Qwen3VLMoe VideoLlava VipLlava T5 Bart"),
    *classes("ForMaskedLM", "JinaEmbeddingsV3 NomicBert Bert Roberta"),
    *("ViTMSNForImageClassification", "Dinov2Model", "GPT2LMHeadModel", "LlamaForCausalLM"),
]
THREE_AXES = {
    "text_config": {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
}
SETTINGS = dict.fromkeys(classes("ForConditionalGeneration", "Qwen2VL Qwen2_5_VL"), THREE_AXES)
SETTINGS["Dinov2Model"] = {"out_features": ["stage2"], "out_indices": [2]}


def saved_both_ways(name, folder="."):
    """Leaves what `save_pretrained` writes, and the state dict without its ties."""
    model = tiny(name, **SETTINGS.get(name, {}))
    model.save_pretrained(f"{folder}/theirs")
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    save_file(state, f"{folder}/state.safetensors")
    return model, state


@pytest.mark.parametrize("name", [*WITHOUT_TORCH, *BY_TRANSFORMERS])
def test_load_save_and_convert(name):
    model, state = saved_both_ways(name)
    theirs = tensors_of("theirs")
    with torch.device("meta"):
        empty = type(model)(model.config)
    unshard.load("theirs", empty, device="cpu")
    assert_same_tensors(empty.state_dict(), state)
    assert torch.equal(outputs(empty), outputs(model))

    unshard.save("saved", model, to="hf", sync=False)
    assert_same_tensors(tensors_of("saved"), theirs)
    assert_serves("saved", model)

    unshard.convert("state.safetensors", "converted", config="theirs", sync=False)
    assert_same_tensors(tensors_of("converted"), theirs)
    unshard.convert("converted", "back.safetensors", like="state.safetensors", sync=False)
    assert_same_tensors(load_file("back.safetensors"), state)
    assert unshard.diff("theirs", "state.safetensors").equal


CONVERT_WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import unshard
for folder in sys.argv[1:]:
    unshard.convert(f"{folder}/state.safetensors", f"{folder}/hf", config=f"{folder}/theirs", sync=False)
    unshard.convert(f"{folder}/theirs", f"{folder}/back.safetensors", like=f"{folder}/state.safetensors", sync=False)
"""


def test_our_own_tables_need_no_torch():
    states = {name: saved_both_ways(name, name)[1] for name in WITHOUT_TORCH}
    subprocess.run([sys.executable, "-c", CONVERT_WITHOUT_TORCH, *states], check=True)
    for name, state in states.items():
        assert_same_tensors(tensors_of(f"{name}/hf"), tensors_of(f"{name}/theirs"))
        assert_same_tensors(load_file(f"{name}/back.safetensors"), state)


def test_a_folder_in_the_layout_of_memory_still_loads():
    model, state = saved_both_ways("MixtralForCausalLM")
    succeeds("convert", "state.safetensors", "raw", "--config", "theirs", "--recipe", "none")
    assert_same_tensors(tensors_of("raw"), state)
    unshard.load("raw", other := tiny("MixtralForCausalLM", seed=1))
    assert torch.equal(outputs(other), outputs(model))
    succeeds("convert", "raw", "mended")
    assert_same_tensors(tensors_of("mended"), tensors_of("theirs"))


def test_a_missing_expert_and_another_models_config():
    tiny("Qwen3MoeForCausalLM").save_pretrained("theirs")
    tiny("Qwen3MoeForCausalLM", moe_intermediate_size=8).config.save_pretrained("other")
    refused("not this model's", "convert", "theirs", "out", "--config", "other", "--no-same-config")
    lacking = {name: tensor for name, tensor in tensors_of("theirs").items() if "1.mlp.experts.2." not in name}
    save_file(lacking, "theirs/model.safetensors")
    with pytest.raises(unshard.MismatchError, match="experts"):
        unshard.load("theirs", tiny("Qwen3MoeForCausalLM"))


@pytest.mark.parametrize("name", [*WITHOUT_TORCH, "T5ForConditionalGeneration"])
def test_what_the_model_keeps_in_float32(name):
    model, _ = saved_both_ways(name)
    for dtype in ("bfloat16", "float16"):
        served("theirs", dtype=getattr(torch, dtype)).save_pretrained(dtype)
        unshard.save(f"{dtype}-saved", model, to="hf", dtype=dtype, sync=False)
        unshard.convert("state.safetensors", f"{dtype}-converted", config="theirs", dtype=dtype, sync=False)
        for result in ("saved", "converted"):
            assert_same_tensors(tensors_of(f"{dtype}-{result}"), tensors_of(dtype))


def train_experts(folder):
    os.chdir(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained("base"))
    for module in (*model.model.layers, model):
        fully_shard(module)
    unshard.load("base", model, device="cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizer.step()
    unshard.save("live", model, to="hf")
    unshard.save("run/step-1", model, optimizer)


@pytest.mark.slow
def test_experts_under_fsdp2(tmp_path):
    model = tiny("MixtralForCausalLM")
    model.save_pretrained("base")
    run_ranks(3, train_experts, tmp_path)
    model(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    assert_serves("live", model)
    succeeds("convert", "run", "later")
    assert_same_tensors(tensors_of("later"), tensors_of("live"))
    succeeds("convert", "run", "all.safetensors", "--recipe", "hf", "--part", "all")
    momentum = load_file("all.safetensors")["model.layers.1.block_sparse_moe.experts.3.w3.weight.momentum_buffer"]
    torch.testing.assert_close(momentum, model.model.layers[1].mlp.experts.gate_up_proj.grad[3, 40:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, class_name",
    [
        ("google-bert/bert-base-cased", "BertModel"),
        ("google-bert/bert-base-cased", "BertForMaskedLM"),
        ("google/vit-base-patch16-224", "ViTForImageClassification"),
        ("facebook/dinov2-small", "Dinov2Model"),
        ("facebook/wav2vec2-base-960h", "Wav2Vec2ForCTC"),
    ],
)
def test_published_folders(name, class_name):
    from huggingface_hub import hf_hub_download

    # By name, since a mirror may serve a repository's files and not its listing.
    hf_hub_download(name, "config.json")
    folder = os.path.dirname(hf_hub_download(name, "model.safetensors"))
    theirs, report = getattr(transformers, class_name).from_pretrained(folder, output_loading_info=True)
    with torch.device("meta"):
        model = type(theirs)(theirs.config)
    unshard.load(folder, model, device="cpu")
    ours = model.state_dict()
    assert all(
        torch.equal(ours[key], value) for key, value in theirs.state_dict().items() if key not in report["missing_keys"]
    )


def test_a_new_head_is_initialised_only_on_request():
    base = tiny("LlamaForCausalLM")
    base.save_pretrained("base")
    with torch.device("meta"):
        model = transformers.LlamaForSequenceClassification(base.config)
    with pytest.raises(unshard.MismatchError, match=r"score\.weight"):
        unshard.load("base", model, device="cpu")
    assert unshard.load("base", model, device="cpu", strict=False).missing == ["score.weight"]
    assert torch.equal(outputs(model.model), outputs(base.model))
    assert 0.01 < model.score.weight.std() < 0.03
