"""OLMo-core's own models, in the checkpoints that it writes, export with the same logits."""

import json

import pytest
import torch

import unshard
from tests.latest.absent import stand_in_for
from tests.support.files import refused
from tests.support.pretrained import TOKENS, config_of, outputs, served
from tests.support.ranks import run_ranks
from tests.support.tiny import randomised

KINDS = {"olmo2": "Olmo2", "olmo3": "Olmo3", "llama": "Llama", "qwen3": "Qwen3"}


def save_and_load_all(root):
    stand_in_for("bettermap cached_path")
    from olmo_core.distributed.checkpoint import save_model_and_optim_state
    from olmo_core.nn.attention import SlidingWindowAttentionConfig
    from olmo_core.nn.rope import StepwiseRoPEScalingConfig, YaRNRoPEScalingConfig
    from olmo_core.nn.transformer import TransformerBlockType, TransformerConfig

    reordered = {"block_name": TransformerBlockType.reordered_norm, "qk_norm": True}
    settings = {
        "olmo2": reordered,
        "olmo3": reordered | {"sliding_window": SlidingWindowAttentionConfig(pattern=[5])},
        "llama": {"rope_scaling": StepwiseRoPEScalingConfig(old_context_len=8)},
        "qwen3": {"qk_norm": True, "use_head_qk_norm": True},
    }
    sizes = {
        "d_model": 32,
        "vocab_size": 50,
        "n_layers": 3,
        "n_heads": 4,
        "n_kv_heads": 2,
        "hidden_size_multiple_of": 8,
    }
    logits = {}
    for kind, own in settings.items():
        config = TransformerConfig.llama_like(**sizes, rope_theta=1000, layer_norm_eps=1e-3, **own)
        if kind == "olmo3":
            config = config.with_rope_scaling(YaRNRoPEScalingConfig(old_context_len=8))
        (model := config.build()).init_weights(device=torch.device("cpu"))
        save_model_and_optim_state(root / kind / "step5/model_and_optim", randomised(model))
        (root / kind / "step5/config.json").write_text(json.dumps({"model": config.as_config_dict()}))
        unshard.convert(root / kind / "step5", root / kind / "out")
        unshard.load(root / kind / "out", other := config.build().eval())
        assert torch.equal(other(TOKENS), model(TOKENS))
        logits[kind] = model(TOKENS).detach()
    return logits


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("olmo")
    return root, run_ranks(1, save_and_load_all, root)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_there_and_back(job, kind):
    assert config_of(job[0] / kind / "out")["architectures"] == [f"{KINDS[kind]}ForCausalLM"]
    torch.testing.assert_close(outputs(served(job[0] / kind / "out")), job[1][kind], atol=1e-4, rtol=0)


def test_the_settings_decide_where_the_norms_are(job):
    for source in ("llama/step5", "llama/step5/model_and_optim"):
        refused("are those of 'llama'", "convert", job[0] / source, "out", "--config", job[0] / "olmo2/out")
