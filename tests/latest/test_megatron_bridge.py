"""The recipe for Megatron against Megatron-Bridge's own mappings, and its settings as Bridge records them."""

import json
import pickle
import re
import shutil
import sys
import traceback
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

import unshard
from tests.latest.absent import stand_in_for
from tests.support.compare import assert_same_tensors
from tests.support.files import converted
from tests.support.pretrained import config_of, outputs, tensors_of
from tests.support.ranks import run_ranks
from tests.support.tiny import DELTA_NET, MAMBA, tiny

GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
YARN = {"rope_type": "yarn", "rope_theta": 1e3, "factor": 4.0, "original_max_position_embeddings": 8}
LATENT = {"rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.9}, "n_group": 2, "routed_scaling_factor": 2.5}
FURTHER = {"num_nextn_predict_layers": 1}
QWEN = GROUPED | DELTA_NET | {"mtp_num_hidden_layers": 1}
NEMOTRON = {"layers_block_type": ["linear_attention", "full_attention", "moe", "mlp"], **MAMBA, **GROUPED, **FURTHER}
# Each has its bridge, its class, and that one's settings.
MODELS = {
    "llama": ("llama.llama_bridge.LlamaBridge", "LlamaForCausalLM", GROUPED),
    "mistral": ("mistral.mistral_bridge.MistralBridge", "MistralForCausalLM", GROUPED | {"sliding_window": 5}),
    "qwen3": ("qwen.qwen3_bridge.Qwen3Bridge", "Qwen3ForCausalLM", GROUPED | {"rope_parameters": YARN}),
    "deepseek_v3": ("deepseek.deepseek_v3_bridge.DeepSeekV3Bridge", "DeepseekV3ForCausalLM", LATENT | FURTHER),
    "kimi_k2": (
        "kimi.kimi_bridge.KimiK2Bridge",
        "DeepseekV3ForCausalLM",
        {"num_nextn_predict_layers": 0, "scoring_func": "sigmoid"},
    ),
    "glm4_moe": ("glm.glm45_bridge.GLM45Bridge", "Glm4MoeForCausalLM", GROUPED | {"attention_bias": True}),
    "gpt_oss": (
        "gpt_oss.gpt_oss_bridge.GPTOSSBridge",
        "GptOssForCausalLM",
        GROUPED | {"intermediate_size": 32, "sliding_window": 5},
    ),
    "qwen3_next": ("qwen.qwen3_next_bridge.Qwen3NextBridge", "Qwen3NextForCausalLM", QWEN),
    "qwen3_5": ("qwen.qwen35_bridge.Qwen35Bridge", "Qwen3_5ForCausalLM", QWEN),
    "qwen3_5_moe": ("qwen.qwen35_bridge.Qwen35MoEBridge", "Qwen3_5MoeForCausalLM", QWEN),
    "gemma3": ("gemma.gemma3_bridge.Gemma3ModelBridge", "Gemma3ForCausalLM", GROUPED | {"sliding_window": 5}),
    "nemotron_h": ("nemotronh.nemotron_h_bridge.NemotronHBridge", "NemotronHForCausalLM", NEMOTRON),
}


def further_head(kind, tensors):
    """Returns a head for multi-token prediction, as published folders have it. transformers builds none."""

    def like(old, new):
        return {
            new + name.removeprefix(old): torch.randn_like(t) for name, t in tensors.items() if name.startswith(old)
        }

    def own(module, matrix, *norms):
        return {f"{module}.{matrix}.weight": torch.randn(32, 64)} | {
            f"{module}.{n}.weight": torch.randn(32) for n in norms
        }

    if kind in ("deepseek_v3", "glm4_moe"):
        head = like("model.layers.1.", "model.layers.2.") | own(
            "model.layers.2", "eh_proj", "enorm", "hnorm", "shared_head.norm"
        )
        copies = {"embed_tokens": "model.embed_tokens", "shared_head.head": "lm_head"}
        return head | {f"model.layers.2.{new}.weight": tensors[f"{old}.weight"].clone() for new, old in copies.items()}
    if kind == "nemotron_h":
        head = like("backbone.layers.1.", "mtp.layers.0.") | like("backbone.layers.2.", "mtp.layers.1.")
        return (
            head
            | own("mtp.layers.0", "eh_proj", "enorm", "hnorm")
            | {"mtp.layers.1.final_layernorm.weight": torch.randn(32)}
        )
    if kind.startswith("qwen3_"):
        return like("model.layers.1.", "mtp.layers.0.") | own(
            "mtp", "fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
        )
    return {}


def import_bridge():
    """Leaves out the package's own imports, which reach for every model that it has."""
    stand_in_for("megatron.core.distributed.fsdp.src transformer_engine transformer_engine_torch")
    folder = Path(find_spec("megatron.bridge").origin).parent
    for package, path in (("megatron.bridge", folder), ("megatron.bridge.models", folder / "models")):
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(path)]


