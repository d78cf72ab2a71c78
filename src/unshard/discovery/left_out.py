"""The weights in a folder that its checkpoint was not read from. They may be the trained ones, so each is named."""

import re
from collections.abc import Iterable, Sequence

from unshard.catalog import Catalog, Tensor
from unshard.catalog.values import leaves
from unshard.containers.entries import holds_tensors, model_names
from unshard.discovery.families import refuse_base_without_adapter
from unshard.discovery.folders import MOST_DEPTH, is_leftover, is_named_like_weights, may_hold_checkpoint, subfolders
from unshard.edits.adapters import peft
from unshard.edits.configs import ADAPTER
from unshard.errors import UnshardError, UnsupportedError, tolerating_errors
from unshard.formats.base import Request
from unshard.formats.files import Kind, read_file, sniff
from unshard.formats.registry import weight_suffixes
from unshard.messages import listed, notice
from unshard.runs.names import read_name
from unshard.storage import Location
from unshard.storage.union import Union

_FURTHER = -MOST_DEPTH  # as a depth to start from: what is left out is looked for twice as deep as a checkpoint
_TEXT = re.compile(r"\.(jsonl?|txt|md|ya?ml|toml|log|out|err|csv|py|sh|jinja|metadata|model)$|tfevents|^latest")
_MOST_OPENED = 16


def find_weights(folder: Location, names: Iterable[str]) -> list[str]:
    """Returns those of a folder's files and subfolders that may hold weights. One file speaks for its family."""
    children, holders = folder.children(), []
    verdicts: dict[str, bool] = {}
    for name in (name for name in names if name in children and not is_leftover(name)):  # some may have been pruned
        if children[name].is_folder:
            with tolerating_errors():  # credentials may cover only the checkpoint
                holders += [name] if may_hold_checkpoint(folder / name, _FURTHER) else []
        elif is_named_like_weights(name) or (children[name].size and not _TEXT.search(name)):
            if (family := read_name(name).family) not in verdicts and len(verdicts) < _MOST_OPENED:
                verdicts[family] = _may_hold_weights(folder / name)
            holders += [name] if verdicts.get(family, is_named_like_weights(name)) else []
    return holders


def _may_hold_weights(file: Location) -> bool:
    """Says whether a file may hold weights. A scheduler's or a random generator's state is not worth a notice."""
    try:
        if sniff(file.open()) is not Kind.TENSORS:
            return is_named_like_weights(file.name)
        tree = read_file(file).tree
    except UnshardError:  # it is only to be named, which hides nothing
        return is_named_like_weights(file.name)
    return holds_tensors(tree) or any(tensor.dtype.is_floating and tensor.shape for _, tensor in leaves(tree, Tensor))


def mention_leftovers(folder: Location) -> None:
    """Gives a notice about backups and unfinished copies, such as `stage1.pt.part`, but not about hidden files."""
    names = [
        name
        for name, stat in folder.children().items()
        if is_leftover(name) and not name.startswith((".", "__MACOSX")) and not name.endswith(".lock")
        if stat.is_folder or any(suffix in name for suffix in weight_suffixes())
    ]
    if names:
        notice(f"Not read, since by their names they are backups or unfinished: {listed(names)} in {folder}.")


def mention_unread(folder: Location, names: Sequence[str], parts: Sequence[Catalog], request: Request) -> None:
    """Gives a notice about the `names` that `find_weights` returned, and refuses if one is the model's adapter."""
    if not names:
        return
    notice(f"Not read, although they may hold weights: {listed(names, 20)} in {folder}.")
    if isinstance(folder, Union) or any(peft.has_adapters(part.model) for part in parts):
        return
    for name in names:
        if not read_name(name).steps and (folder / name / ADAPTER).is_file():
            refuse_base_without_adapter(folder, folder / name, request)


def refuse_tree_of_tensors(folder: Location, names: Sequence[str]) -> None:
    """Refuses a tree with a file for each tensor, any one subfolder of which would pass for a tiny checkpoint."""
    if len(names) > 1 and all(_starts_with_lone_tensor(folder / name) for name in names):
        raise UnsupportedError(
            f"{folder} is a tree with a file for each tensor, as nanotron writes it, which unshard does not read. "
            "Convert it with the tools of the framework that wrote it.",
            path=folder,
        )


def _starts_with_lone_tensor(folder: Location) -> bool:
    """Says whether the first weight file in or below a folder holds one tensor, without a parameter's name."""
    for _ in range(2 * MOST_DEPTH):
        children = folder.children()
        if files := sorted(name for name in children if name.endswith(weight_suffixes())):
            with tolerating_errors():
                tree = read_file(folder / files[0]).tree
                return len(list(leaves(tree, Tensor))) == 1 and not model_names(tree)
            return False
        if not (below := subfolders(children)):
            break
        folder /= min(below)
    return False
