"""Edits of `Net`'s gradients, for unshard and for the plain model that gives the independent answer."""

import torch

import unshard


def edit(grads):
    """Clips by the global norm in place, and zeroes one layer by assignment."""
    if grads:
        norm = torch.stack([grad.float().norm() for grad in grads.values()]).norm()
        for grad in grads.values():
            grad.mul_(min(1.0, 0.1 / norm.item()))
        grads["layers.1.fc.weight"] = torch.zeros_like(grads["layers.1.fc.weight"])


def noisy(name, grad):
    return grad + 0.01 * torch.randn(grad.shape)


def plain_gradients(net):
    return {name: parameter.grad for name, parameter in net.named_parameters() if parameter.grad is not None}


def edit_plain(net):
    grads = plain_gradients(net)
    edit(grads)
    for name, grad in grads.items():
        net.get_parameter(name).grad = grad


def edit_with_unshard(model, **options):
    with unshard.gradients(model, **options) as grads:
        edit(grads)


def assert_close(got, want, atol=1e-4, rtol=1e-3):
    assert sorted(got) == sorted(want)
    torch.testing.assert_close(dict(got), dict(want), atol=atol, rtol=rtol)
