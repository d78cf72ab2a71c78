"""Whatever is added to a checkpoint, renamed in it or dropped from it, no weight is lost without a word.

A conversion may refuse. If it succeeds, each weight is in the result with all its bits, or a notice names its place.
"""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file

import unshard
from tests.support.command import command
from tests.support.compare import raw_bytes
from tests.support.deepspeed_files import write_zero3
from tests.support.files import saved, saved_dcp, state

WEIGHTS = {name: tensor for name, tensor in state().items() if tensor.ndim and tensor.numel() and tensor.std()}
ADDED = {"bridge.weight": torch.randn(3, 5, generator=torch.Generator().manual_seed(1))}
# Most of these hold a word that also stands for something else: training state, a step, a leftover, a wrapper.
NAMES = ("projector", "resampler", "sampler", "optimized_head", "scaler", "rng_head", "hyper_params", "callbacks")
NAMES += ("model", "model_1", "step-30", "rank1", "ema.old", "module", "0")


def optimizer_state():
    parameter = torch.nn.Parameter(torch.ones(2))
    parameter.grad, optimizer = torch.ones(2), torch.optim.Adam([parameter])
    optimizer.step()
    return optimizer.state_dict()


def halves(weights):
    names = list(weights)
    return [{name: weights[name] for name in own} for own in (names[:5], names[5:])]


def one_file(folder, weights):
    saved(folder / "checkpoint.pt", {"model": weights, "optimizer": optimizer_state()})


def accelerate(folder, weights):
    saved(folder / "optimizer.bin", optimizer_state())
    saved(folder / "random_states_0.pkl", {"torch_manual_seed": torch.get_rng_state()})
    save_file(weights, folder / "model.safetensors")


def stage_files(folder, weights):
    for number, own in enumerate(halves(weights)):
        saved(folder / f"stage{number}.pt", own)


def stage_folders(folder, weights):
    for number, own in enumerate(halves(weights)):
        saved(folder / f"pp{number}/weights.pt", own)


def indexed(folder, weights):
    folder.mkdir()
    places = {}
    for number, own in enumerate(halves(weights), 1):
        save_file(own, folder / (file := f"model-0000{number}-of-00002.safetensors"))
        places |= dict.fromkeys(own, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def steps(folder, weights):
    saved(folder / "step-10/model.pt", state(seed=1))
    saved(folder / "step-20/model.pt", weights)


def dcp(folder, weights):
    saved_dcp(folder, {"model": weights})


def sharded(folder, weights):
    unshard.convert(saved(folder.with_suffix(".pt"), weights), folder, to="sharded", sync=False)


def deepspeed(folder, weights):
    (folder / "global_step5").mkdir(parents=True)
    (folder / "latest").write_text("global_step5")
    write_zero3(folder / "global_step5", weights, ranks=2)


def megatron(folder, weights):
    renamed = {name.replace("layers.", "blocks."): tensor for name, tensor in weights.items()}
    saved_dcp(folder / "iter_0000005", renamed)
    saved(folder / "iter_0000005/common.pt", {"iteration": 5})
    (folder / "iter_0000005/metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist"}))
    (folder / "latest_checkpointed_iteration.txt").write_text("5")


WRITERS = (one_file, accelerate, stage_files, stage_folders, indexed, steps, dcp, sharded, deepspeed, megatron)
each_sample = pytest.mark.parametrize("write", WRITERS)


def convert(source, *options):
    """Returns the bytes of the result's tensors, or None for a refusal; and all that was said."""
    outcome = command("convert", source, "out.safetensors", "--no-sync", "--overwrite", *options)
    assert outcome.code in (0, 2) and "bug in unshard" not in outcome.err, outcome.err
    result = None if outcome.code else load(Path("out.safetensors").read_bytes())
    return result and set(map(raw_bytes, result.values())), outcome.err


def has(result, weights):
    return set(map(raw_bytes, weights.values())) <= result


def names_one_of(said, names):
    return any(re.search(rf"""['/ ]{re.escape(str(name))}['/ .,]""", said) for name in names)


def files_in(folder):
    return sorted(path for path in Path(folder).rglob("*") if path.is_file())


def way_to(path):
    """The names of a file and of the folders between it and the checkpoint."""
    return path.parts[1:]


def own_places(folder):
    """The checkpoint's folder, and the deepest one that has its weights."""
    return dict.fromkeys([Path(folder), max(files_in(folder), key=lambda path: (len(path.parts), path)).parent])


