"""Trains a mixture of experts under FSDP2, and hands its weights to a separate model after each step.

    torchrun --nproc-per-node 2 examples/update_engine.py

The separate model stands for an inference engine on rank 0. For vLLM or SGLang, which take the names of a Hugging
Face folder, add `to="hf"`.
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

import unshard

CONFIG = Qwen3MoeConfig(
    vocab_size=128,
    hidden_size=32,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_experts=4,
    num_experts_per_tok=2,
    moe_intermediate_size=16,
)


def load_weights(engine, weights):
    own = engine.state_dict()
    for name, tensor in weights:
        own[name].copy_(tensor)


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(CONFIG)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    engine = Qwen3MoeForCausalLM(CONFIG).eval() if dist.get_rank() == 0 else None  # with other weights, so far
    tokens = torch.arange(32).view(2, 16) + 32 * (dist.get_rank() % 4)

    for step in range(1, 4):
        optimizer.zero_grad()
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()

        weights = unshard.stream(model)  # every rank calls it, and rank 0 gets the tensors
        if engine:
            load_weights(engine, weights)

        with torch.no_grad():
            logits = model(tokens).logits
            if engine:
                assert torch.equal(engine(tokens).logits, logits)
                print(f"step {step}: loss {loss:.4f}, and the engine's logits are equal")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
