"""Who may read a new file: nobody who could not read its source, or the file that it replaces."""

import os
import stat as modes
from contextlib import suppress

_OTHERS = modes.S_IRWXG | modes.S_IRWXO


def readable_by(mode: int) -> int:
    """Returns all permissions of the owner, and of each class that may read such a file or enter such a folder."""
    group, others = (modes.S_IXGRP, modes.S_IXOTH) if modes.S_ISDIR(mode) else (modes.S_IRGRP, modes.S_IROTH)
    return modes.S_IRWXU | (modes.S_IRWXG if mode & group else 0) | (modes.S_IRWXO if mode & others else 0)


def initial_mode(replaced: str, max_mode: int) -> int:
    """Returns the mode to create a file with, so that nobody else can open it before `take_over_permissions`."""
    return 0o666 & max_mode & (~_OTHERS if os.path.isfile(replaced) else max_mode)


def take_over_permissions(descriptor: int, replaced: str, max_mode: int) -> None:
    """Gives a new file the group and the mode of the one that it replaces, if any, within `max_mode`."""
    model = current = os.fstat(descriptor)
    with suppress(OSError):
        model = os.stat(replaced)
    mode = (modes.S_IMODE(model.st_mode) | modes.S_IWUSR) & max_mode
    if model.st_gid != current.st_gid:
        try:
            os.fchown(descriptor, -1, model.st_gid)
        except OSError:  # so its group is another, which gets no more than all others
            mode &= ~modes.S_IRWXG | (mode << 3)
    if mode != modes.S_IMODE(current.st_mode):
        with suppress(OSError):  # this file system has no modes
            os.fchmod(descriptor, mode)
