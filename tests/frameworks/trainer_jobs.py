"""The transformers Trainer and TRL's, on the CPU. These run inside `run_ranks`."""

import os
from contextlib import nullcontext

import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from accelerate.utils import DistributedType
from torch.distributed.fsdp._flat_param import FlatParamHandle

from tests.frameworks.deepspeed_jobs import config_of, import_deepspeed
from tests.support.pretrained import TOKENS, served
from tests.support.tiny import adapted

STEPS, GLOBAL_BATCH = 6, 6
ROWS = [
    {"input_ids": row, "labels": row} for row in torch.randint(2, 50, (24, 8), generator=torch.Generator()).tolist()
]


def allow_fsdp_on_the_cpu():
    original = AcceleratorState.__init__

    def start(self, *args, fsdp_plugin=None, **kwargs):
        original(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = DistributedType.FSDP, fsdp_plugin

    AcceleratorState.__init__ = start
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    FlatParamHandle.to_cpu = nullcontext  # which would free the only copy


def settings_for(layout, state_dict_type="SHARDED_STATE_DICT"):
    """The layout is `ddp`, `fsdp1`, `fsdp2`, or `zero` with its stage."""
    if layout.startswith("zero"):
        import_deepspeed()
        os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
        automatic = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        return {"deepspeed": config_of(int(layout[-1]), **dict.fromkeys(automatic, "auto"))}
    if layout == "ddp":
        return {}
    allow_fsdp_on_the_cpu()
    fsdp = {"version": int(layout[-1]), "state_dict_type": state_dict_type, "sync_module_states": False}
    return {"fsdp": True, "fsdp_config": fsdp | {"use_orig_params": True}}


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"t{number}": number for number in range(50)}, "t0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="t0", bos_token="t1", eos_token="t1")


def new_trainer(layout, *, lora=False, wrap=lambda model: model, sft=False, callbacks=(), config=None, **settings):
    """Trains the model in `base` into `run`, with the same global batch on any number of ranks."""
    backend = settings_for(layout)
    backend.get("deepspeed", {}).update(config or {})
    settings = {
        "max_steps": STEPS,
        "per_device_train_batch_size": GLOBAL_BATCH // dist.get_world_size(),
        "learning_rate": 0.01,
        "weight_decay": 0.1,
        "warmup_steps": 2,
        "logging_steps": 1,
        "save_steps": 2,
        "optim": "adamw_torch",
        "use_cpu": True,
        "disable_tqdm": True,
        **backend,
        **settings,
    }
    if sft:
        import datasets
        import trl

        kind, rows = trl.SFTTrainer, datasets.Dataset.from_list(ROWS)
        arguments = trl.SFTConfig("run", bf16=False, gradient_checkpointing=False, **settings)
    else:
        kind, rows, arguments = transformers.Trainer, ROWS, transformers.TrainingArguments("run", **settings)
    model = wrap(served("base"))
    if lora:
        torch.manual_seed(0)
        model = adapted(model, target_modules=["q_proj", "o_proj"], task_type="CAUSAL_LM")
    data = {"train_dataset": rows, "eval_dataset": rows, "processing_class": tokenizer()}
    trainer = kind(model, args=arguments, callbacks=list(callbacks), **data)
    assert trainer.is_fsdp_enabled == layout.startswith("fsdp")
    return trainer


def losses_of(trainer):
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


@torch.no_grad()
def logits_of(trainer):
    trainer.model_wrapped.eval()
    return trainer.model_wrapped(TOKENS).logits


class Stop(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        control.should_training_stop |= state.global_step == self.step
