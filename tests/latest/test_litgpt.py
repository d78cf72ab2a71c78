"""litgpt's own models start from a Hugging Face folder, and export to one with the same logits."""

from dataclasses import asdict
from pathlib import Path

import pytest
import torch
import yaml
from litgpt import GPT, Config

import unshard
from tests.support.files import refused
from tests.support.pretrained import TOKENS, config_of, outputs, served
from tests.support.tiny import randomised, tiny

SIZES = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_query_groups": 2, "head_size": 8, "intermediate_size": 40}
SIZES |= {"padded_vocab_size": 50, "vocab_size": 50, "block_size": 16}
WINDOW = {"sliding_window_size": 5, "sliding_window_indices": [1, 0]}
# Each has litgpt's name for it and its settings, and transformers' class. Gemma's config is not made from litgpt's.
MODELS = {
    "Llama-3.1-8B": ({}, "LlamaForCausalLM", None),
    "Mistral-7B-v0.1": (WINDOW | {"sliding_window_indices": None}, "MistralForCausalLM", None),
    "Mixtral-8x7B-v0.1": ({"n_expert": 4}, "MixtralForCausalLM", None),
    "Qwen2.5-0.5B": ({}, "Qwen2ForCausalLM", None),
    "Qwen3-0.6B": ({}, "Qwen3ForCausalLM", None),
    "Qwen3-30B-A3B": (
        {"n_expert": 4, "n_expert_per_token": 2, "moe_intermediate_size": 12},
        "Qwen3MoeForCausalLM",
        None,
    ),
    "OLMo-2-1124-7B": ({}, "Olmo2ForCausalLM", None),
    "phi-4": ({}, "Phi3ForCausalLM", {"eos_token_id": 1}),
    "Gemma-2b": ({}, "GemmaForCausalLM", {}),
    "Gemma-2-2b": (WINDOW, "Gemma2ForCausalLM", {"sliding_window": 5}),
    "Gemma-3-4b-it": (
        WINDOW | {"rope_indices": [1, 0]},
        "Gemma3ForCausalLM",
        {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    ),
}


def saved(name, **changes):
    model = randomised(GPT(Config.from_name(name, **SIZES | MODELS[name][0] | changes)))
    Path("final").mkdir()
    torch.save({"model": model.state_dict()}, "final/lit_model.pth")
    Path("final/model_config.yaml").write_text(yaml.dump(asdict(model.config)))
    return model


@pytest.mark.parametrize("name", MODELS)
def test_there_and_back(name):
    model, (_, class_name, settings) = saved(name), MODELS[name]
    if settings is not None:  # litgpt copies its base's config
        base = tiny(class_name, num_attention_heads=4, num_key_value_heads=2, head_dim=8, **settings)
        base.config.architectures = [class_name]
        base.config.save_pretrained("final")
    unshard.convert("final", "out")
    assert config_of("out")["architectures"] == [class_name]
    torch.testing.assert_close(outputs(served("out", attn_implementation="eager")), model(TOKENS), atol=1e-4, rtol=0)
    unshard.load("out", other := GPT(model.config).eval())
    assert torch.equal(other(TOKENS), model(TOKENS))


def test_what_transformers_cannot_compute_is_refused():
    saved("Llama-3.1-8B", rope_interleave=True)
    refused("rope_interleave=True", "convert", "final", "out")
