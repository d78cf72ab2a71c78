"""Lightning's checkpoint dict, from a file, from one of Lightning's folders or from one of unshard's."""

import mmap
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from unshard.api.source import Source
from unshard.catalog import Catalog
from unshard.catalog.values import fully_read
from unshard.containers.torch_file import ZIP_MAGIC
from unshard.edits.parts import trusted_optimizers
from unshard.engine import Budget, Reader
from unshard.errors import DamageError, UnsupportedError, UsageError
from unshard.formats.files import read_file
from unshard.formats.sharded.reader import MANIFEST
from unshard.integrations.lightning.values import unpacked, unpickling
from unshard.live.model import state
from unshard.live.model.inventory import local_of
from unshard.live.model.restore_plan import RestorePlan
from unshard.live.transfer.fill import fill
from unshard.messages import notices_on_success
from unshard.options import Options, PathLike, ReadOptions
from unshard.storage import Location, Storage, files_closed

META = "meta.pt"  # in Lightning's folders, all but weights and optimizers
MODEL, OPTIMIZERS = "state_dict", "optimizer_states"
_BLOCK = 4 << 20


@files_closed()
def read_whole(path: PathLike, weights_only: bool | None, *, with_optimizers: bool = True) -> dict[str, Any]:
    """Returns Lightning's checkpoint dict, with whole tensors on the CPU.

    A file's tensors are mapped. A folder's are in pieces, so they are read.
    """
    location = Storage().locate(path)
    if location.stat() is None:
        raise FileNotFoundError(f"There is no checkpoint at {location}.")  # Lightning's contract for plugins
    if location.is_file():
        return _require_lightning_entries(_mapped(location, weights_only, check=True), location)
    pickled = pickled_entries(location)
    with notices_on_success():
        source = Source.of(path, Options(ReadOptions, {"key": MODEL if pickled else None, "keep_names": True}))
        catalog = source.plain(source.find())
        tree: dict[str, Any] = {MODEL: catalog.model | catalog.model_values, "extra": {} if pickled else catalog.extra}
        if with_optimizers and catalog.optimizers:
            tree[OPTIMIZERS] = _stock_optimizers(catalog, location)
        tree = _read(fully_read(tree), location)
    return other_entries(location, tree.pop("extra"), weights_only) | tree


def pickled_entries(location: Location) -> Location | None:
    """Returns the file in which Lightning's own strategies keep hyperparameters, loops and callbacks."""
    if location.is_file():
        return location
    return location / META if (location / META).is_file() and not (location / MANIFEST).is_file() else None


def other_entries(location: Location, extra: dict[str, Any], weights_only: bool | None) -> dict[str, Any]:
    """Returns all but the weights and the optimizers. `extra` is what unshard has read of them."""
    if file := pickled_entries(location):
        entries = _require_lightning_entries(_mapped(file, weights_only, check=file is not location), location)
        return {key: value for key, value in entries.items() if key not in (MODEL, OPTIMIZERS)}
    return _require_lightning_entries(unpacked(extra, "checkpoint", weights_only), location)


def _require_lightning_entries(entries: Any, location: Location) -> dict[str, Any]:
    """Returns `entries`, and refuses them unless a Lightning Trainer saved them."""
    if not isinstance(entries, dict) or "pytorch-lightning_version" not in entries:
        raise UsageError(
            f"{location} is not from a Lightning Trainer. Load its weights with unshard.load.", path=location
        )
    return entries


def _stock_optimizers(catalog: Catalog, location: Location) -> list[dict[str, Any]]:
    """Returns a state dict for each optimizer, and refuses one whose parameters' order is unknown.

    `load_state_dict` pairs parameters by their order in the groups, whatever their keys are.
    """
    optimizers = trusted_optimizers(catalog)
    if not all(optimizer.ordered for optimizer in optimizers):
        raise UnsupportedError(
            f"{location} does not tell the order of its optimizer's parameters. Use UnshardStrategy.", path=location
        )
    return [{"state": optimizer.state, "param_groups": optimizer.groups} for optimizer in optimizers]


def _read(tree: dict[str, Any], location: Location) -> dict[str, Any]:
    """Returns the tree with each of its described tensors read into a torch tensor."""
    into, reader = RestorePlan(local_of), Reader(Budget.of(remote=location.is_remote))
    tree = state.restore("", tree, into)
    fill(into.fills, reader)
    reader.finish()
    return tree


def _mapped(location: Location, weights_only: bool | None, *, check: bool) -> Any:
    """Loads a torch file by mapping it copy-on-write.

    With `check`, its CRCs are checked first. Workers share the file's pages. An optimizer adopts these tensors, so a
    write must copy the page first.
    """
    read_file(location)  # names any damage to the file's structure, as torch does not
    is_zip = location.open().read(0, len(ZIP_MAGIC)) == ZIP_MAGIC
    with _on_disk(location) as path, unpickling(location):
        if check and is_zip:
            _check_records(path, location)
        with torch.serialization.set_default_mmap_options(mmap.MAP_PRIVATE):
            return torch.load(path, map_location="cpu", mmap=is_zip, weights_only=weights_only)


@contextmanager
def _on_disk(location: Location) -> Iterator[str]:
    """Yields a local path of the file, which for a URL is a temporary download. A mapping outlives that name."""
    if not location.is_remote:
        yield location.path
        return
    file = location.open()
    with tempfile.NamedTemporaryFile(suffix=".ckpt") as copy:
        for start in range(0, file.size, 8 * _BLOCK):
            copy.write(file.read(start, min(8 * _BLOCK, file.size - start)))
        copy.flush()
        yield copy.name


def _check_records(path: str, location: Location) -> None:
    """Checks the CRC of each record in a torch file, which torch itself never does. Zero means none was computed."""
    try:
        with zipfile.ZipFile(path) as archive:
            for record in filter(lambda record: record.CRC, archive.infolist()):
                with archive.open(record) as data:
                    while data.read(_BLOCK // 4):
                        pass
    except zipfile.BadZipFile as error:
        raise DamageError(f"{location} is damaged: {error}. Resume from another checkpoint.", path=location) from error