@each_sample
def test_an_added_file(write):
    write(Path("ckpt"), WEIGHTS)
    assert has(convert("ckpt")[0], WEIGHTS)
    originals, lost = {name for path in files_in("ckpt") for name in way_to(path)}, []
    files = [f"{name}{ending}" for name in NAMES for ending in (".pt", "/weights.pt")]
    files += ["projector", "projector.safetensors", "projector.bin", "projector.pkl", "a/b/c/d/e/head.pt", "a/head"]
    for place in own_places("ckpt"):
        for file in files:
            top = place / Path(file).parts[0]
            if top.exists():
                continue
            saved(place / file, ADDED)
            if file.endswith(".safetensors"):
                save_file(ADDED, top)
            result, said = convert("ckpt")
            if result and not (has(result, ADDED) or names_one_of(said, set(way_to(place / file)) - originals)):
                lost.append((str(place / file), said))
            if result and not (has(result, WEIGHTS) or names_one_of(said, originals) or "the latest of" in said):
                lost.append((f"the model, beside {place / file}", said))
            shutil.rmtree(top) if top.is_dir() else top.unlink()
    assert not lost, "\n".join(map(str, lost))


@each_sample
def test_an_added_tensor(write):
    names = [f"{name}.weight" for name in NAMES[:8]] + ["rng_state", "step", "state.x.exp_avg"]
    weights = WEIGHTS | {name: torch.randn(2, 3) for name in names}
    write(Path("ckpt"), weights)
    assert has(convert("ckpt")[0], weights)


@pytest.mark.parametrize("save", [saved, saved_dcp])
@pytest.mark.parametrize("home", ["model", "encoder", None])
def test_an_added_entry(save, home):
    for number, name in enumerate(name for name in NAMES if name != home):
        for kind, (added, key) in enumerate(((ADDED, name), ({"inner": ADDED}, f"{name}.inner"))):
            source = save(f"ckpt{number}-{kind}", {name: added, **({home: WEIGHTS} if home else WEIGHTS)})
            result, said = convert(source)
            assert result is None or has(result, ADDED) or names_one_of(said, [name]), (name, said)
            assert result is None or has(result, WEIGHTS) or names_one_of(said, [home]), (name, said)
            assert convert(source, "--key", key)[0] == set(map(raw_bytes, ADDED.values()))


def test_weights_inside_an_optimizers_state_dict():
    saved("ckpt.pt", {"model": WEIGHTS, "optimizer": optimizer_state() | {"ema": ADDED}})
    assert names_one_of(convert("ckpt.pt")[1], ["optimizer.ema"])
    assert convert("ckpt.pt", "--key", "optimizer.ema")[0] == set(map(raw_bytes, ADDED.values()))
    for to in ("torch", "dcp", "sharded"):
        unshard.convert("ckpt.pt", f"all-{to}", part="all", to=to, sync=False)
        assert has(convert(f"all-{to}", "--key", "optimizer.ema")[0], ADDED)
        assert has(convert(f"all-{to}")[0], WEIGHTS)


@each_sample
def test_a_renamed_file(write):
    write(Path("ckpt"), WEIGHTS)
    lost = []
    for path in files_in("ckpt"):
        for name in ("other.pt", "optimizer_old.pt", "sampler.bin", "other", f"{path.name}.bak", f"{path.name}.part"):
            renamed = path.rename(path.with_name(name))
            result, said = convert("ckpt")
            is_skipped = "Skipping" in said and names_one_of(said, way_to(path))
            if result and not (has(result, WEIGHTS) or names_one_of(said, [name]) or is_skipped):
                lost.append((f"{path} as {name}", said))
            renamed.rename(path)
    assert not lost, "\n".join(map(str, lost))


@each_sample
def test_a_dropped_file(write):
    write(Path("ckpt"), WEIGHTS)
    assert command("convert", "ckpt", "plain.pt", "--no-sync").code == 0
    for path in files_in("ckpt"):
        path.rename("aside")
        result, said = convert("ckpt")
        is_skipped = names_one_of(said, way_to(path))
        assert result is None or has(result, WEIGHTS) or is_skipped or "--like checks that" in said, (path, said)
        result, said = convert("ckpt", "--like", "plain.pt")
        assert result is None or has(result, WEIGHTS) or is_skipped, (path, said)
        Path("aside").rename(path)


@each_sample
def test_a_reference_finds_renamed_and_dropped_tensors(write):
    write(Path("whole"), WEIGHTS)
    assert command("convert", "whole", "plain.pt", "--no-sync").code == 0
    others = {name: tensor for name, tensor in WEIGHTS.items() if name != "gate.weight"}
    for folder, weights in (("dropped", others), ("renamed", others | {"door.weight": WEIGHTS["gate.weight"]})):
        write(Path(folder), weights)
        result, said = convert(folder, "--like", "plain.pt")
        assert result is None and "'gate.weight'" in said
    assert "'door.weight'" in said
    write(Path("longer"), WEIGHTS | ADDED)
    result, said = convert("longer", "--like", "plain.pt")
    assert result is None and "'bridge.weight'" in said
