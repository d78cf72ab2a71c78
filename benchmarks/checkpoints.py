"""Makes a checkpoint with the real frameworks: `python -m benchmarks.checkpoints NAME FOLDER`."""

import importlib
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, empty

from benchmarks.jobs import llama, on_ranks, randomised
from benchmarks.torchtitan import model_and_adapter, write_config


def _sharded(shapes, dim=0, share=False):
    """With `share`, tensors of one shape are one in memory, so that a checkpoint can be larger than the machine."""
    mesh, made, state = init_device_mesh("cpu", (dist.get_world_size(),)), {}, {}
    for name, shape in shapes.items():
        if not share or shape not in made:
            made[shape] = empty(shape, device_mesh=mesh, placements=[Shard(min(dim, len(shape) - 1))])
            randomised(made[shape].to_local())
        state[name] = made[shape]
    return state


def _shapes(**sizes):
    return {name: tuple(tensor.shape) for name, tensor in llama(**sizes).state_dict().items()}


def rows(folder):
    dcp.save(_sharded(_shapes()), checkpoint_id=folder)


def five_steps(folder):
    for step in range(5):
        rows(f"{folder}/step-{step}")


def columns(folder):
    dcp.save(_sharded(_shapes(), dim=1), checkpoint_id=folder)


def with_adam(folder):
    model = _sharded(_shapes())
    state = {name: {"step": torch.tensor(1.0), "exp_avg": t, "exp_avg_sq": t} for name, t in model.items()}
    optimizer = {"state": state, "param_groups": [{"lr": 0.1, "params": list(model)}]}
    dcp.save({"model": model, "optimizer": optimizer}, checkpoint_id=folder)


def small_tensors(folder):
    dcp.save(_sharded({f"experts.{number}.weight": (64, 64) for number in range(10_000)}), checkpoint_id=folder)


def one_huge_tensor(folder):
    dcp.save(_sharded(_shapes(layers=1, vocabulary=128_000)), checkpoint_id=folder)


def twenty_gigabytes(folder):
    dcp.save(_sharded(_shapes(layers=95), share=True), checkpoint_id=folder)


def tiny(folder):
    dcp.save(_sharded(dict.fromkeys(_shapes(), (8, 8))), checkpoint_id=folder)


def sharded_safetensors(folder):
    dcp.save(_sharded(_shapes()), storage_writer=dcp.HuggingFaceStorageWriter(folder, save_distributed=True))


def torchtitan(folder):
    state = model_and_adapter()[0].state_dict()
    dcp.save(_sharded({name: tuple(tensor.shape) for name, tensor in state.items()}), checkpoint_id=folder)
    write_config(folder)


def _pretrained(folder, config):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.normal_(std=0.02)
    model.save_pretrained(folder)


def plain_llama(folder):
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 14, "num_attention_heads": 16}
    _pretrained(folder, transformers.LlamaConfig(vocab_size=16000, **sizes))


def plain_gpt_oss(folder):
    _pretrained(folder, transformers.GptOssConfig(vocab_size=16000, num_hidden_layers=2, num_local_experts=18))


def zero3(folder):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # takes minutes to compile
    deepspeed.init_distributed("gloo")
    model = llama(layers=4).to_empty(device="cpu")
    for parameter in model.parameters():
        randomised(parameter)
    zero = {"stage": 3, "reduce_bucket_size": 10**6}
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero, "zero_force_ds_cpu_optimizer": False}
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(model.parameters()), config=config)[0]
    engine.save_checkpoint(folder)


if __name__ == "__main__":
    name, folder = sys.argv[1:]
    on_ranks({"zero3": 2, "plain_llama": 1, "plain_gpt_oss": 1}.get(name, 4), globals()[name], folder)
