"""An optimizer with a `state_dict` or a `load_state_dict` of its own. All that is saved and loaded goes through them.

The innermost dict in its state dict that has torch's form is matched by parameter name, like any optimizer's state.
The rest is carried as it is.
"""

from collections.abc import Iterator
from typing import Any

import torch

from unshard.catalog.values import merged_into
from unshard.live.model.optimizers import LiveOptimizer

Path = tuple[Any, ...]
_HOOKS = ("state_dict_pre", "state_dict_post", "load_state_dict_pre", "load_state_dict_post")


def has_own_state_dict(optimizer: Any) -> bool:
    kind, stock = type(optimizer), torch.optim.Optimizer
    is_overridden = kind.state_dict is not stock.state_dict or kind.load_state_dict is not stock.load_state_dict
    return is_overridden or any(getattr(optimizer, f"_optimizer_{name}_hooks", None) for name in _HOOKS)


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """Returns an optimizer's groups, or else those of the optimizers that it holds."""
    if isinstance(groups := getattr(optimizer, "param_groups", None), list):
        return groups
    values = [item for value in vars(optimizer).values() for item in _items(value)]
    return [group for value in values if isinstance(value, torch.optim.Optimizer) for group in value.param_groups]


def _items(value: Any) -> list[Any]:
    return list(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value])


class OwnStateDict(LiveOptimizer):
    """An optimizer that is reached only through its state dict.

    `state` and `groups` are copies from that, which `restored` hands back.
    """

    def __init__(self, optimizer: Any) -> None:
        super().__init__(optimizer)
        real, state_dict = groups_of(optimizer), optimizer.state_dict()
        sizes = [len(group["params"]) for group in real]
        self.at, stock = max(
            _stock_parts(state_dict, sizes, ()), key=lambda candidate: len(candidate[0]), default=(None, None)
        )
        self._groups = [dict(group) for group in real]
        self._state: dict[Any, Any] = {}
        self._rest = state_dict
        if self.at is not None and stock is not None:
            self._keys = [group["params"] for group in stock["param_groups"]]
            self._groups = [
                {**group, "params": real_group["params"]}
                for group, real_group in zip(stock["param_groups"], real, strict=True)
            ]
            unclaimed = dict(stock["state"])
            self._state = {parameter: unclaimed.pop(key) for key, parameter in self._parameters() if key in unclaimed}
            left = {key: value for key, value in stock.items() if key not in ("state", "param_groups")}
            self._rest = _replaced(state_dict, self.at, left | ({"state": unclaimed} if unclaimed else {}))

    @property
    def groups(self) -> list[dict[str, Any]]:
        return self._groups

    @property
    def state(self) -> dict[Any, Any]:
        return self._state

    def _parameters(self) -> Iterator[tuple[Any, torch.Tensor]]:
        """Yields each parameter with its key in the state dict."""
        for keys, group in zip(self._keys, self._groups, strict=True):
            yield from zip(keys, group["params"], strict=True)

    def rest(self) -> Any:
        return self._rest

    def takes_rest(self, values: Any) -> bool:
        return True

    def set_rest(self, values: Any) -> None:
        self._rest = values

    def restored(self) -> None:
        state_dict = self._rest
        if self.at is not None:
            state = {key: self._state[parameter] for key, parameter in self._parameters() if parameter in self._state}
            groups = [{**group, "params": keys} for group, keys in zip(self._groups, self._keys, strict=True)]
            state_dict = merged_into(state_dict, self.at, {"state": state, "param_groups": groups})
        self.optimizer.load_state_dict(state_dict)


def _stock_parts(tree: Any, sizes: list[int], path: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields, with its path, each nested dict that has torch's form and groups of these `sizes`."""
    if not isinstance(tree, dict):
        return
    groups = tree["param_groups"] if isinstance(tree.get("param_groups"), list) else []
    if isinstance(tree.get("state"), dict) and [len(group.get("params", ())) for group in groups] == sizes:
        yield path, tree
    for key, value in tree.items():
        yield from _stock_parts(value, sizes, (*path, key)) if key != "state" else ()


def _replaced(tree: dict[Any, Any], path: Path, value: dict[Any, Any]) -> dict[Any, Any]:
    """Returns a copy of the tree with `value` at `path`."""
    return {**tree, path[0]: _replaced(tree[path[0]], path[1:], value)} if path else value
