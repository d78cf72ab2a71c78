"""A quantized weight stays with its scale, or is multiplied by it."""

import pytest
import torch

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.files import converted, not_converted, saved

FLOAT8 = torch.float8_e4m3fn


def quantized(scale_shape, block):
    """Returns a layer's tensors, and the weight that they stand for."""
    numbers, scale = (100 * torch.randn(130, 256)).clamp(-448, 448).to(FLOAT8), torch.rand(scale_shape) / 1000
    spread = scale.reshape(*scale_shape, *(1,) * (2 - scale.ndim))
    spread = spread.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)[:130]
    return {"fc.weight": numbers, "fc.weight_scale": scale}, numbers.float() * spread


@pytest.mark.parametrize("scales", [((), (130, 256)), ((130,), (1, 256)), ((130, 1), (1, 256)), ((2, 2), (128, 128))])
def test_a_cast_or_a_load_applies_the_scale(scales):
    layer, weight = quantized(*scales)
    source = saved("fp8.pt", layer)
    assert_same_tensors(converted(source), layer)
    assert_same_tensors(converted(source, "--dtype", "bfloat16"), {"fc.weight": weight.bfloat16()})
    unshard.load(source, model := torch.nn.ModuleDict({"fc": torch.nn.Linear(256, 130, bias=False)}))
    assert torch.equal(model.fc.weight, weight)


def test_no_option_takes_the_scale_away():
    source = saved("fp8.pt", quantized((), (130, 256))[0])
    not_converted("means nothing without 'fc.weight_scale'", source, "--exclude", "*scale")
    not_converted("means nothing without 'fc.weight_scale'", source, "--include", "*.weight")
    trained = saved("trained.pt", {"fc.weight": torch.randn(130, 256)})
    not_converted("quantized base", trained, "--fill-from", source)


def test_a_scale_that_cannot_be_applied_stays():
    layer = {"fc.weight": torch.ones(4, 3, dtype=torch.int8), "fc.SCB": torch.rand(4), "norm.weight": torch.rand(4)}
    source = saved("int8.pt", layer)
    result = converted(source, "--dtype", "bfloat16", notice="Not cast")
    assert_same_tensors(result, layer | {"norm.weight": layer["norm.weight"].bfloat16()})
    plain = saved("plain.pt", {"fc.weight": torch.ones(4, 3), "norm.weight": torch.ones(4)})
    not_converted("no place for 'fc.SCB'", source, "--like", plain)
