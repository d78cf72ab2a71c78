"""The promise to programs: these names, arguments and flags keep working. Lines may be added, and none may change."""

import dataclasses
import inspect
import re
import typing

import pytest

import unshard
from tests.support.command import command
from tests.support.folders import ROOT
from tests.support.models import Net
from unshard import recipes

EDITS = "dtype exclude fused include keep_dtype keep_names like merge_lora rename replicas trim_padding"
EDITS += " config recipe same_config"
READING = f"mixed_steps {EDITS} fill_from key storage_options"
TEAM = "alone group timeout"
# Positional arguments in their order, then keyword arguments.
FUNCTIONS = {
    "attach": ("pipeline model", f"optimizer {TEAM}"),
    "average": ("sources dest", f"dry_run last max_shard_size memory overwrite quantize sync to weights {READING}"),
    "checkpoints": ("folder", "storage_options"),
    "convert": ("source dest", f"dry_run max_shard_size memory overwrite part quantize sync to {READING}"),
    "detach": ("pipeline", f"everywhere into {EDITS} {TEAM}"),
    "detached": ("pipeline", f"everywhere into {EDITS} {TEAM}"),
    "diff": ("a b", f"atol memory part rtol {READING}"),
    "gather": ("model", f"everywhere into {EDITS} {TEAM}"),
    "gradients": ("model", f"exclude include like replicas tied {TEAM}"),
    "inspect": ("source", READING),
    "latest": ("folder", f"storage_options {TEAM}"),
    "load": (
        "source model optimizer",
        f"check_slices device extra if_resized init memory per_rank rng strict trainable_only {READING} {TEAM}",
    ),
    "map_gradients": ("model fn", f"exclude include like replicas tied {TEAM}"),
    "open": ("source", f"check_slices {READING}"),
    "save": (
        "path model optimizer",
        "background extra keep max_shard_size memory overwrite per_rank quantize storage_options sync to "
        f"trainable_only {EDITS} {TEAM}",
    ),
    "state_dict": ("model", f"everywhere {EDITS} {TEAM}"),
    "stream": ("model", f"check_slices device everywhere quantize to {READING} {TEAM}"),
    "switch": ("old new batches", TEAM),
    "unwrap": ("model", ""),
    "verify": ("source", f"all memory {READING}"),
}
ERRORS = [
    "AmbiguityError",
    "DamageError",
    "MismatchError",
    "RankError",
    "StorageError",
    "UnsupportedError",
    "UsageError",
]
RESULTS = [
    "Checkpoint",
    "Comparison",
    "Conversion",
    "Difference",
    "Info",
    "Keep",
    "LazyTensor",
    "LoadReport",
    "RunCheckpoint",
    "Verification",
]
READING_FLAGS = (
    "dtype exclude fill-from fused include keep-dtype keep-names key like merge-lora rename replicas trim-padding"
)
READING_FLAGS += " config mixed-steps no-same-config recipe"
FLAGS = {
    "average": f"dry-run last max-shard-size memory no-sync output overwrite quantize to weights {READING_FLAGS}",
    "convert": f"dry-run max-shard-size memory no-sync output overwrite part quantize to {READING_FLAGS}",
    "diff": f"atol json memory part rtol {READING_FLAGS}",
    "inspect": f"json {READING_FLAGS}",
    "list": "json",
    "verify": f"all json memory {READING_FLAGS}",
}


def test_names():
    assert sorted(unshard.__all__) == sorted(["UnshardError", "__version__", *FUNCTIONS, *ERRORS, *RESULTS])
    reference = (ROOT / "docs/python.md").read_text()
    names = [*unshard.__all__, *(f"recipes.{name}" for name in recipes.__all__)]
    assert [name for name in names if f"::: unshard.{name}\n" not in reference] == ["__version__"]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arguments(name):
    function, positional, keywords = inspect.unwrap(getattr(unshard, name)), [], []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.VAR_KEYWORD:
            hint = typing.get_type_hints(function)[parameter.name]
            keywords += typing.get_args(hint)[0].__annotations__
        else:
            (keywords if parameter.kind is parameter.KEYWORD_ONLY else positional).append(parameter.name)
    assert (positional, sorted(keywords)) == (FUNCTIONS[name][0].split(), sorted(FUNCTIONS[name][1].split()))


@pytest.mark.parametrize("verb", FLAGS)
def test_flags(verb):
    assert set(re.findall(r"--([a-z][a-z-]+)", command(verb, "--help").out)) - {"help"} == set(FLAGS[verb].split())


def attributes(result):
    fields = [field.name for field in dataclasses.fields(result)] if dataclasses.is_dataclass(result) else []
    return " ".join(sorted({name for name in (*dir(type(result)), *fields) if not name.startswith("_")}))


def test_results(tmp_path):
    path = tmp_path / "saved"
    unshard.save(path, Net())
    checkpoint, report = unshard.open(path), unshard.load(path, Net())
    assert attributes(checkpoint) == "extra info model optimizer param_groups"
    assert attributes(checkpoint.model["scale"]) == "dtype numpy shape torch"
    assert attributes(checkpoint.info) == "batches_in_flight format mesh nodes step versions world_size"
    assert attributes(report) == "all_ranks extra inexact missing notices per_rank saved_with unexpected"
    assert attributes(unshard.convert(path, tmp_path / "a.pt")) == "dest files format nbytes notices tensors"
    assert (
        attributes(unshard.verify(path))
        == "checkpoints nbytes non_finite notices ok path problems step tensors unchecked"
    )
    compared = "compared different differs_only_in equal in_both only_in_a only_in_b renamed"
    assert attributes(unshard.diff(path, path)) == compared
    keys = f"{attributes(checkpoint.info)} extra model models notices optimizer parts problems source"
    assert sorted(unshard.inspect(path)) == sorted(keys.split())
    described = unshard.inspect(path)["model"]["scale"]
    assert " ".join(sorted(described)) == "dtype nbytes pieces replicas shape split_dims tied_to"
    assert attributes(unshard.checkpoints(tmp_path)[0]) == "complete format path size step world_size"
    unshard.save(tmp_path / "other", Net(seed=1))
    assert (
        attributes(unshard.diff(path, tmp_path / "other").different["scale"]) == "a b elements is_cast largest relative"
    )


def test_the_integrations():
    from unshard.integrations import lightning

    def arguments(function):
        return " ".join(inspect.signature(function).parameters)

    assert lightning.__all__ == ["UnshardCheckpointIO", "UnshardStrategy", "load_from_checkpoint"]
    assert arguments(lightning.UnshardStrategy) == "args weights_only replicas kwargs"
    assert arguments(lightning.load_from_checkpoint) == "cls path map_location hparams_file strict weights_only hparams"
