"""A stand-in accelerator that needs no GPU. `install` registers it with torch as the device "sim".

It shows placement, generators, the bytes that cross the bus, and accesses that are not ordered after a write. It cannot
show speed, NCCL, an allocator's reuse of memory, a write that overtakes a read, or code that only CUDA runs.
"""

import os
import subprocess
import tempfile
import warnings
import zlib
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import torch

_DEVICES = 8
_generators = [torch.Generator().manual_seed(0) for _ in range(_DEVICES)]


class Counts(NamedTuple):
    """The first four are bytes."""

    to_host: int
    to_device: int
    pageable: int  # of the copies, either way
    pinned: int  # newly allocated
    races: int
    copies: int  # between the host and a device
    waits: int  # of the host, for a stream or an event


def take_counts():
    """Returns what has happened since the last call."""
    return Counts(*torch.ops.sim.take_counts())


def build():
    """Compiles the library, once for each source and installation of torch."""
    source, root = Path(__file__).with_name("stand_in.cpp"), torch.__path__[0]
    key = zlib.crc32(source.read_bytes() + f"{root} {torch.__version__}".encode())
    library = Path(tempfile.gettempdir(), f"unshard-stand-in-{os.getuid()}-{key:x}.so")
    if not library.exists():
        partial = f"{library}.{os.getpid()}"
        flags = ["-std=c++20", "-shared", "-fPIC", f"-isystem{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
        flags.append(f"-isystem{root}/include/torch/csrc/api/include")
        subprocess.run(
            [os.environ.get("CXX", "c++"), source, *flags, "-lc10", "-ltorch_cpu", "-o", partial], check=True
        )
        os.replace(partial, library)
    return library


@cache
def install():
    """Returns the kernels that are registered from Python, which the cache keeps alive."""
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _device_module())
    torch.ops.load_library(build())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    kernels = torch.library.Library("aten", "IMPL")
    for name in ("uniform_", "normal_", "bernoulli_.float"):
        kernels.impl(name, _random_kernel(name.partition(".")[0]), "PrivateUse1")
    # For `tensor.data = ...` between the CPU and the device, which torch allows with CUDA.
    with warnings.catch_warnings(action="ignore"):
        name = "_has_compatible_shallow_copy_type"
        kernels.impl(name, _are_compatible, "CompositeImplicitAutograd", allow_override=True)
    return kernels


def _are_compatible(first, second):
    return first.layout == second.layout and first.is_meta == second.is_meta


def _random_kernel(name):
    def kernel(tensor, *arguments, generator=None):
        memory = torch.ops.sim.for_writing(tensor.detach())
        getattr(memory, name)(*arguments, generator=_generators[tensor.device.index])
        return tensor

    return kernel


def _index(device=None):
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return torch.accelerator.current_device_index() if index is None else index


class _Stream(torch.Stream):
    def __new__(cls, device=None, priority=0):
        return torch.Stream(torch.device("sim", _index(device)), priority=priority)


class _Event(torch.Event):
    def __new__(cls, *_, **__):
        return torch.Event("sim")


@contextmanager
def _on_stream(stream):
    stream = stream or torch.accelerator.current_stream()
    before = torch.accelerator.current_stream(stream.device)
    torch.accelerator.set_stream(stream)
    try:
        yield
    finally:
        torch.accelerator.set_stream(before)


def _device_module():
    """Returns `torch.sim`, with as much of `torch.cuda` as torch's wrappers use."""
    module = ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        is_current_stream_capturing=lambda: False,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        device_count=lambda: _DEVICES,
        current_device=_index,
        set_device=lambda device: torch.accelerator.set_device_index(_index(device)),
        device=lambda device: torch.accelerator.device_index(_index(device)),
        current_stream=lambda device=None: torch.accelerator.current_stream(_index(device)),
        synchronize=lambda device=None: torch.accelerator.synchronize(_index(device)),
        stream=_on_stream,
        Stream=_Stream,
        Event=_Event,
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in _generators],
        get_rng_state=lambda device=None: _generators[_index(device)].get_state(),
        set_rng_state=lambda state, device=None: _generators[_index(device)].set_state(state),
    )
    return module
