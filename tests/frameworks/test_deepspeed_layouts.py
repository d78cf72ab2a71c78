"""Layouts that no job here can write, since they are too large or from other releases. torch cuts the partitions."""

import pytest
import torch
from safetensors.torch import load_file

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.deepspeed_files import padded_chunks, write_zero3
from unshard.discovery.discover import discover
from unshard.formats.base import Request
from unshard.storage import Storage


def weights_of(count):
    generator = torch.Generator().manual_seed(0)
    return {f"{n}.weight": torch.randn(5 + n, 7, generator=generator) for n in range(count)}


def converted(folder, **options):
    unshard.convert(folder, folder / "out" / "model.safetensors", overwrite=True, **options)
    return load_file(folder / "out" / "model.safetensors")


def test_description_does_not_grow_with_ranks_times_parameters(tmp_path):
    weights, ranks = weights_of(12), 128
    write_zero3(tmp_path, weights, ranks)
    [catalog] = discover([Storage().locate(tmp_path)], Request()).parts
    seen, waiting = set(), list(catalog.model.values())
    while waiting:
        seen.add(tensor := waiting.pop())
        waiting += [t for _, source in tensor.pieces for t in getattr(source, "inputs", ()) if t not in seen]
    assert sum(len(tensor.pieces) for tensor in seen) <= ranks + 2 * len(weights)
    assert_same_tensors(converted(tmp_path), weights)


def test_mics_saves_only_its_first_group_of_ranks(tmp_path):
    write_zero3(tmp_path, weights := weights_of(3), 2, dp_world_size=8)
    assert_same_tensors(converted(tmp_path), weights)


def test_autoep_is_refused_by_name(tmp_path):
    write_zero3(tmp_path, weights_of(3), 2, ds_autoep_layers=[{"module_path": "mlp"}])
    with pytest.raises(unshard.UnsupportedError, match="AutoEP"):
        converted(tmp_path)


def test_shapes_of_another_model_are_refused(tmp_path):
    write_zero3(tmp_path, weights_of(3), 2, param_shapes=[{"0.weight": (5, 7), "1.weight": (6, 7)}])
    with pytest.raises(unshard.DamageError, match="should hold 78"):
        converted(tmp_path)


def test_zero2_of_release_0_5(tmp_path):
    """Shapes are in the optimizer's files, ties only in the module, and the fused optimizer counts steps per group."""
    weights = weights_of(3)
    module = {name: weight.half() for name, weight in weights.items()}
    module["head.weight"] = module["0.weight"]
    torch.save({"module": module, "dp_world_size": 4}, tmp_path / "mp_rank_00_model_states.pt")
    for rank, partition in enumerate(padded_chunks(torch.cat([w.flatten() for w in weights.values()]), 4, 8)):
        optimizer = {
            "zero_stage": 2,
            "partition_count": [4],
            "base_optimizer_state": {
                "state": {0: {"exp_avg": -partition}},
                "param_groups": [{"params": [0], "step": 9}],
            },
            "single_partition_of_fp32_groups": [partition],
        }
        saved = {"optimizer_state_dict": optimizer, "param_shapes": [{name: w.shape for name, w in weights.items()}]}
        torch.save(saved, tmp_path / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
    assert_same_tensors(converted(tmp_path), weights | {"head.weight": weights["0.weight"]})
    state = converted(tmp_path, part="optimizer")
    assert torch.equal(state["2.weight.exp_avg"], -weights["2.weight"]) and state["2.weight.step"] == 9
