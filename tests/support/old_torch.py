"""What torch 2.7 itself cannot do over gloo, made up for so that the tests can train on it."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.pipelining import schedules

IS_OLD = torch.__version__ < "2.8"
trains_by_itself = pytest.mark.skipif(IS_OLD, reason="torch 2.7 cannot train this example over gloo")


def _batch_p2p(operations, desc=None):
    """Its schedules wait only for the last transfer of a batch, and deadlock."""
    works = dist.batch_isend_irecv(operations) if operations else []
    return SimpleNamespace(wait=lambda: [work.wait() for work in works]) if works else None


def _averaging(collective):
    """FSDP2 asks for an average, which gloo refuses or silently skips."""

    def call(*arguments, op=dist.ReduceOp.SUM, group=None, **options):
        if op != dist.ReduceOp.AVG:
            return collective(*arguments, op=op, group=group, **options)
        collective(*arguments, group=group, **options)
        (arguments[0] if arguments else options["output"]).div_(dist.get_world_size(group))
        return None

    return call


if IS_OLD:
    schedules._batch_p2p = _batch_p2p
    dist.all_reduce, dist.reduce_scatter_tensor = _averaging(dist.all_reduce), _averaging(dist.reduce_scatter_tensor)
