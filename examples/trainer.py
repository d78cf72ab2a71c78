"""Trains a small model with the Trainer, goes on from its last checkpoint, and leaves a folder that serves.

python examples/trainer.py FOLDER
torchrun --nproc-per-node 2 examples/trainer.py FOLDER --steps 8
"""

import argparse
import os

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

import unshard
from unshard.integrations.transformers import enable


def main(folder, steps):
    os.makedirs(folder, exist_ok=True)
    os.chdir(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=100, **sizes))
    dataset = [{"input_ids": row, "labels": row} for row in torch.randint(100, (64, 16))]
    args = TrainingArguments("run", max_steps=steps, save_steps=2, save_total_limit=2, use_cpu=True, disable_tqdm=True)

    trainer = Trainer(model, args, train_dataset=dataset)
    enable(trainer, background=True)
    trainer.train(resume_from_checkpoint=unshard.latest("run"))
    trainer.save_model("served")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=4)
    main(**vars(parser.parse_args()))
