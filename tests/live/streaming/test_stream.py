"""`stream`, on real ranks."""

import os
import threading
import time
import weakref
from itertools import islice
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import unshard
from tests.support.compare import assert_same_tensors
from tests.support.folders import flip_byte
from tests.support.layouts import layouts_for, new_net, start
from tests.support.ranks import Died, run_ranks
from unshard.live.job import catalog as job_catalog
from unshard.live.ranks.requests import Requests
from unshard.live.streaming import batches as streaming
from unshard.live.transfer.memory import BLOCK
from unshard.messages import held_notices


def sharded(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def large():
    """Each of its tensors travels by itself."""
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(BLOCK // 3000, 500, bias=False) for _ in range(6)))


def every_layout():
    for layout in layouts_for(dist.get_world_size()):
        model = start(layout, seed=3).model
        want = new_net(3).state_dict()
        if layout == "traced":
            del want["nothing"]  # the tracer drops what is unused
        assert_same_tensors(dict(unshard.stream(model)), {} if dist.get_rank() else want)
        cast = dict(unshard.stream(model, everywhere=True, dtype="bfloat16"))
        assert_same_tensors(cast, {name: tensor.bfloat16() for name, tensor in want.items()})


@pytest.mark.parametrize("world_size", [2, 4])
def test_every_layout(world_size):
    run_ranks(world_size, every_layout)


def large_tensors():
    def build():
        torch.manual_seed(0)
        return nn.Linear(2049, 1025)

    for dtype in (torch.float32, torch.bfloat16):
        got = dict(unshard.stream(sharded(build()), everywhere=True, dtype=dtype))
        assert got["weight"].nbytes > BLOCK
        assert_same_tensors(got, build().to(dtype).state_dict())


def test_tensors_of_several_blocks():
    run_ranks(3, large_tensors)


def ranks_that_are_asked():
    asked, ask = set(), Requests.ask

    def noted(requests, rank, request, **buffers):
        if "reply" in buffers:
            asked.add(rank)
        ask(requests, rank, request, **buffers)

    Requests.ask = noted
    hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
    found = []
    for model in (DistributedDataParallel(large()), fully_shard(large(), mesh=hybrid)):
        assert_same_tensors(dict(unshard.stream(model, everywhere=True)), large().state_dict())
        found.append(set(asked))
    return found


def test_each_rank_reads_the_replica_that_is_nearest():
    assert run_ranks(4, ranks_that_are_asked) == [[set(), {partner}] for partner in (1, 0, 3, 2)]


def statistics_that_differ():
    model = DistributedDataParallel(nn.BatchNorm1d(3))
    model.module.running_mean.fill_(dist.get_rank() + 1)
    return dict(unshard.stream(model, everywhere=True))["running_mean"].tolist()


def test_all_ranks_get_the_same_of_replicas_that_differ():
    assert run_ranks(2, statistics_that_differ) == [[1, 1, 1]] * 2


def save_with_dcp(folder):
    dcp.save(start("tp", seed=3).model.state_dict(), checkpoint_id=folder)


def test_from_what_ranks_have_saved(tmp_path):
    run_ranks(2, save_with_dcp, tmp_path)
    assert_same_tensors(dict(unshard.stream(tmp_path)), new_net(3).state_dict())
    weights = unshard.stream([tmp_path], include="layers.1.*", dtype="float16")
    name, tensor = next(weights)
    weights.close()
    assert name.startswith("layers.1.") and tensor.equal(new_net(3).state_dict()[name].half())
    assert not [thread for thread in threading.enumerate() if thread.name == "unshard-stream"]
    with pytest.raises(unshard.StorageError, match="does not exist"):
        unshard.stream(tmp_path / "absent")


def as_a_folder_has_it(folder):
    from peft import LoraConfig, get_peft_model

    from tests.support.tiny import randomised, tiny

    model = tiny("Qwen3MoeForCausalLM", tie_word_embeddings=True)
    model.save_pretrained(folder / "plain")
    got = dict(unshard.stream(sharded(model), to="hf", everywhere=True))
    assert_same_tensors(got, load_file(folder / "plain/model.safetensors"))
    assert any(".experts.3." in name for name in got) and "lm_head.weight" not in got

    unshard.save(folder / "step-1", model)
    assert_same_tensors(dict(unshard.stream(folder / "step-1", to="hf")), got)

    def adapted():
        return randomised(get_peft_model(tiny("LlamaForCausalLM"), LoraConfig(r=2, target_modules=["q_proj"])))

    merged = dict(unshard.stream(sharded(adapted()), to="hf", merge_lora=True, everywhere=True))
    torch.testing.assert_close(merged, dict(adapted().merge_and_unload().state_dict()))


def test_experts_ties_and_adapters_come_as_transformers_saves_them(tmp_path):
    run_ranks(2, as_a_folder_has_it, tmp_path)


def stopping_early():
    rank, want, model = dist.get_rank(), large().state_dict(), sharded(large())

    def all_is_well():
        dist.barrier()
        assert_same_tensors(dict(unshard.stream(model, everywhere=True)), want)

    for everywhere in (False, True):
        for count in (0, 1, 6):  # rank 0 drops its stream; the others read on
            got = dict(islice(unshard.stream(model, everywhere=everywhere), None if rank else count))
            assert_same_tensors(got, dict(islice(want.items(), 6 * everywhere if rank else count)))
            dist.barrier()
    try:
        for _ in unshard.stream(model, everywhere=True):
            assert rank != 1, "the engine failed"
    except AssertionError:
        assert rank == 1
    for _ in unshard.stream(model, everywhere=True):
        dist.barrier()  # the job's own collectives go on beside it
    all_is_well()

    kept = unshard.stream(model, everywhere=True)
    next(kept)
    all_is_well()
    with pytest.raises(unshard.UsageError, match="ended by a later collective call"):
        list(kept)

    with pytest.raises(unshard.RankError, match="No tensor was taken") as caught:
        kept = unshard.stream(model, timeout=2)
        next(kept)
        dist.barrier()  # rank 0 goes on, without closing it
        list(kept)
    if rank:
        dist.barrier()
    assert caught.value.ranks == [0]

    for wrong in ({"to": "gguf"}, {"device": "nowhere"}, {"device": "hpu"}, {"device": "meta"}, {"key": "ema"}):
        with pytest.raises(unshard.UsageError):
            unshard.stream(model, **wrong)
    all_is_well()


def test_a_rank_that_stops_early_or_raises_leaves_none_hanging():
    run_ranks(3, stopping_early, timeout=100)


def dying():
    with pytest.raises(unshard.RankError) as caught:
        for _ in unshard.stream(sharded(large()), everywhere=True):
            if dist.get_rank() == 1:
                os._exit(9)
    return caught.value.ranks


def test_a_rank_that_dies_is_named():
    assert run_ranks(2, dying, may_die=True, timeout=60) == [[1], Died(9)]


def test_only_the_next_tensor_is_read_ahead_and_none_is_kept(monkeypatch):
    made, empty_like, model = [], streaming._empty_like, large()

    def noted(*arguments):
        made.append(weakref.ref(tensor := empty_like(*arguments)))
        return tensor

    monkeypatch.setattr(streaming, "_empty_like", noted)
    for number, (_, tensor) in enumerate(unshard.stream(model)):
        while len(made) < min(number + 2, 6):
            time.sleep(0.001)
        time.sleep(0.02)
        alive = [one() for one in made if one() is not None]
        assert alive[0] is tensor and len(alive) == min(2, 6 - number)
        del alive


def test_damage_in_a_source_is_raised_before_the_end(tmp_path):
    flat = torch.randn(3 * BLOCK // 4)  # one checksum covers all of its views
    torch.save({f"{number}.weight": part for number, part in enumerate(flat.chunk(3))}, tmp_path / "flat.pt")
    assert torch.cat([tensor for _, tensor in unshard.stream(tmp_path / "flat.pt")]).equal(flat)
    flip_byte(tmp_path / "flat.pt", 10_000)
    with pytest.raises(unshard.DamageError):
        list(islice(unshard.stream(tmp_path / "flat.pt"), 3))


def to_ranks_without_a_model(receiver):
    from tests.support.tiny import tiny

    rank, trainers = dist.get_rank(), [other for other in range(3) if other != receiver]
    mesh, model = DeviceMesh("cpu", trainers), tiny("Qwen3MoeForCausalLM", tie_word_embeddings=True)
    want = dict(unshard.stream(model, to="hf", dtype="bfloat16", alone=True))
    model = None if rank == receiver else fully_shard(model, mesh=mesh)
    for everywhere in (False, True):
        weights = unshard.stream(model, to="hf", dtype="bfloat16", everywhere=everywhere)
        assert sorted(weights.specs) == sorted((name, tensor.shape, tensor.dtype) for name, tensor in want.items())
        got = dict(weights)
        assert_same_tensors(got, want if everywhere or rank == receiver else {})
        assert not got or list(got) == [spec.name for spec in weights.specs]
    with pytest.raises(unshard.UsageError, match="No rank passed a model"):
        unshard.stream(None)


@pytest.mark.parametrize("receiver", [0, 2])
def test_a_rank_without_a_model_receives_the_others(receiver):
    run_ranks(3, to_ranks_without_a_model, receiver)


def repeated():
    model = DistributedDataParallel(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    model.module[1].running_mean.fill_(dist.get_rank())
    with (
        patch.object(job_catalog, "join_parts", side_effect=job_catalog.join_parts) as planning,
        held_notices() as notices,
    ):
        for value in range(3):
            model.module[0].weight.detach().fill_(value)
            assert (dict(unshard.stream(model, everywhere=True))["0.weight"] == value).all()
        assert dist.get_rank() or (planning.call_count, len(notices)) == (1, 1)
        assert dict(unshard.stream(model, everywhere=True, dtype="float16"))["0.weight"].dtype == torch.float16
        model.module[0].weight.detach().add_(dist.get_rank())
        with pytest.raises(unshard.DamageError, match=r"0\.weight"):
            unshard.stream(model, dtype="float16")


def test_a_repeated_stream_plans_and_speaks_once_and_still_compares_replicas():
    run_ranks(2, repeated)
