"""A Trainer under `enable` stops and resumes across layouts, and keeps the Trainer's promises."""

import json
import os
import shutil
from concurrent.futures import Future
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import unshard
from tests.frameworks.trainer_jobs import STEPS, Stop, logits_of, losses_of, new_trainer
from tests.support.pretrained import outputs, served, tensors_of
from tests.support.ranks import Died, run_ranks
from tests.support.tiny import tiny
from unshard.integrations.transformers import enable


@pytest.fixture(autouse=True)
def base(_in_an_empty_folder):
    tiny("LlamaForCausalLM", tie_word_embeddings=True).save_pretrained("base")


def on(ranks, function, *arguments, **options):
    """Ranks are forked from a server, which is in another folder."""
    return run_ranks(ranks, in_folder, Path.cwd(), function, *arguments, **options)


def in_folder(folder, function, *arguments, **options):
    os.chdir(folder)
    return function(*arguments, **options)


def unbroken(**options):
    (trainer := new_trainer("ddp", save_strategy="no", **options)).train()
    return losses_of(trainer), logits_of(trainer)


def first_part(layout, enabled=True, **options):
    trainer = new_trainer(layout, callbacks=[Stop(2)], **options)
    (enable(trainer, background=True) if enabled else trainer).train()


def second_part(layout, resume=True, **options):
    trainer = enable(new_trainer(layout, **options), background=True)
    trainer.train(resume_from_checkpoint=resume)
    trainer.save_model("served")
    return losses_of(trainer), logits_of(trainer)


def opened(folder):
    is_adapter = Path(folder, "adapter_config.json").exists()
    return peft.PeftModel.from_pretrained(served("base"), folder) if is_adapter else served(folder)


def assert_is_the_unbroken_run(got, **options):
    (losses, logits), (wanted_losses, wanted_logits) = got, on(1, unbroken, **options)[0]
    assert len(losses) == STEPS and losses == pytest.approx(wanted_losses, rel=1e-4)
    torch.testing.assert_close(logits, wanted_logits, atol=2e-3, rtol=0)
    unshard.convert(f"run/checkpoint-{STEPS}", "converted")
    for folder in ("served", "converted"):
        torch.testing.assert_close(outputs(opened(folder)), logits)
        assert transformers.AutoTokenizer.from_pretrained(folder).eos_token == "t1"


@pytest.mark.parametrize(
    "before, after, options",
    [
        ((2, "zero3"), (3, "zero3"), {}),
        ((2, "zero3"), (2, "ddp"), {"sft": True}),
        ((2, "fsdp2"), (3, "zero2"), {"lora": True}),
        ((1, "ddp"), (2, "fsdp1"), {"max_grad_norm": 0}),  # on the CPU, its norm is one rank's
        ((2, "zero1"), (3, "fsdp2"), {"lora": True, "sft": True}),
    ],
    ids=str,
)
def test_a_run_goes_on_in_another_layout(before, after, options):
    on(before[0], first_part, before[1], **options)
    assert_is_the_unbroken_run(on(after[0], second_part, after[1], **options)[0], **options)


@pytest.mark.parametrize(
    "before, after, options",
    [
        ("ddp", "zero3", {}),
        ("zero3", "fsdp2", {}),
        ("fsdp2", "ddp", {}),
        ("zero3", "ddp", {"lora": True}),
        ("ddp", "fsdp2", {"lora": True}),
        ("ddp", "zero2", {"lora": True}),
        ("ddp", "ddp", {"optim": "adafactor"}),
    ],
    ids=str,
)
def test_the_trainers_own_checkpoints_resume(before, after, options):
    on(2, first_part, before, enabled=False, **options)
    assert_is_the_unbroken_run(on(3, second_part, after, **options)[0], **options)


def test_an_engine_with_its_own_optimizer_and_scheduler():
    config = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}, "bf16": {"enabled": "auto"}}
    options = {"config": config, "bf16": True}
    want = on(2, second_part, "zero3", None, **options)[0]
    os.rename("run", "unbroken")
    on(2, first_part, "zero3", enabled=False, **options)
    assert on(2, second_part, "zero3", **options)[0][0] == want[0]
    assert on(2, second_part, "zero3", "run/checkpoint-4", **options)[0][0] == want[0]
    assert {tensor.dtype for tensor in tensors_of("served").values()} == {torch.bfloat16}


class Kill(transformers.TrainerCallback):
    """Lets the first checkpoint finish, and ends rank 1 in the middle of the second."""

    def on_save(self, args, state, control, **_):
        if dist.get_rank() == 1:
            os.pwrite = lambda *_: os._exit(9)


def killed():
    with pytest.raises(Exception, match=r"rank 1|Connection"):
        enable(new_trainer("zero3", callbacks=[Kill()], save_total_limit=1), background=True).train()


@pytest.mark.parametrize("resume", [True, "run/checkpoint-4"])
def test_a_checkpoint_that_was_cut_off_is_passed_over(resume):
    assert on(2, killed, may_die=True) == [None, Died(9)]
    assert Path("run/checkpoint-4/trainer_state.json").exists() and not Path("run/checkpoint-4/unshard.json").exists()
    assert_is_the_unbroken_run(on(3, second_part, "zero3", resume, save_total_limit=1)[0])
    assert [path.name for path in Path("run").glob("checkpoint-*")] == [f"checkpoint-{STEPS}"]


class Witness(transformers.TrainerCallback):
    def __init__(self):
        self.saved = []

    def on_save(self, args, state, control, **_):
        self.saved.append((state.global_step, unshard.verify(f"run/checkpoint-{state.global_step}").ok))


