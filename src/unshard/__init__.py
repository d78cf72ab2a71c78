"""Get the plain PyTorch model back from any checkpoint or running job, and load it into any layout.

The names in `__all__` are the public interface. The verbs that need torch or numpy are imported on first use, so that
a conversion needs neither.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from unshard.api.average import average
from unshard.api.checkpoint import Checkpoint, LazyTensor, open
from unshard.api.convert import convert
from unshard.api.inspect import inspect
from unshard.api.listing import checkpoints
from unshard.errors import (
    AmbiguityError,
    DamageError,
    MismatchError,
    RankError,
    StorageError,
    UnshardError,
    UnsupportedError,
    UsageError,
)
from unshard.info import Info
from unshard.results import Comparison, Conversion, Difference, LoadReport, RunCheckpoint, Verification
from unshard.runs.retention import Keep
from unshard.version import __version__

if TYPE_CHECKING:
    from unshard.api.diff import diff
    from unshard.api.verify import verify
    from unshard.live.gradients import gradients, map_gradients
    from unshard.live.loading.latest import latest
    from unshard.live.loading.load import load
    from unshard.live.model.inventory import unwrap
    from unshard.live.pipelines import attach, detach, detached, switch
    from unshard.live.saving.gather import gather, state_dict
    from unshard.live.saving.save import save
    from unshard.live.streaming.stream import stream

_LAZY = {
    "api.diff": ["diff"],
    "api.verify": ["verify"],
    "live.gradients": ["gradients", "map_gradients"],
    "live.loading.latest": ["latest"],
    "live.loading.load": ["load"],
    "live.model.inventory": ["unwrap"],
    "live.pipelines": ["attach", "detach", "detached", "switch"],
    "live.saving.gather": ["gather", "state_dict"],
    "live.saving.save": ["save"],
    "live.streaming.stream": ["stream"],
}

__all__ = [
    "AmbiguityError",
    "Checkpoint",
    "Comparison",
    "Conversion",
    "DamageError",
    "Difference",
    "Info",
    "Keep",
    "LazyTensor",
    "LoadReport",
    "MismatchError",
    "RankError",
    "RunCheckpoint",
    "StorageError",
    "UnshardError",
    "UnsupportedError",
    "UsageError",
    "Verification",
    "__version__",
    "attach",
    "average",
    "checkpoints",
    "convert",
    "detach",
    "detached",
    "diff",
    "gather",
    "gradients",
    "inspect",
    "latest",
    "load",
    "map_gradients",
    "open",
    "save",
    "state_dict",
    "stream",
    "switch",
    "unwrap",
    "verify",
]

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any name

    def __getattr__(name: str) -> object:
        module = next((module for module, names in _LAZY.items() if name in names), None)
        if module is None:
            raise AttributeError(f"module 'unshard' has no attribute {name!r}")
        try:
            return getattr(import_module(f"unshard.{module}"), name)
        except ModuleNotFoundError as error:
            if error.name != "torch":
                raise
            raise UsageError(f"unshard.{name} works on running models, and needs torch. Install it.") from None


def __dir__() -> list[str]:
    return __all__
