"""Real Megatron-Core models and optimizers on the CPU.

A plain model with random weights is the truth. Megatron's own loader puts it into each parallel layout, and an Adam
step with a learning rate of 0, on gradients that equal the weights, makes moments that the truth predicts.
"""

from contextlib import nullcontext
from unittest.mock import Mock

import torch
from torch.overrides import TorchFunctionMode

MODELS = {
    "dense": {},
    "experts": {"num_moe_experts": 4, "moe_router_topk": 2, "add_bias_linear": False},
}


class OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.type and len(args) == 1:  # the optimizers go by this name
            return function(*args).replace("torch.", "torch.cuda.")
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


def without_cuda():
    from megatron.core.tensor_parallel import random

    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.Stream = torch.cuda.current_stream = Mock()
    torch.cuda.stream = lambda _: nullcontext()
    random.CudaRNGStatesTracker.fork = lambda *_: nullcontext()
    return OnTheCpu()


def build(kind, tp=1, pp=1, ep=1):
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp, pp, expert_model_parallel_size=ep)
    config = TransformerConfig(
        num_layers=4,
        hidden_size=8,
        num_attention_heads=4,
        num_query_groups=2,
        ffn_hidden_size=10,
        gated_linear_unit=True,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        tensor_model_parallel_size=tp,
        pipeline_model_parallel_size=pp,
        expert_model_parallel_size=ep,
        **MODELS[kind],
    )
    return GPTModel(
        config,
        get_gpt_layer_local_spec(num_experts=config.num_moe_experts),
        vocab_size=22,
        max_sequence_length=7,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
    )


def save(state, folder):
    from megatron.core import dist_checkpointing

    folder.mkdir(parents=True, exist_ok=True)
    torch.distributed.barrier()
    dist_checkpointing.save(state, str(folder))


def restored(model, folder):
    from megatron.core import dist_checkpointing

    state = dist_checkpointing.load(model.sharded_state_dict(), str(folder))
    model.load_state_dict({name: value for name, value in state.items() if "." in name})
    return model


def stepped_adam(parameters):
    parameters = list(parameters)
    adam = torch.optim.AdamW(parameters, lr=0.0)
    for parameter in parameters:
        parameter.grad = parameter.detach().clone()
    adam.step()
    return adam


def save_with_adam(model, folder, **metadata):
    from megatron.core.optimizer import OptimizerConfig
    from megatron.core.optimizer.optimizer import FP32Optimizer

    optimizer = FP32Optimizer(stepped_adam(model.parameters()), OptimizerConfig(), None)
    state = model.sharded_state_dict(metadata=metadata)
    save({"model": state, "optimizer": optimizer.sharded_state_dict(state), "iteration": 7}, folder)


def save_with_distributed_adam(model, root, shardings):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    ddp = DistributedDataParallel(model.config, DistributedDataParallelConfig(use_distributed_optimizer=True), model)
    config = OptimizerConfig(lr=0.0, min_lr=0.0, clip_grad=0.0, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(config, [ddp])
    for parameter in model.parameters():
        parameter.main_grad.copy_(parameter.detach())
    optimizer.step()
    for sharding in shardings:
        state = model.sharded_state_dict()
        moments = optimizer.sharded_state_dict(state, metadata={"distrib_optim_sharding_type": sharding})
        save({"model": state, "optimizer": moments}, root / sharding)


def save_truth(kind, folder):
    model = build(kind)
    torch.manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_()
    save(model.sharded_state_dict(), folder)
    adam = stepped_adam(model.parameters())
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}
    return weights, {name: adam.state[parameter] for name, parameter in model.named_parameters()}


def save_all(root):
    with without_cuda():
        truth = {kind: save_truth(kind, root / f"{kind}-plain") for kind in MODELS}
        model = restored(build("dense", tp=2, pp=2), root / "dense-plain")
        save_with_adam(model, root / "dense-stacked")
        save_with_adam(model, root / "dense-singletons", singleton_local_shards=True)
        model = restored(build("experts", pp=2, ep=2), root / "experts-plain")
        save_with_adam(model, root / "experts-stacked")
        save_with_adam(model, root / "experts-singletons", singleton_local_shards=True)
        model = restored(build("dense", tp=2), root / "dense-plain")
        save_with_distributed_adam(model, root, ["fully_reshardable", "dp_reshardable"])
    return truth
