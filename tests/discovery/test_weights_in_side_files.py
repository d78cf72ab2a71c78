"""Folders that hold more than the model, or hold it in an unusual place."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.deepspeed_files import write_zero3
from tests.support.files import converted, not_converted, prefixed, saved, saved_dcp, stages, state, succeeds
from tests.support.models import Net


def saved_safetensors(path, tensors):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path)


def halves(weights, name):
    return [weights | {name: half.clone()} for half in weights[name].chunk(2)]


def test_accelerate_with_a_hook_that_moves_the_model():
    from accelerate import Accelerator

    def move(models, weights, folder):
        saved_safetensors(f"{folder}/unet/diffusion_pytorch_model.safetensors", weights.pop())

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(3, 2)
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
    model(torch.ones(3)).sum().backward()
    optimizer.step()
    accelerator.register_save_state_pre_hook(move)
    accelerator.save_state("ckpt")
    assert_same_tensors(converted("ckpt"), model.state_dict())
    assert torch.equal(converted("ckpt", "--part", "all")["0.exp_avg"], optimizer.state[model.weight]["exp_avg"])
    shutil.rmtree("ckpt/unet")
    not_converted("holds no model", "ckpt")


@pytest.mark.parametrize(
    ("stray", "home"),
    [({"order": torch.arange(9)}, "actor"), ({"mean": torch.ones(3)}, "model")],
)
def test_state_beside_the_models_folder_is_not_the_model(stray, home):
    saved("ckpt/data.pt", stray)
    saved(f"ckpt/{home}/weights.pt", state())
    assert_same_tensors(converted("ckpt", notice="no model is among them: 'data.pt'"), state())


def test_a_curve_with_a_dot_in_its_name_is_not_the_model():
    weights, curves = {"W_enc": torch.randn(2, 3)}, {"train.loss": torch.ones(20)}
    not_converted("'params', 'log'", saved("both.pt", {"params": weights, "log": curves}))
    saved("ckpt/sae.pt", weights)
    saved("ckpt/log.pt", curves)
    not_converted("several models", "ckpt")
    assert_same_tensors(converted("ckpt", "--key", "sae"), weights)


def test_a_tree_with_a_file_for_each_tensor():
    for name in ("decoder/0/attn/qkv", "decoder/0/mlp/down", "final_norm"):
        saved_safetensors(f"ckpt/model/{name}/model_weight.safetensors", {"data": torch.ones(2)})
    not_converted("a file for each tensor", "ckpt")


def test_an_adapter_in_a_side_folder_is_not_dropped():
    saved("ckpt/model.pt", state())
    saved("ckpt/lora_adapter/adapter_model.bin", {"base_model.model.head.lora_A.weight": torch.ones(2, 10)})
    Path("ckpt/lora_adapter/adapter_config.json").write_text("{}")
    not_converted("has an adapter too, in ckpt/lora_adapter", "ckpt")
    assert_same_tensors(converted("ckpt/model.pt"), state())


def test_a_base_never_replaces_what_a_second_file_holds():
    trained, base = state(1), saved("base.pt", state(2))
    saved("ckpt/model.pt", first := {"embed.weight": trained["embed.weight"]})
    saved("ckpt/head.pt", second := {"head.weight": trained["head.weight"]})
    not_converted("head.pt holds 'head.weight', which would be taken from the base", "ckpt", "--fill-from", base)
    assert_same_tensors(converted(["ckpt/model.pt", "ckpt/head.pt"], "--fill-from", base), state(2) | first | second)


def test_training_state_beside_a_format_is_not_called_weights():
    saved_dcp("ckpt", state())
    saved("ckpt/scheduler.pt", {"last_epoch": 3})
    saved("ckpt/rng_state_0.pth", {"cpu": torch.get_rng_state()})
    assert succeeds("convert", "ckpt", "out.pt").err == ""


@pytest.mark.parametrize("plain", ["pytorch_model.bin", "model.pt"])
def test_a_variant_is_taken_only_when_asked_for(plain):
    saved(f"ckpt/{plain}", state(0))
    saved_safetensors("ckpt/model.fp16.safetensors", state(1))
    assert_same_tensors(converted("ckpt", notice="not from 'model.fp16.safetensors'"), state(0))


def test_subfolders_that_count_from_zero():
    for number, stage in enumerate(stages(2)):
        saved(f"parts/{number}/model.pt", stage)
        saved(f"epochs/{number}/model.pt", state(number))
    not_converted("name them all as sources", "parts")
    assert_same_tensors(converted(["parts/0", "parts/1"]), state())
    assert_same_tensors(converted("epochs", notice="the latest of the 2"), state(1))


@pytest.mark.parametrize(
    "names",
    [
        "tp_rank_0{tp}_pp_rank_00{pp}/model_weights.ckpt",
        "model/dp_rank_00_tp_rank_0{tp}_pp_rank_0{pp}.pt",
        "mp_rank_0{tp}/model_weights.ckpt",
        "model{tp}-mp2.safetensors",
    ],
)
def test_names_of_tensor_parallel_files(names):
    for pp, stage in enumerate(stages(2) if "pp" in names else [state()]):
        for tp, half in enumerate(halves(stage, f"layers.{2 * pp}.proj.weight")):
            last = f"ckpt/{names.format(tp=tp, pp=pp)}"
            saved_safetensors(last, half) if last.endswith("safetensors") else saved(last, half)
    assert_same_tensors(converted("ckpt", "--like", plain := saved("plain.pt", state())), state())
    not_converted("only one shard", last)
    Path(last).unlink()
    not_converted("shape of|lacks", "ckpt", "--like", plain)


def test_one_of_several_folders():
    for number, stage in enumerate(stages(2)):
        saved(f"pipeline/stage{number}/model.pt", stage)
        saved(f"replicas/rank{number}/model.pt", state())
        saved(f"sizes/llama-tp{2 << number}/model.pt", state())
    not_converted("only one shard.*Give its folder, pipeline", "pipeline/stage1/model.pt")
    for source in ("replicas/rank1", "replicas/rank1/model.pt"):
        assert_same_tensors(converted(source, notice="Only rank1 is read"), state())
    assert succeeds("convert", "sizes/llama-tp2", "out.pt").err == ""


def test_torchtune_keeps_its_epochs_in_one_folder():
    for epoch in (0, 1):
        for shard, stage in enumerate(stages(2, seed=epoch), 1):
            saved(f"ckpt/hf_model_000{shard}_{epoch}.pt", stage)
    assert_same_tensors(converted("ckpt"), state(1))
    Path("ckpt/hf_model_0002_1.pt").unlink()
    assert_same_tensors(converted("ckpt", notice="Skipping"), state(0))


def archived(path, mode, files):
    with tarfile.open(path, mode) as archive:
        for name, value in files.items():
            archive.add(saved("member", value), f"./{name}")
    return path


def test_nemo_archives():
    files = {"model_config.yaml": {}, "model_weights.ckpt": prefixed("model.", state())}
    assert_same_tensors(converted(archived("one.nemo", "w", files)), prefixed("model.", state()))
    not_converted("gzip archive", archived("old.nemo", "w:gz", files))
    ranks = {f"mp_rank_0{rank}/model_weights.ckpt": state() for rank in (0, 1)}
    not_converted("tar -xf", archived("ranks.nemo", "w", ranks))
    Path("one.nemo").write_bytes(Path("one.nemo").read_bytes()[:8000])
    not_converted("damaged|truncated", "one.nemo")


def test_pointer_files_from_windows():
    weights = {"fc.weight": torch.randn(3, 2)}
    Path("deepspeed/global_step5").mkdir(parents=True)
    write_zero3(Path("deepspeed/global_step5"), weights, ranks=2)
    saved(saved_dcp("megatron/iter_0000005", weights) / "common.pt", {})
    Path("megatron/iter_0000005/metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    shutil.copytree("deepspeed/global_step5", "deepspeed/global_step6")
    shutil.copytree("megatron/iter_0000005", "megatron/iter_0000006")
    for pointer, text in (("deepspeed/latest", "global_step5"), ("megatron/latest_checkpointed_iteration.txt", "5")):
        Path(pointer).write_text(f"{text}\r\n", "utf-8-sig")
        assert_same_tensors(converted(Path(pointer).parent), weights)
        assert str(unshard.latest(Path(pointer).parent)).endswith("5")
        Path(pointer).write_text(text, "utf-16")
        not_converted("not text in UTF-8", Path(pointer).parent)


def test_a_diffusers_folder_keeps_the_names_that_diffusers_opens():
    config = {"_class_name": "OwnUNet", "_diffusers_version": "0.35.0", "in_channels": 3}
    saved_safetensors("unet/diffusion_pytorch_model.safetensors", state())
    Path("unet/config.json").write_text(json.dumps(config))
    succeeds("convert", "unet", "out", "--max-shard-size", "2kB")
    assert Path("out/diffusion_pytorch_model.safetensors.index.json").is_file()
    succeeds("convert", "unet", "out", "--overwrite")
    assert sorted(path.name for path in Path("out").iterdir()) == ["config.json", "diffusion_pytorch_model.safetensors"]
    assert json.loads(Path("out/config.json").read_text()) == config
    assert_same_tensors(converted("out"), state())


def test_a_merge_that_changes_nothing_is_not_reported_as_one():
    import peft

    base = saved("base.pt", state())
    peft.get_peft_model(Net(tied=False), peft.LoraConfig(r=2, target_modules=["fc"])).save_pretrained("adapter")
    said = succeeds("convert", "adapter", "out.pt", "--merge-lora", "--fill-from", base).err
    assert "changes nothing" in said and "is merged" not in said
    config = Path("adapter/adapter_config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 0}))
    not_converted("lora_alpha is 0", "adapter", "--merge-lora", "--fill-from", base)
