"""Published quantized folders, dequantized against transformers' own code."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import succeeds
from tests.support.pretrained import assert_serves, config_of, outputs, served, tensors_of
from tests.support.tiny import tiny


def in_float8(name, weight):
    """The last blocks are partial, so only the config tells their size."""
    numbers = (100 * torch.randn_like(weight)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = torch.rand([-(-length // 10) for length in weight.shape]) / 500
    spread = scale.repeat_interleave(10, 0).repeat_interleave(10, 1)[: len(weight), : weight.shape[1]]
    return {name: numbers, f"{name}_scale_inv": scale}, numbers.float() * spread


def in_mxfp4(name, weight):
    experts, inputs, rows = weight.shape
    blocks = torch.randint(256, (experts, rows, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 125, blocks.shape[:3], dtype=torch.uint8)
    plain = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, plain.contiguous()


KINDS = {
    "fp8": ("Qwen3MoeForCausalLM", "_proj.weight", in_float8, {"weight_block_size": [10, 10]}),
    "mxfp4": ("GptOssForCausalLM", ("experts.gate_up_proj", "experts.down_proj"), in_mxfp4, {}),
}


@pytest.mark.parametrize("method", KINDS)
def test_a_cast_or_a_load_dequantizes(method):
    class_name, endings, quantize, settings = KINDS[method]
    tiny(class_name, intermediate_size=64).save_pretrained("plain")
    plain, quantized = tensors_of("plain"), {}
    for name, weight in plain.items():
        stored, plain[name] = quantize(name, weight) if name.endswith(endings) else ({name: weight}, weight)
        quantized |= stored
    Path("quantized").mkdir()
    for folder, tensors in (("plain", plain), ("quantized", quantized)):
        save_file(tensors, f"{folder}/model.safetensors", {"format": "pt"})
    config = config_of("plain") | {"quantization_config": {"quant_method": method, **settings}}
    Path("quantized/config.json").write_text(json.dumps(config))

    succeeds("convert", "quantized", "copy")
    assert_same_tensors(tensors_of("copy"), quantized)
    assert config_of("copy")["quantization_config"] == config["quantization_config"]

    succeeds("convert", "quantized", "cast", "--dtype", "float32", "--memory", "1MiB")
    assert_same_tensors(tensors_of("cast"), plain)
    assert "quantization_config" not in config_of("cast")

    unshard.load("quantized", model := tiny(class_name, seed=1, intermediate_size=64))
    assert torch.equal(outputs(model), outputs(served("plain")))
    assert_serves("cast", model)
