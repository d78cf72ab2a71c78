"""Streams in another layout, on an accelerator. They need PEFT, which `make test-gpu` does without."""

import pytest
from torch.distributed.fsdp import fully_shard

import unshard
from tests.devices.test_accelerator import mesh
from tests.devices.test_transfers import forbid_gloo, on_host
from tests.support.compare import assert_same_tensors
from tests.support.device import KIND, device
from tests.support.ranks import run_ranks
from tests.support.tiny import adapted, tiny

pytestmark = pytest.mark.skipif(KIND == "cpu", reason="TEST_DEVICE names no accelerator")


def with_recipes():
    def lora():
        return adapted(tiny("LlamaForCausalLM"), target_modules=["q_proj"])

    def check(build, **options):
        want = dict(unshard.stream(build(), alone=True, **options))
        model = fully_shard(build().to(device()), mesh=mesh())
        assert_same_tensors(on_host(dict(unshard.stream(model, everywhere=True, device=device(), **options))), want)

    check(lora, to="hf", merge_lora=True)  # a merge is made on the host
    forbid_gloo()
    check(lambda: tiny("Qwen3MoeForCausalLM"), to="hf", dtype="bfloat16")
    check(lambda: tiny("LlamaForCausalLM"), recipe="torchtitan-0.4", dtype="bfloat16")
    check(lambda: tiny("LlamaForCausalLM").bfloat16(), recipe="megatron", dtype="float32")


def test_a_recipes_moves_are_made_on_the_device():
    run_ranks(3, with_recipes)