def settings_of(bridge):
    """Returns the model's settings, and those as Bridge writes them into run_config.yaml."""
    from megatron.bridge.training.utils.config_utils import _ConfigContainerBase
    from megatron.bridge.utils.yaml_utils import safe_yaml_representers

    if bridge.MODEL_CONFIG_CLASS:
        settings = bridge.hf_config_to_model_config(bridge.hf_config)
    else:
        settings = bridge.provider_bridge(bridge.hf_pretrained)
    with safe_yaml_representers():
        text = yaml.safe_dump({"model": _ConfigContainerBase._convert_value_to_dict(settings)})
    return getattr(settings, "transformer", settings), text


def by_bridge(kind, folder):
    """Writes what Bridge makes of the Megatron tensors in `folder`, and its run_config.yaml."""
    module, _, name = MODELS[kind][0].rpartition(".")
    bridge = getattr(import_module(f"megatron.bridge.models.{module}"), name)()
    bridge.hf_config = transformers.AutoConfig.from_pretrained(folder / "base")
    bridge.hf_pretrained = SimpleNamespace(config=bridge.hf_config)
    (settings, text), registry = settings_of(bridge), bridge.mapping_registry()
    module = torch.nn.Module()
    module.config, module.tensor_model_parallel = settings, False
    result, stacks = {}, {}
    for name, tensor in sorted(load_file(folder / "megatron.safetensors").items()):
        name = name.replace("transformer_layer", "mtp_model_layer")  # as its modules are called
        grouped = re.sub(r"local_experts\.(\d+)\.(.*)", r"\2\1", name)
        mapping = registry.megatron_to_hf_lookup(grouped) or registry.megatron_to_hf_lookup(name)
        assert mapping, name
        for new, value in mapping.megatron_to_hf(tensor, module).items():
            if kind == "gpt_oss" and ".experts." in new:
                stacks.setdefault(new, []).append(value)
            else:
                result[new] = value.contiguous().clone()
    save_file(result | {name: torch.stack(values) for name, values in stacks.items()}, folder / "theirs.safetensors")
    (folder / "run_config.yaml").write_text(text)


def all_by_bridge(root):
    import_bridge()
    results = {}
    for kind in MODELS:
        try:
            results[kind] = by_bridge(kind, root / kind)
        except Exception:  # which fails only that model's test
            results[kind] = traceback.format_exc()
    return results


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    root = tmp_path_factory.mktemp("bridge")
    for kind, (_, name, settings) in MODELS.items():
        tiny(name, **settings).save_pretrained(base := root / kind / "base")
        tensors = tensors_of(base)
        save_file(tensors | further_head(kind, tensors), base / "model.safetensors", {"format": "pt"})
        unshard.convert(base, root / kind / "megatron.safetensors", recipe="megatron")
    return root, run_ranks(1, all_by_bridge, root)[0]


@pytest.mark.parametrize("kind", MODELS)
def test_there_and_back(job, kind):
    assert not job[1][kind], job[1][kind]
    base = job[0] / kind / "base"
    theirs, want = load_file(base.parent / "theirs.safetensors"), tensors_of(base)
    copies = {name for name in want if re.match(r"model\.layers\.2\.(embed_tokens|shared_head\.head)", name)}
    torch.testing.assert_close(theirs, {name: want[name] for name in want.keys() - copies}, atol=1e-7, rtol=0)

    unshard.convert(base, "job", to="megatron")
    assert_same_tensors(converted("job"), load_file(base.parent / "megatron.safetensors"))
    metadata = pickle.loads(Path("job/.metadata").read_bytes())
    metadata.unshard = json.dumps(json.loads(metadata.unshard) | {"configs": {}})  # a job's own has no config
    Path("job/.metadata").write_bytes(pickle.dumps(metadata))
    shutil.copy(base.parent / "run_config.yaml", "job")
    for folder, config in (("alone", None), ("with-base", base)):
        notices = unshard.convert("job", folder, config=config).notices
        assert not any("own settings are kept" in text for text in notices), notices
        torch.testing.assert_close(tensors_of(folder), want, atol=1e-7, rtol=0)
        assert config_of(folder)["architectures"] == config_of(base)["architectures"]
        model = getattr(transformers, MODELS[kind][1])
        torch.testing.assert_close(outputs(model.from_pretrained(folder)), outputs(model.from_pretrained(base)))
