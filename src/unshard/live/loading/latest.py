"""`latest`"""

import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Unpack

from unshard.api.source import PathLike
from unshard.discovery.run import Commit, commits
from unshard.edits.options import refuse_unknown
from unshard.errors import UnshardError
from unshard.storage import Storage

if TYPE_CHECKING:
    from unshard.live.ranks.team import TeamOptions


def latest(
    folder: PathLike, *, storage_options: Mapping[str, Any] | None = None, **options: "Unpack[TeamOptions]"
) -> str | None:
    """The path of the checkpoint that was committed last in `folder`, the same on all ranks; or None."""
    refuse_unknown(options, ("group", "timeout", "alone"))

    def newest() -> list[Commit]:
        location = Storage(storage_options).locate(folder)
        if location.is_file():
            raise UnshardError(f"{location} is a file. Give the folder that holds the run's checkpoints.")
        return commits(location)[-1:]

    if "torch" in sys.modules:
        from unshard.live.ranks.team import Team
        from unshard.live.saving import background

        background.join()  # which may yet commit a later one, and prune this one
        # Every rank looks, since each node may have a disk of its own.
        found = Team.assemble("latest", **options).reduce(newest, lambda all_found: max(all_found))
    else:
        found = newest()
    return f"{str(folder).rstrip('/')}/{found[0].name}" if found else None
