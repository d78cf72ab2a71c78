"""A process group that, like NCCL, takes only a device's tensors. It stages them through the host, over gloo.

It serves the stand-in, and ranks that share one GPU, which NCCL refuses.
"""

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future


def register(device_type):
    dist.Backend.register_backend("staged", StagedGroup, devices=[device_type])
    return "staged"


def _on_host(tensor):
    if tensor.is_cpu:
        raise RuntimeError("No backend type associated with device type cpu")
    return tensor.detach().cpu().contiguous()


def _finish(targets, values):
    for target, value in zip(targets, values, strict=True):
        target.detach().copy_(value.view(target.shape))
    future = torch.futures.Future()
    future.set_result(targets)
    return _create_work_from_future(future)


class _Transfer(dist._Work):
    def __init__(self, work, then=lambda: None):
        super().__init__()
        self._work, self._then = work, then

    def wait(self, timeout=None):
        if work := self._work:  # gloo would wait for a second transfer
            self._work = None
            work.wait()
            self._then()
        return True


class StagedGroup(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self._gloo, self._name = dist.ProcessGroupGloo(store, rank, size, timeout), None

    def getBackendName(self):
        return "staged"

    def _set_group_name(self, name):
        self._name = name

    def getGroupName(self):
        return self._name

    group_name = property(getGroupName)

    def _gathered(self, tensor):
        """Returns every rank's tensor, stacked."""
        own = _on_host(tensor).view(-1).view(torch.uint8)
        everyone = own.new_empty(self.size(), len(own))
        self._gloo.allgather([list(everyone)], [own]).wait()
        return everyone.view(-1).view(tensor.dtype).view(self.size(), tensor.numel())

    def _reduced(self, tensor, options):
        operation, everyone = options.reduceOp if options else dist.ReduceOp.SUM, self._gathered(tensor)
        for known, reduce in {"SUM": torch.sum, "AVG": torch.mean, "MAX": torch.amax, "MIN": torch.amin}.items():
            if operation == getattr(dist.ReduceOp, known):
                return reduce(everyone, 0)
        raise NotImplementedError(operation)

    def allreduce(self, tensors, options=None):
        return _finish(tensors, [self._reduced(tensor, options) for tensor in tensors])

    def broadcast(self, tensors, options):
        return _finish(tensors, [self._gathered(tensor)[options.rootRank] for tensor in tensors])

    def scatter(self, outputs, inputs, options):
        everyone = torch.stack(inputs[0] if inputs else outputs * self.size())
        return _finish(outputs, [self._gathered(everyone)[options.rootRank].view(self.size(), -1)[self.rank()]])

    def allgather(self, outputs, inputs, options=None):
        return _finish(outputs[0], self._gathered(inputs[0]))

    def allgather_into_tensor_coalesced(self, outputs, inputs, options=None):
        return _finish(outputs, map(self._gathered, inputs))

    def reduce_scatter_tensor_coalesced(self, outputs, inputs, options=None):
        return _finish(outputs, [self._reduced(one, options).view(self.size(), -1)[self.rank()] for one in inputs])

    def all_gather_single(self, output, own, options=None):
        return self.allgather_into_tensor_coalesced([output], [own])

    def reduce_scatter_single(self, output, own, options=None):
        return self.reduce_scatter_tensor_coalesced([output], [own], options)

    # torch has renamed these over its releases.
    _allgather_base, all_gather_single_coalesced = all_gather_single, allgather_into_tensor_coalesced
    _reduce_scatter_base, reduce_scatter_single_coalesced = reduce_scatter_single, reduce_scatter_tensor_coalesced

    def barrier(self, options=None, **_):
        self._gloo.barrier().wait()
        return _finish([], [])

    def send(self, tensors, rank, tag):
        return _Transfer(self._gloo.send([_on_host(tensors[0])], rank, tag))

    def recv(self, tensors, rank, tag):
        values = [_on_host(tensors[0])]
        return _Transfer(self._gloo.recv(values, rank, tag), lambda: _finish(tensors, values))
