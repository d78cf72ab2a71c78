"""`quantize`, against a plain quantization in torch, and against transformers' own reading of the result."""

import json
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.fsdp import fully_shard
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import refused, succeeds
from tests.support.pretrained import config_of, outputs, served, tensors_of
from tests.support.ranks import run_ranks
from tests.support.tiny import tiny

FLOAT4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
MODELS = {
    "fp8": ("DeepseekV3ForCausalLM", {"hidden_size": 256, "intermediate_size": 384, "moe_intermediate_size": 16}),
    "mxfp4": ("GptOssForCausalLM", {"hidden_size": 64, "intermediate_size": 64}),
}


def plain_fp8(weight, block=(128, 128), powers_of_two=False):
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
    blocks = padded.view(-1, block[0], padded.shape[1] // block[1], block[1])
    scales = blocks.abs().amax((1, 3), keepdim=True) / 448
    scales = scales.double().log2().ceil().exp2().float().clamp(min=2**-126) if powers_of_two else scales
    scales[scales == 0] = 1
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    values = (codes.float() * scales).view(padded.shape)[:rows, :columns]
    return codes.view(padded.shape)[:rows, :columns], scales[:, 0, :, 0], values


def plain_mxfp4(weight):
    """Returns the values. Of two numbers that are equally near, the one with an even code is taken."""
    blocks = weight.mT.float().unflatten(-1, (-1, 32))
    scales = (blocks.abs().amax(-1, keepdim=True) / 6).double().log2().ceil().exp2().float().clamp(min=2**-126)
    even_first = FLOAT4[[0, 2, 4, 6, 1, 3, 5, 7]]
    nearest = even_first[((blocks / scales).abs()[..., None] - even_first).abs().argmin(-1)]
    return (nearest * blocks.sign() * scales).flatten(-2).mT


def base_config(folder, settings, source="plain"):
    Path(folder).mkdir()
    Path(folder, "config.json").write_text(json.dumps(config_of(source) | {"quantization_config": settings}))


@pytest.mark.parametrize("seed", range(8))
def test_the_codes_and_scales_are_torchs(seed):
    torch.manual_seed(seed)
    block, dtype = [(128, 128), (1, 32), (10, 7), (64, 128)][seed % 4], (torch.bfloat16, torch.float32)[seed // 4]
    rows, columns = torch.randint(1, 900, (2,)).tolist()
    weight = (torch.randn(rows, columns) * torch.rand(rows, columns) ** 8).to(dtype)
    weight[:128, :128] = 0
    save_file({"layers.0.fc.weight": weight, "layers.0.fc.bias": weight[0].clone()}, "plain.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": block, "scale_fmt": "ue8m0" if seed % 3 == 0 else "float"}
    config = json.loads(json.dumps({"model_type": "mine", "quantization_config": settings}))
    done = unshard.convert("plain.safetensors", "out.safetensors", quantize="fp8", config=config, memory="1MiB")
    codes, scales, values = plain_fp8(weight, block, seed % 3 == 0)
    want = {"layers.0.fc.weight": codes, "layers.0.fc.weight_scale_inv": scales, "layers.0.fc.bias": weight[0]}
    assert_same_tensors(load_file("out.safetensors"), want)
    reported = float(re.search(r"relative error .* is (\S+),", "\n".join(done.notices))[1])
    assert reported == pytest.approx(((values - weight).norm() / weight.float().norm()).item(), rel=0.02)


@pytest.mark.parametrize("method", MODELS)
def test_transformers_opens_it_and_it_comes_back_the_same(method):
    tiny(MODELS[method][0], **MODELS[method][1]).bfloat16().save_pretrained("plain")
    succeeds("convert", "plain", "out", "--quantize", method)
    plain, got = tensors_of("plain"), tensors_of("out")
    want = dict(plain)
    for name, weight in plain.items():
        if method == "mxfp4" and name.endswith("_proj"):
            want[name] = plain_mxfp4(weight).bfloat16()
            unpacked = convert_moe_packed_tensors(got[f"{name}_blocks"], got[f"{name}_scales"])
            assert torch.equal(unpacked, want[name])
        elif method == "fp8" and "_proj" in name:
            want[name] = plain_fp8(weight)[2].bfloat16()
            assert got[name].dtype == torch.float8_e4m3fn
        else:
            assert torch.equal(got[name], weight)
    model = served("plain")
    expected = type(model).from_pretrained(None, config=model.config, state_dict=want, dtype=torch.bfloat16)
    torch.testing.assert_close(outputs(served("out")), outputs(expected))
    assert config_of("out")["dtype"] == "bfloat16"

    succeeds("convert", "out", "values", "--dtype", "bfloat16")
    succeeds("convert", "values", "again", "--quantize", method, "--config", "out")
    succeeds("convert", "again", "values-again", "--dtype", "bfloat16")
    assert all(torch.equal(tensor, tensors_of("values")[name]) for name, tensor in tensors_of("values-again").items())
    assert config_of("again") == config_of("out")


@pytest.mark.parametrize(
    "family", ["Llama", "Phi3", "GPTNeoX", "Mixtral", "Qwen2Moe", "GraniteMoe", "Phimoe", "DeepseekV3", "GptOss"]
)
def test_a_loader_that_keeps_fp8_finds_all_that_it_expects(family, monkeypatch):
    """On a CPU, transformers would dequantize, which hides a module that it takes for quantized."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "moe_intermediate_size"), 128)
    (model := tiny(f"{family}ForCausalLM", **sizes).bfloat16()).save_pretrained("plain")
    succeeds("convert", "plain", "out", "--quantize", "fp8")
    loaded, report = type(model).from_pretrained("out", output_loading_info=True)
    assert not any(report.values()) and torch.float8_e4m3fn in {weight.dtype for weight in loaded.parameters()}


@pytest.mark.parametrize("method", MODELS)
def test_a_quantized_base_goes_into_a_framework_once_it_is_dequantized(method):
    tiny(MODELS[method][0], **MODELS[method][1]).bfloat16().save_pretrained("plain")
    succeeds("convert", "plain", "base", "--quantize", method)
    refused("are quantized.*--dtype 'bfloat16'", "convert", "base", "start", "--to", "megatron")
    succeeds("convert", "base", "start", "--to", "megatron", "--dtype", "bfloat16")


def export(folder, method):
    model = fully_shard(served(folder / "plain"))
    unshard.save(folder / "live", model, to="hf", quantize=method)
    with pytest.raises(unshard.UsageError, match="for training"):
        unshard.save(folder / "step", model, torch.optim.SGD(model.parameters()), quantize=method)
    return {name: tensor.view(torch.uint8) for name, tensor in unshard.stream(model, to="hf", quantize=method)}


@pytest.mark.parametrize("method", MODELS)
def test_every_verb_gives_the_same(tmp_path, method):
    tiny(MODELS[method][0], **MODELS[method][1]).save_pretrained("plain")
    unshard.convert("plain", "out", quantize=method)
    unshard.convert("plain", "copy")
    unshard.average(["plain", "copy"], "mean", quantize=method)
    streamed, want = run_ranks(3, export, tmp_path, method)[0], tensors_of("out")
    assert_same_tensors(streamed, {name: tensor.view(torch.uint8) for name, tensor in want.items()})
    for folder in ("live", "mean"):
        assert_same_tensors(tensors_of(folder), want)
        assert config_of(folder)["quantization_config"] == config_of("out")["quantization_config"]


def scaled(folder):
    return {re.sub(r".*\.(\w+)\.\w+", r"\1", name) for name in tensors_of(folder) if name.endswith("_scale_inv")}


def test_the_base_says_which_weights_and_the_config_lists_the_rest():
    tiny("LlamaForCausalLM", intermediate_size=192).save_pretrained("plain")
    assert "not made of whole blocks" in succeeds("convert", "plain", "default", "--quantize", "fp8").err
    assert scaled("default") == {"q_proj", "k_proj", "v_proj", "o_proj"}
    assert "model.layers.1.mlp.up_proj" in config_of("default")["quantization_config"]["modules_to_not_convert"]
    settings = {"quant_method": "fp8", "weight_block_size": [16, 16], "modules_to_not_convert": [".*self_attn"]}
    base_config("base", settings)
    succeeds("convert", "plain", "based", "--quantize", "fp8", "--config", "base")
    assert scaled("based") == {"gate_proj", "up_proj", "down_proj"}
    assert config_of("based")["quantization_config"] == settings
    succeeds("convert", "plain", "kept", "--quantize", "fp8", "--config", "based", "--keep-dtype", "*.up_proj.*")
    assert scaled("kept") == {"gate_proj", "down_proj"}
    assert "model.layers.0.mlp.up_proj" in config_of("kept")["quantization_config"]["modules_to_not_convert"]


def test_what_is_refused():
    (model := tiny("Qwen3MoeForCausalLM")).save_pretrained("plain")
    refused("experts of gpt-oss", "convert", "plain", "out", "--quantize", "mxfp4")
    refused("fp8 or mxfp4", "convert", "plain", "out", "--quantize", "int4")
    refused("all of a layer's experts", "convert", "plain", "out", "--quantize", "fp8", "--keep-dtype", "*.experts.1.*")
    base_config("static", {"quant_method": "fp8", "activation_scheme": "static"})
    refused("no calibration", "convert", "plain", "out", "--quantize", "fp8", "--config", "static")
    succeeds("convert", "plain", "once", "--quantize", "fp8")
    refused("quantized already", "convert", "once", "out", "--quantize", "fp8")
    tiny("GPT2LMHeadModel").save_pretrained("gpt2")
    refused("no linear weight", "convert", "gpt2", "out", "--quantize", "fp8")
    model.model.layers[1].self_attn.o_proj.weight.data[3, 4] = torch.inf
    model.save_pretrained("diverged")
    refused(r"layers\.1\.self_attn\.o_proj\.weight' holds a NaN", "convert", "diverged", "out", "--quantize", "fp8")
    assert not Path("out/config.json").exists()
