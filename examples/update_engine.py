"""Trains a mixture of experts under FSDP2, and hands its weights to a model in another process after each step.

    torchrun --nproc-per-node 3 examples/update_engine.py

The last rank stands for an inference engine, and has no part in the training.
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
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
STEPS, PROMPT = 3, torch.arange(8)[None]


def train(mesh, engine_rank):
    model = Qwen3MoeForCausalLM(CONFIG)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    tokens = torch.arange(32).view(2, 16) + 32 * (dist.get_rank() % 4)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        unshard.stream(model)  # returns once the engine has the tensors

        with torch.no_grad():
            logits = model(PROMPT).logits
        if dist.get_rank() == 0:
            dist.send(logits, engine_rank)


@torch.no_grad()
def serve():
    engine = Qwen3MoeForCausalLM(CONFIG).eval()
    weights = engine.state_dict()
    for step in range(1, STEPS + 1):
        for name, tensor in unshard.stream(None):  # a rank without a model gets that of the others
            weights[name].copy_(tensor)

        logits = engine(PROMPT).logits
        dist.recv(trained := torch.empty_like(logits), 0)
        assert torch.equal(logits, trained)
        print(f"step {step}: the engine's logits are equal")


def main():
    dist.init_process_group("gloo")
    engine_rank = dist.get_world_size() - 1
    mesh = DeviceMesh("cpu", list(range(engine_rank)))
    torch.manual_seed(0)
    if dist.get_rank() == engine_rank:
        serve()
    else:
        train(mesh, engine_rank)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
