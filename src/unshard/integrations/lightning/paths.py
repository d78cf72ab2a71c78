"""Replacing and removing what is at a checkpoint's path. `last.ckpt` may be a file, a folder or a link to either."""

import os
import shutil

from lightning.fabric.utilities.cloud_io import get_filesystem

from unshard.errors import UsageError
from unshard.formats.sharded.reader import MANIFEST
from unshard.integrations.lightning.reading import META
from unshard.options import PathLike
from unshard.storage import Location, Storage
from unshard.storage.local.durable import partial_path, reporting, sync_folder


def is_real_folder(location: Location) -> bool:
    """Says whether the location is a folder, and not a link to one."""
    return location.is_folder() and not os.path.islink(location.path)


def require_replaceable(location: Location) -> None:
    """Refuses a folder that holds something other than a checkpoint."""
    if is_real_folder(location) and (names := location.children()) and not names.keys() & {MANIFEST, META}:
        raise UsageError(f"{location} is a folder, and not a checkpoint. Choose another path.", path=location)


def hidden_beside(location: Location) -> Location:
    """Returns where a checkpoint is built, unseen by `ckpt_path="last"`, which goes by names alone."""
    return location.at(partial_path(os.path.normpath(location.path)))


def move_over(new: Location, location: Location) -> None:
    """Renames `new` to `location`, and removes what was there. Of a link, the target stays.

    It works also where a rename alone cannot: between a file and a folder, and over a folder.
    """
    path, old = os.path.normpath(location.path), f"{new.path}.old"
    with reporting("write", location):
        _remove_local(old)
        if os.path.lexists(path):
            os.rename(path, old)
        os.rename(new.path, path)
        sync_folder(os.path.dirname(path))
        _remove_local(old)


def remove(path: PathLike) -> None:
    """Removes the file, folder or link at a path or URL, if there is one."""
    location = Storage().locate(path)
    if is_real_folder(location):
        location.remove([MANIFEST], sync=True)  # first, so that what a kill leaves is not taken for a checkpoint
    if not location.is_remote:
        with reporting("remove", location):
            _remove_local(location.path)
        return
    files = get_filesystem(str(path))
    files.invalidate_cache()  # it has not seen what unshard wrote and removed
    if files.exists(str(path)):
        files.rm(str(path), recursive=True)


def _remove_local(path: str) -> None:
    if os.path.islink(path) or os.path.isfile(path):
        os.unlink(path)
    elif os.path.isdir(path):
        shutil.rmtree(path)
