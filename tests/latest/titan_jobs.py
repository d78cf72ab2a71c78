"""torchtitan's own trainer on the CPU, with plain attention in place of its kernels. These run inside `run_ranks`."""

import os
from unittest.mock import MagicMock

import torch
import torch.distributed as dist
from torch.distributed import fsdp, pipelining

from tests.latest.absent import stand_in_for
from tests.support.docs import run_example

STEPS, LENGTH = 6, 16


def import_torchtitan():
    stand_in_for("attn_gym portpicker renderers tensorboard")
    # It is written for a later torch, whose additions these tests do not use.
    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
    dist.set_timeout = torch._C._set_storage_data_ptr_access_error_msg = lambda *_: None
    start = fsdp.MixedPrecisionPolicy.__init__
    fsdp.MixedPrecisionPolicy.__init__ = lambda self, *values, param_dtype_override_fn=None, **more: start(
        self, *values, **more
    )


def on_the_cpu():
    import_torchtitan()
    from torchtitan.tools import utils

    module = MagicMock()
    module.current_device.return_value = 0
    module.device_count.return_value, module.memory_stats.return_value = 1, {}
    module.get_device_name.return_value, module.get_device_properties.return_value.total_memory = "CPU", 1 << 30
    utils.device_type, utils.device_module, utils.get_local_device = "cpu", module, lambda: torch.device("cpu")
    from torchtitan.distributed import fsdp as sharding

    # This torch cannot give FSDP a mesh of more dimensions than it shards over.
    sharding.resolve_fsdp_mesh = lambda context, **_: (context.get_activated_mesh(["dp_shard"]), None)
    divide = fsdp.FSDPModule.set_gradient_divide_factor  # gloo can only sum
    fsdp.FSDPModule.set_gradient_divide_factor = lambda self, by: (
        divide(self, by),
        self.set_force_sum_reduction_for_comms(True),
    )
    from torchtitan.models.common.attention.attention import FlexInnerAttention

    def attend(self, q_THK, k_THK, v_THV, *, scale=None, enable_gqa=False, **_):  # its sharding goes by these names
        heads = (one.transpose(0, 1)[None] for one in (q_THK, k_THK, v_THV))
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(*heads, is_causal=True, scale=scale, enable_gqa=enable_gqa)[0].transpose(0, 1)

    FlexInnerAttention.forward = attend
    FlexInnerAttention.Config.build_attention_metadata = lambda *_, **__: None


def train(folder, ours=True, stop=STEPS, ema=False, as_in_docs=False, **settings):
    """Trains its smallest Llama in `folder`, with the assets in `folder/../assets`. Returns each step's loss."""
    on_the_cpu()
    from torchtitan.components import checkpointer, data, optim
    from torchtitan.components.data.sources import IndexedJsonlSource
    from torchtitan.components.data.text_datasets import TextProcessor
    from torchtitan.components.loss import CrossEntropyLoss
    from torchtitan.config import TrainingConfig
    from torchtitan.config.parallelism import ParallelismConfig
    from torchtitan.models.llama3 import build_model_config
    from torchtitan.trainer import Trainer

    from unshard.integrations.torchtitan import CheckpointManager

    os.chdir(folder.parent)
    parallelism, manager = ParallelismConfig(), CheckpointManager if ours else checkpointer.CheckpointManager
    texts = data.SingleDatasetConfig(
        source=IndexedJsonlSource.Config(patterns=("texts.jsonl",)), processor=TextProcessor.Config()
    )
    config = Trainer.Config(
        model=build_model_config("debugmodel", seq_len=LENGTH, attn_backend="flex", parallelism=parallelism),
        loss=CrossEntropyLoss.Config(global_vocab_size=2048),
        hf_assets_path="assets",
        dump_folder=str(folder),
        parallelism=parallelism,
        optim=optim.Optim.Config(
            optimizer=optim.OptimizersContainer.Config(optimizers=[optim.AdamW.Config(pattern=".*", lr=1e-3)]),
            lr_scheduler=optim.LRSchedulersContainer.Config(warmup_steps=2),
            ema=optim.EMA.Config(decays=[0.9]) if ema else None,
        ),
        training=TrainingConfig(
            num_tokens_per_microbatch_per_dp_rank=LENGTH,
            max_context_length=LENGTH,
            steps=STEPS,
            mixed_precision_param="float32",
        ),
        dataloader=data.GrainDataLoader.Config(dataset=data.ConcatThenSplitPackingConfig(dataset=texts)),
        checkpointer=manager.Config(**{"interval": 2, "keep_latest_k": 2} | settings),
    )
    if as_in_docs:
        run_example("torchtitan manager", config=config)
    config.debug.seed = 0
    trainer, losses = config.build(), []
    step = trainer.train_step

    def noted_step(batches):
        step(batches)
        dist.all_reduce(loss := trainer.engine.loss.detach().clone())
        losses.append(loss.item())

    trainer.train_step = noted_step
    trainer.should_continue_training = lambda: trainer.engine.num_completed_steps < stop
    try:
        trainer.train()
    finally:
        trainer.close()
    return trainer, losses
