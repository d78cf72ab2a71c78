"""Real Booster jobs on the CPU that write checkpoints.

The hybrid jobs take an Adam step with a learning rate of 0, on gradients that equal the weights. So the plain model
predicts both their weights and their moments.
"""

import copy
from unittest.mock import Mock

import torch

from tests.support.models import Net, train

SHARD_MB = 0.002


def without_cuda():
    import colossalai.accelerator

    colossalai.accelerator.set_accelerator("cpu")
    accelerator = colossalai.accelerator.get_accelerator()
    accelerator.get_rng_state = lambda *_: torch.get_rng_state()
    accelerator.set_rng_state = lambda state, *_: torch.set_rng_state(state)
    accelerator.manual_seed = torch.manual_seed
    torch.cuda.set_device = Mock()
    torch.Tensor.cuda = lambda self, *_, **__: self


def save_sharded(booster, model, optimizer, folder):
    booster.save_model(model, str(folder / "model"), shard=True, size_per_shard=SHARD_MB)
    booster.save_optimizer(optimizer, str(folder / "optimizer"), shard=True, size_per_shard=SHARD_MB)


def save_ddp(root):
    from colossalai.booster import Booster
    from colossalai.booster.plugin import TorchDDPPlugin

    booster, plain = Booster(plugin=TorchDDPPlugin()), Net(tied=False, batch_norm=False)
    adam = torch.optim.AdamW(plain.parameters())
    model, optimizer, *_ = booster.boost(plain, adam)
    train(model, optimizer, range(2))
    save_sharded(booster, model, optimizer, root / "sharded")
    for name, prefix in (("one-folder", None), ("prefixed", "run")):
        options = {"shard": True, "size_per_shard": SHARD_MB, "prefix": prefix}
        booster.save_model(model, str(root / name), use_safetensors=True, **options)
        booster.save_optimizer(optimizer, str(root / name), **options)
    for name in ("files", "mixed"):
        (root / name).mkdir(exist_ok=True)
        booster.save_optimizer(optimizer, str(root / name / "optimizer.bin"))
    booster.save_model(model, str(root / "files" / "model.safetensors"), use_safetensors=True)
    booster.save_model(model, str(root / "mixed" / "modeling"), shard=True, size_per_shard=SHARD_MB)
    return plain.state_dict(), adam.state_dict()


def step_on_weights(optimizer):
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = parameter.detach().clone()
    optimizer.step()


def language_model(kind):
    import transformers

    torch.manual_seed(0)
    if kind == "gpt2":
        config = transformers.GPT2Config(vocab_size=23, n_positions=7, n_embd=8, n_layer=2, n_head=2)
        return transformers.GPT2LMHeadModel(config)
    config = transformers.LlamaConfig(
        vocab_size=128, hidden_size=8, intermediate_size=24, num_hidden_layers=2, num_attention_heads=2
    )
    return transformers.LlamaForCausalLM(config)


def save_hybrid(folder, kind, tp, pp):
    from colossalai.booster import Booster
    from colossalai.booster.plugin import HybridParallelPlugin

    plain = language_model(kind)
    model, adam = copy.deepcopy(plain), torch.optim.AdamW(plain.parameters(), lr=0.0)
    step_on_weights(adam)
    booster = Booster(plugin=HybridParallelPlugin(tp, pp, precision="fp32", num_microbatches=2))
    model, optimizer, *_ = booster.boost(model, torch.optim.AdamW(model.parameters(), lr=0.0))
    step_on_weights(optimizer.optim)
    save_sharded(booster, model, optimizer, folder)
    if kind == "gpt2":
        booster.save_optimizer(optimizer, f"{folder}.bin")
    return {name: parameter.detach() for name, parameter in plain.named_parameters()}, adam.state_dict()


def save_all(root):
    without_cuda()
    hybrids = {"llama-tp": ("llama", 2, 1), "llama-pp": ("llama", 1, 2), "gpt2-tp": ("gpt2", 2, 1)}
    return {"ddp": save_ddp(root)} | {name: save_hybrid(root / name, *layout) for name, layout in hybrids.items()}
