"""The state of the random generators: Python's, numpy's, torch's and those of the model's devices."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy
import torch


def _accelerator() -> tuple[str, Any] | None:
    """Returns the accelerator's name and its torch module, if this process has used one."""
    device = torch.accelerator.current_accelerator()
    module = device and torch.get_device_module(device)
    return (device.type, module) if device and getattr(module, "is_initialized", lambda: True)() else None


def _generators(devices: Sequence[torch.device]) -> dict[str, tuple[Any, ...]]:
    """Returns, by the name of each device's generator, the arguments that choose it.

    A name has no device index, since a rank may resume on another device.
    """
    if not (accelerator := _accelerator()):
        return {}
    kind = accelerator[0]
    accelerators = [device for device in devices if device.type == kind]
    return {f"{kind} {place + 1}" if place else kind: (device,) for place, device in enumerate(accelerators)} or {
        kind: ()
    }


def rng_state(devices: Sequence[torch.device]) -> dict[str, Any]:
    """Returns the state of all generators. If no accelerator is among `devices`, the current one counts."""
    version, words, gauss = random.getstate()
    generator, keys, *rest = numpy.random.get_state()
    state = {
        "torch": torch.get_rng_state(),
        "python": (version, torch.tensor(words, device="cpu"), gauss),
        "numpy": (generator, torch.from_numpy(numpy.asarray(keys, "int64")), *rest),
    }
    for name, device in _generators(devices).items():
        state[name] = torch.get_device_module(name.split()[0]).get_rng_state(*device)
    return state


def set_rng_state(state: dict[str, Any], devices: Sequence[torch.device]) -> list[str]:
    """Restores the generators. Returns the devices that only the checkpoint or only this process has one for."""
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    generator, keys, *rest = state["numpy"]
    numpy.random.set_state((generator, keys.numpy().astype("uint32"), *rest))
    torch.set_rng_state(state["torch"])
    saved, present = set(state) - {"python", "numpy", "torch"}, _generators(devices)
    for name in saved & present.keys():
        torch.get_device_module(name.split()[0]).set_rng_state(state[name], *present[name])
    return sorted(saved ^ present.keys())


@contextmanager
def kept_rng() -> Iterator[None]:
    """Restores all random generators when the block ends.

    It covers all devices, since the block may use any. Their generators are on the host, so no device is touched.
    """
    devices = []
    if accelerator := _accelerator():
        devices = [torch.device(accelerator[0], index) for index in range(accelerator[1].device_count())]
    saved = rng_state(devices)
    try:
        yield
    finally:
        set_rng_state(saved, devices)
