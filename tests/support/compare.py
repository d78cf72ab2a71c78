"""Bit-exact comparison of torch tensors."""

import torch


def raw_bytes(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same_tensors(got, want):
    """Two dicts have the same names, dtypes, shapes and bits."""
    assert sorted(got) == sorted(want), f"names differ: {sorted(set(got) ^ set(want))}"
    for name, tensor in want.items():
        assert (got[name].dtype, got[name].shape) == (tensor.dtype, tensor.shape), name
        assert raw_bytes(got[name]) == raw_bytes(tensor), f"{name} has other values"
