"""Get the plain PyTorch model back from any checkpoint or running job, and load it into any layout.

The names in `__all__` are the public interface. Each is imported on first use, so that work on files never pays for
torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unshard.errors import UnshardError
from unshard.version import __version__

if TYPE_CHECKING:
    from unshard.api.checkpoint import open
    from unshard.api.convert import convert
    from unshard.api.diff import diff
    from unshard.api.inspect import inspect
    from unshard.api.verify import verify
    from unshard.live.gradients import gradients, map_gradients
    from unshard.live.loading.latest import latest
    from unshard.live.loading.load import load
    from unshard.live.model.inventory import unwrap
    from unshard.live.pipelines import attach, detach, detached, switch
    from unshard.live.saving.gather import gather, state_dict
    from unshard.live.saving.save import save

_MODULES = {
    "convert": "api.convert",
    "diff": "api.diff",
    "inspect": "api.inspect",
    "open": "api.checkpoint",
    "verify": "api.verify",
    "attach": "live.pipelines",
    "detach": "live.pipelines",
    "detached": "live.pipelines",
    "gather": "live.saving.gather",
    "gradients": "live.gradients",
    "latest": "live.loading.latest",
    "load": "live.loading.load",
    "map_gradients": "live.gradients",
    "save": "live.saving.save",
    "state_dict": "live.saving.gather",
    "switch": "live.pipelines",
    "unwrap": "live.model.inventory",
}

__all__ = [
    "UnshardError",
    "__version__",
    "attach",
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
    "switch",
    "unwrap",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'unshard' has no attribute {name!r}")
    try:
        return getattr(import_module(f"unshard.{_MODULES[name]}"), name)
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise UnshardError(f"unshard.{name} works on running models, and needs torch. Install it.") from None


def __dir__() -> list[str]:
    return __all__
