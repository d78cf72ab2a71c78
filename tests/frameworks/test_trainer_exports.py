"""What the transformers Trainer saves under DDP, FSDP and ZeRO-3 becomes a folder that serves, in one command."""

import os

import pytest
import torch
import transformers

import unshard
from tests.frameworks.trainer_jobs import settings_for
from tests.support.command import command
from tests.support.pretrained import TOKENS, outputs, served, tensors_of
from tests.support.ranks import run_ranks
from tests.support.tiny import adapted, tiny

FSDP_VERSIONS = {"FULL_STATE_DICT": 1, "SHARDED_STATE_DICT": 2}
STRATEGIES = ("ddp", *FSDP_VERSIONS, "zero3")


def train(root, strategy, with_lora):
    os.chdir(root)
    layout = f"fsdp{FSDP_VERSIONS[strategy]}" if strategy in FSDP_VERSIONS else strategy
    model, settings = served("base"), settings_for(layout, strategy)
    arguments = transformers.TrainingArguments(
        "run", max_steps=2, learning_rate=0.02, use_cpu=True, optim="adamw_torch", disable_tqdm=True, **settings
    )
    if with_lora:
        model = adapted(model, target_modules=["q_proj", "o_proj"])
        model.peft_config["default"].save_pretrained("lora")
    trainer = transformers.Trainer(model, arguments, train_dataset=[{"input_ids": TOKENS[0], "labels": TOKENS[0]}] * 32)
    assert trainer.is_fsdp_enabled == ("fsdp" in settings)
    trainer.train()
    with torch.no_grad():
        return trainer.model_wrapped(TOKENS).logits


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_one_command(tmp_path, strategy, with_lora):
    tiny("Qwen3MoeForCausalLM", tie_word_embeddings=True, num_experts_per_tok=4).save_pretrained("base")
    logits = run_ranks(2, train, tmp_path, strategy, with_lora)[0]
    assert (logits - outputs(served("base"))).abs().max() > 0.1
    options = ["--merge-lora", "--fill-from", "base"] if with_lora else []
    if strategy == "SHARDED_STATE_DICT":  # the Trainer then saves no config
        assert "--config" in command("convert", "run/checkpoint-2", "out", "--dry-run", *options).err
        options += ["--config", "lora" if with_lora else "base"]
    outcome = command("convert", "run/checkpoint-2", "out", *options)
    assert outcome.code == 0, outcome.err
    torch.testing.assert_close(outputs(served("out")), logits, atol=1e-4, rtol=0)
    assert tensors_of("out").keys() == tensors_of("base").keys()
    if strategy == "FULL_STATE_DICT" and not with_lora:  # two files hold the model, in two layouts
        model = served("base")
        saved = torch.load("run/checkpoint-2/optimizer.bin")
        names = dict(model.named_parameters())
        optimizer = torch.optim.AdamW({"params": [names[n] for n in g["params"]]} for g in saved["param_groups"])
        unshard.load("run/checkpoint-2", model, optimizer)
        for name, parameter in names.items():
            assert torch.equal(optimizer.state[parameter]["exp_avg"], saved["state"][name]["exp_avg"])
