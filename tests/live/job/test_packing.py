"""Ranks whose descriptions are pooled save what they would if each sent its own in full."""

from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import unshard
from benchmarks import large_save
from tests.support.folders import contents_of_save
from tests.support.layouts import start
from tests.support.ranks import run_ranks
from unshard.catalog import Held, Piece
from unshard.edits.joining.pooled import Pooled
from unshard.live.job import catalog as job_catalog
from unshard.live.job.packing import Packed
from unshard.live.saving import reuse


def save_afresh(path, job):
    reuse._last = None
    unshard.save(path, job.model, job.optimizer, sync=False)


def save_both_ways(folder, layouts):
    for layout in layouts:
        job = start(layout)
        job.train([0])
        with patch.object(Pooled, "joined", autospec=True, side_effect=Pooled.joined) as joined:
            save_afresh(folder / layout / "packed", job)
        with patch.object(job_catalog, "pack", Packed):
            save_afresh(folder / layout / "in full", job)
        if dist.get_rank() == 0:
            assert joined.called, layout
            assert contents_of_save(folder / layout / "packed") == contents_of_save(folder / layout / "in full"), layout


@pytest.mark.parametrize(("world_size", "layouts"), [(3, ["ddp", "fsdp2"]), (4, ["fsdp2_tp", "pipeline_ddp"])])
def test_pooled_descriptions_give_the_same_files(world_size, layouts, tmp_path):
    run_ranks(world_size, save_both_ways, tmp_path, layouts)


@pytest.mark.parametrize("like", [False, True])
def test_rank_0_makes_no_object_for_a_piece(tmp_path, monkeypatch, like):
    made = Counter()
    for kind in (Held, Piece):
        monkeypatch.setattr(
            kind, "__new__", lambda kind, *own, new=kind.__new__: made.update([kind]) or new(kind, *own)
        )
    monkeypatch.setattr(reuse, "_last", None)
    large_save.save(tmp_path, ranks=100, tensors=200, like=like)
    assert 0 < made.total() < 100 * 200 // 2


def test_the_manifest_of_many_ranks_places_every_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(reuse, "_last", None)
    large_save.save(
        tmp_path, ranks=70, tensors=80, adam=True, with_files=True
    )  # more pieces than are regrouped at once
    assert unshard.verify(tmp_path)
    rows = torch.cat([tensor.torch()[:, 0] for tensor in unshard.open(tmp_path).model.values()])
    assert rows.tolist() == list(range(70 * 80))
