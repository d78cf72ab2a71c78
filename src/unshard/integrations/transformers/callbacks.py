"""Finding out whether a callback's `on_save` reads the model.

After a background save it is called some steps late. It would then take later weights for those of the checkpoint.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn


def has_own_on_save(callbacks: Iterable[Any]) -> bool:
    """Says whether a callback has another `on_save` than transformers' own, which read only the checkpoint."""
    return any(not str(callback.on_save.__module__).startswith("transformers.") for callback in callbacks)


@contextmanager
def watched(model: nn.Module, on_read: Callable[[], None]) -> Iterator[None]:
    """Calls `on_read` whenever a module of the model is run, or asked for its state dict."""
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda *_: on_read()))
            hooks.enter_context(module.register_state_dict_pre_hook(lambda *_: on_read()))
        yield
