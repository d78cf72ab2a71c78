"""The pause for one checkpoint of the transformers Trainer: `python -m benchmarks.trainer FOLDER RUNS` prints its row.

The model has 170 million float32 parameters, which with AdamW's moments make 2 GB.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers

import unshard
from benchmarks import MODEL_BYTES, measure
from unshard.integrations.transformers import enable

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 8, "num_attention_heads": 16}
CONTENDERS = {"unshard, background=True": True, "unshard": False, "the Trainer's own": None}


class Timed(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        started = time.perf_counter()
        super()._save_checkpoint(model, trial)
        self.pauses.append((time.perf_counter() - started, None))


class Waits(transformers.TrainerCallback):
    """Stands for the many steps between two checkpoints, in which the disk catches up."""

    def on_step_end(self, args, state, control, **_):
        if self.trainer.pauses:
            unshard.latest(args.output_dir)
            os.sync()
            measure.back_free_memory(MODEL_BYTES)


def pauses(folder, runs, background):
    """The first checkpoint, which makes the buffer for the snapshot, does not count."""
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32000, **SIZES))
    arguments = transformers.TrainingArguments(
        folder, max_steps=runs + 1, save_steps=1, per_device_train_batch_size=1, use_cpu=True, disable_tqdm=True
    )
    rows = [{"input_ids": torch.arange(128), "labels": torch.arange(128)}] * 16
    trainer = Timed(model, arguments, train_dataset=rows, callbacks=[waits := Waits()])
    trainer.pauses, waits.trainer = [], trainer
    trainer.remove_callback(transformers.PrinterCallback)
    (trainer if background is None else enable(trainer, background=background)).train()
    measure.remove(folder)
    return measure.summary(trainer.pauses[1:])


if __name__ == "__main__":
    folder, runs = Path(sys.argv[1]), int(sys.argv[2])
    print(json.dumps({"Trainer": {label: pauses(folder, runs, kind) for label, kind in CONTENDERS.items()}}))
