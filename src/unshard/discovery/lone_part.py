"""A source that looks whole, and may be one part of the checkpoint around it."""

from unshard.catalog import Tensor
from unshard.catalog.values import leaves
from unshard.errors import UsageError, tolerating_errors
from unshard.formats.base import Request
from unshard.formats.files import read_file
from unshard.formats.registry import folder_formats
from unshard.messages import notice
from unshard.runs.names import Name, read_name
from unshard.storage import Location


def question_surroundings(source: Location, request: Request) -> None:
    """Refuses a source that some format knows as one rank's share of the checkpoint around it."""
    whole = None
    with tolerating_errors():  # credentials may cover only the source
        whole = next(filter(None, (kind.enclosing(source) for kind in folder_formats())), None)
    if whole:
        request.refuse(
            UsageError(f"{source} is only one shard of a checkpoint. Give its folder, {whole}.", path=source)
        )


def question_lone_part(file: Location, request: Request) -> None:
    """Refuses a file that is named as one part, unless its siblings may be replicas. Then it gives a notice."""
    reading, family = read_name(file.name), _family_of(file)
    sibling = next((name for name in family if name != file.name), None)
    if sibling is None:
        notice(f"By its name, {file.name} may be only one part of a model.{request.advise('like', '{} checks that.')}")
        return
    # Renumbered stages look alike, and so do the results of a training's stage 1 and stage 2. Those have no stage 0.
    is_pipeline = any(member.stage == 0 for member in family.values())
    if reading.is_slice or is_pipeline or _shapes(file) != _shapes(file.parent / sibling):
        _refuse(file, sibling, file.parent, request)
    else:
        notice(f"Only {file.name} is read. If {sibling} is another part and not a replica, give their folder.")


def question_part_folder(source: Location, request: Request) -> None:
    """Refuses a source that is, or lies in, one of several folders such as `tp0` and `tp1`, which count from zero.

    Where the other folders may be replicas, it gives a notice instead.
    """
    folder = source if source.is_folder() else source.parent
    if not (reading := read_name(folder.name)).places:
        return
    family = {}
    with tolerating_errors():  # credentials may cover only the source
        family = _family_of(folder)
    sibling = next((name for name in family if name != folder.name), None)
    if sibling is None or all(any(member.place) for member in family.values()):
        return
    if reading.is_slice or (folder is not source and _shapes(source) != _shapes(folder.parent / sibling / source.name)):
        _refuse(source, sibling, folder.parent, request)
    else:
        notice(f"Only {folder.name} is read. If {sibling} is another part and not a replica, give their folder.")


def _family_of(part: Location) -> dict[str, Name]:
    """Returns the names beside a file or folder that differ from its own at most in their place."""
    reading, names = read_name(part.name), {name: read_name(name) for name in part.parent.children()}
    return {name: sibling for name, sibling in names.items() if _without_place(sibling) == _without_place(reading)}


def _without_place(name: Name) -> object:
    return name.family, name.totals, name.steps, name.others


def _refuse(source: Location, sibling: str, whole: Location, request: Request) -> None:
    request.refuse(
        UsageError(
            f"{source} is only one shard of a checkpoint, beside {sibling}. Give its folder, {whole}."
            + request.advise("like", "If it is a whole model after all, {} with the plain model proves it."),
            path=source,
        )
    )


def _shapes(file: Location) -> dict[str, tuple[int, ...]] | None:
    with tolerating_errors():
        return {path: tensor.shape for path, tensor in leaves(read_file(file).tree, Tensor)}
    return None
