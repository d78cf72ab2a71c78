"""Several folders, read as if their files had been copied into one."""

from collections.abc import Sequence
from functools import cached_property

from unshard.errors import DamageError
from unshard.storage.base import File, Location, Stat
from unshard.storage.threads import at_once


class Union(Location):
    """Several folders as one read-only location. Of files with the same name, the first folder's counts."""

    def __init__(self, folders: Sequence[Location]) -> None:
        super().__init__(folders[0].path)
        self.folders = folders
        self.is_remote = any(folder.is_remote for folder in folders)
        self._subfolders: dict[str, Union] = {}

    @cached_property
    def _holders(self) -> dict[str, list[tuple[Location, Stat]]]:
        holders: dict[str, list[tuple[Location, Stat]]] = {}
        for folder, children in at_once(self.folders, lambda folder: (folder, folder.children())):
            for name, stat in children.items():
                holders.setdefault(name, []).append((folder, stat))
        return holders

    def _child(self, relative: str) -> Location:
        name, _, rest = relative.partition("/")
        holders = self._holders.get(name)
        if not holders or not holders[0][1].is_folder:
            return (holders[0][0] if holders else self.folders[0]) / relative
        subfolder = self._subfolders.setdefault(name, Union([folder / name for folder, _ in holders]))
        return subfolder / rest if rest else subfolder

    def children(self) -> dict[str, Stat]:
        return {name: holders[0][1] for name, holders in sorted(self._holders.items())}

    @property
    def parent(self) -> Location:
        return self.folders[0].parent

    def at(self, path: str) -> Location:
        return self.folders[0].at(path)

    def stat(self) -> Stat | None:
        return self.folders[0].stat()

    def identity(self) -> object:
        return tuple(folder.identity() for folder in self.folders)

    def open(self) -> File:
        raise DamageError(f"{self} is a folder, where a file should be. Copy the whole checkpoint again.", path=self)

    def __str__(self) -> str:
        shown = [*map(str, self.folders)]
        return " + ".join(shown if len(shown) <= 3 else [shown[0], "...", shown[-1]])