def with_promises(background):
    settings = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "load_best_model_at_end": True,
        "metric_for_best_model": "score",
    }
    callbacks = [witness := Witness(), transformers.EarlyStoppingCallback(5)]
    trainer = enable(new_trainer("fsdp2", callbacks=callbacks, save_total_limit=2, **settings), background=background)
    scores, pushed = iter((3, 1, 2)), []
    trainer.compute_metrics = lambda _: {"score": next(scores)}

    def upload(folder_path, **_):
        pushed.append(outputs(served(folder_path)))
        return (done := Future()).set_result(None) or done

    trainer.args.push_to_hub, trainer.hub_model_id, trainer.push_in_progress = True, "nobody/nothing", None
    with patch("huggingface_hub.HfApi.upload_folder", staticmethod(upload)):
        trainer.train()
    return witness.saved, logits_of(trainer), pushed


@pytest.mark.parametrize("background", [False, True])
def test_the_limit_the_best_model_callbacks_and_pushes(background):
    saved, logits, pushed = on(2, with_promises, background)[0]
    assert saved == [(2, True), (4, True), (6, True)]
    assert sorted(path.name for path in Path("run").glob("checkpoint-*")) == ["checkpoint-2", "checkpoint-6"]
    unshard.convert("run/checkpoint-2", "best")
    torch.testing.assert_close(logits, outputs(served("best")))
    assert len(pushed) == 3 and pushed[0].allclose(logits, atol=1e-5) and not pushed[2].allclose(logits, atol=1e-3)
    state = json.loads(Path("run/checkpoint-6/trainer_state.json").read_text())
    assert state["stateful_callbacks"]["EarlyStoppingCallback"]["attributes"]["early_stopping_patience_counter"] == 2


def only_the_model():
    (trainer := enable(new_trainer("ddp", save_only_model=True))).train()
    if trainer.is_world_process_zero():  # the other rank need not take part
        trainer.save_model()
    with pytest.raises(unshard.MismatchError, match="no optimizer state"):
        enable(new_trainer("ddp")).train(resume_from_checkpoint="run/checkpoint-2")
    return logits_of(trainer)


def test_a_checkpoint_of_only_the_model_is_not_resumed():
    logits = on(2, only_the_model)[0]
    assert not unshard.open("run/checkpoint-2").optimizer
    torch.testing.assert_close(outputs(served("run")), logits)


def with_peft(layout, method):
    """Trains a PEFT model of a less usual kind, and resumes it from another random start."""

    def trainer_for(seed):
        def wrap(model):
            torch.manual_seed(seed)
            if method == "ia3":
                return peft.get_peft_model(model, peft.IA3Config(task_type="CAUSAL_LM"))
            whole = ["input_layernorm"] if method == "whole modules" else None
            config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=whole, task_type="CAUSAL_LM")
            model = peft.get_peft_model(model, config)
            if method == "two adapters":
                model.add_adapter("ref", peft.LoraConfig(r=2, target_modules=["q_proj"]))
            for name, parameter in model.named_parameters():
                parameter.requires_grad &= not (method == "frozen A" and "lora_A" in name)
            return model

        return enable(new_trainer(layout, wrap=wrap))

    (first := trainer_for(0)).train()
    first.save_model("served")
    (second := trainer_for(1)).train("run/checkpoint-2")
    return logits_of(first), logits_of(second)


@pytest.mark.parametrize(
    "layout, method",
    [
        ("ddp", "frozen A"),
        ("zero3", "frozen A"),
        ("fsdp2", "ia3"),
        ("ddp", "two adapters"),
        ("fsdp1", "whole modules"),
        ("zero3", "whole modules"),
    ],
)
def test_any_peft_model_is_resumed_and_exported_whole(layout, method):
    logits, resumed = on(2, with_peft, layout, method)[0]
    assert (logits - outputs(served("base"))).abs().max() > 1e-3
    torch.testing.assert_close(resumed, logits)
    torch.testing.assert_close(outputs(opened("served")), logits)


def exporting_in_callbacks(layout):
    class Export(transformers.TrainerCallback):
        def on_save(self, args, state, control, **_):
            trainer.save_model(f"run/checkpoint-{state.global_step}")

    (trainer := enable(new_trainer(layout, callbacks=[Export()]), background=True)).train()


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_callback_that_exports_gets_its_steps_weights_and_leaves_the_checkpoint(layout):
    on(2, exporting_in_callbacks, layout)
    for step in (2, 4):
        assert unshard.diff(f"run/checkpoint-{step}", f"run/checkpoint-{step}/model.safetensors").equal
    shutil.rmtree(f"run/checkpoint-{STEPS}")
    assert_is_the_unbroken_run(on(3, second_part, layout, "run/checkpoint-4")[0])


def reading_late():
    class Later(transformers.TrainerCallback):
        def on_save(self, args, state, control, model, **_):
            if state.global_step == 4:
                model.state_dict()

    with pytest.raises(unshard.UsageError, match="checkpoint-4 reads the model, which has trained on"):
        enable(new_trainer("ddp", callbacks=[Later()]), background=True).train()


def test_a_callback_cannot_take_later_weights_for_a_checkpoints():
    on(1, reading_late)
    assert unshard.latest("run") == "run/checkpoint-4"


def merged_afterwards():
    (trainer := enable(new_trainer("ddp", lora=True))).train()
    logits, trainer.model = logits_of(trainer), trainer.model.merge_and_unload()
    trainer.save_model("served")
    return logits


def test_a_model_that_was_put_in_afterwards_is_the_one_exported():
    logits = on(1, merged_afterwards)[0]
    torch.testing.assert_close(outputs(served("served")), logits, atol=1e-4, rtol=0)


def test_another_release_is_refused(monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "_save_checkpoint", lambda self, model, trial, metrics=None: None)
    with pytest.raises(unshard.UnsupportedError, match="another _save_checkpoint"):
        enable(object.__new__(transformers.Trainer))
