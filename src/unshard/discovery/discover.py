"""From the paths that the user gave to the parts of one checkpoint."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from unshard.catalog import Origin, Tensor
from unshard.catalog.names import natural_order
from unshard.catalog.values import leaves
from unshard.containers.entries import has_parameters
from unshard.discovery import loose
from unshard.discovery.families import NEWEST, Member
from unshard.discovery.folders import TENSOR_FILES, format_of, may_hold_checkpoint, members_of, subfolders
from unshard.discovery.nodes import joined_nodes
from unshard.discovery.numbering import MissingPart, missing_places, numbering
from unshard.discovery.steps import Found, by_step, newest_complete, step_folders
from unshard.errors import UnshardError
from unshard.formats.base import Request
from unshard.formats.files import INDEX_SUFFIX, Kind, read_file, read_json, sniff
from unshard.formats.registry import ENCLOSING
from unshard.messages import listed
from unshard.notices import give, held_notices, notice
from unshard.storage import Location, Stat


def discover(sources: Sequence[Location], request: Request) -> Found:
    for source in sources:
        if source.stat() is None:
            raise UnshardError(f"{source} does not exist. Check the path.")
    if len({source.identity() for source in sources}) < len(sources):
        raise UnshardError("The same source is given twice. Name each part once.")
    if len(sources) == 1:
        if not request.has_reference:
            _question_surroundings(sources[0], request)
        return _read_folder(sources[0], request) if sources[0].is_folder() else _read_one_file(sources[0], request)
    if all(source.is_file() for source in sources):
        return _read_files(sources, request)
    nodes = joined_nodes(sources, named=True) if all(source.is_folder() for source in sources) else None
    return _read_each(sources, request) if nodes is None else _read_folder(nodes, request)


def _read_files(files: Sequence[Location], request: Request) -> Found:
    for file in files:
        _refuse_part_of_a_format(file)
    unique = len({file.name for file in files}) == len(files)
    members = [Member(file.name if unique else str(file), file) for file in files]
    return Found(loose.read(members, "The list of sources", request, explicit=True), files[0].parent)


def _read_each(sources: Sequence[Location], request: Request) -> Found:
    """Each source is a checkpoint of a part: of one stage, say, or of the optimizer."""
    names = [numbering(source.name) for source in sources]
    if len({name.family for name in names}) == 1:
        sources = sorted(sources, key=lambda source: natural_order(source.name))
        if not request.has_reference and (error := missing_places(names, "The list of sources")):
            request.refuse(error)
    # A source that is one part by itself may well look incomplete. Coverage is proven when they have been joined.
    found = [discover([source], replace(request, has_reference=True)) for source in sources]
    parts = []
    for source, one in zip(sources, found, strict=True):
        stage = numbering(source.name).stage
        for part in one.parts:
            label = f"{source}/{part.origin.label}".rstrip("/")
            parts.append(replace(part, origin=Origin(label, part.origin.stage if stage is None else stage)))
    if not request.has_reference and len({frozenset(part.model) for part in parts if part.model}) > 1:
        notice("Nothing in the files proves that the sources hold all parts of the model. --like checks that.")
    return Found(parts, found[0].folder)


def _names_a_format(file: Location) -> bool:
    return format_of({file.name: Stat(False, 0, 0)}) is not None


def _refuse_part_of_a_format(file: Location) -> None:
    if _names_a_format(file):
        raise UnshardError(f"{file} is only one shard of a checkpoint. Give its folder, {file.parent}.")


def _read_one_file(file: Location, request: Request) -> Found:
    folder, kind = file.parent, sniff(file.open())
    if kind not in TENSOR_FILES and _names_a_format(file):  # the metadata stands for its folder
        return _read_folder(folder, request)
    _refuse_part_of_a_format(file)
    if kind is Kind.JSON:
        if "weight_map" not in read_json(file):
            raise UnshardError(f"{file} is JSON, but not the index of a checkpoint. Give the folder, {folder}.")
        return Found(loose.read([Member(file.name + INDEX_SUFFIX, file)], file, request), folder)
    try:
        parts = loose.read([Member(file.name, file)], file, request)
    except MissingPart as error:
        raise MissingPart(
            f"This is only one shard of a checkpoint; give its folder, {folder}. {error.args[0]}"
        ) from None
    # What unshard wrote is whole, whatever it is called.
    if not request.has_reference and numbering(file.name).places and not parts[0].plain:
        _question_lone_part(file, request)
    return Found(parts, folder)


def _question_surroundings(source: Location, request: Request) -> None:
    whole = None
    with suppress(UnshardError):  # credentials may cover only the source
        whole = next(filter(None, (find(source) for find in ENCLOSING)), None)
    if whole:
        request.refuse(
            UnshardError(
                f"{source} is only one shard of a checkpoint. Give its folder, {whole}. To take this part by itself, "
                "pass it as --like too."
            )
        )


def _question_lone_part(file: Location, request: Request) -> None:
    """A file beside others of its family is a whole model only if they are its replicas."""
    own = numbering(file.name)
    names = {name: numbering(name) for name in file.parent.children()}
    family = [name for name, other in names.items() if other._replace(places=own.places) == own]
    sibling = next((name for name in family if name != file.name), None)
    if sibling is None:
        notice(f"By its name, {file.name} may be only one part of a model. --like checks that.")
        return
    # Renumbered stages look alike, and so do the results of a training's stage 1 and stage 2. Those have no stage 0.
    is_pipeline = any(names[name].stage == 0 for name in family)
    if own.is_slice or is_pipeline or _shapes(file) != _shapes(file.parent / sibling):
        request.refuse(
            UnshardError(
                f"{file} is only one shard of a checkpoint, beside {sibling}. Give its folder, {file.parent}. "
                "To take this file by itself, pass it as --like too."
            )
        )
    else:
        notice(f"Only {file.name} is read. If {sibling} is another part and not a replica, give their folder.")


def _shapes(file: Location) -> dict[str, tuple[int, ...]] | None:
    with suppress(UnshardError):
        return {path: tensor.shape for path, tensor in leaves(read_file(file).tree, Tensor)}
    return None


def _read_folder(folder: Location, request: Request, depth: int = 0) -> Found:
    children = folder.children()
    reader = format_of(children)
    if reader and (parts := reader.read(folder, request)) is not None:
        return _read_folder(parts, request, depth + 1) if isinstance(parts, Location) else Found(parts, folder)
    members, below = members_of(folder, children), subfolders(children)
    part_folders = [name for name in below if numbering(name).places and not numbering(name).steps]
    may_be_nodes = not members and not step_folders(below)
    if may_be_nodes and (nodes := joined_nodes([folder / name for name in below], named=False)):
        return _read_folder(nodes, request)
    if len(part_folders) > 1 and not members:
        return _read_part_folders(folder, part_folders, request)
    try:
        with held_notices() as notices:
            found = _read_members(members, folder, request)
    except loose.NoModel:
        if inside := [name for name in below if may_hold_checkpoint(folder / name, depth + 1)]:
            return _read_below(folder, inside, request, depth)
        raise
    if steps := [name for name in step_folders(below) if may_hold_checkpoint(folder / name, depth + 1)]:
        if not any(has_parameters(part.model) for part in found.parts):  # a data set's statistics, say
            return _read_below(folder, steps, request, depth)
        notices.append(f"Reading the files in {folder} itself, not those in {listed(reversed(steps), 2)}.")
    give(notices)
    return found


def _read_part_folders(folder: Location, names: list[str], request: Request) -> Found:
    listings = {name: (folder / name).children() for name in names}
    if any(map(format_of, listings.values())):
        return discover([folder / name for name in names], request)
    members = [
        Member(f"{name}/{member.name}", member.location)
        for name, children in listings.items()
        for member in members_of(folder / name, children)
    ]
    return _read_members(members, folder, request)


def _read_below(folder: Location, names: list[str], request: Request, depth: int) -> Found:
    last = [name for name in names if NEWEST.fullmatch(name.partition(".")[0])]
    steps = names if len(names) == 1 else step_folders(names) + last[-1:]
    others = [name for name in names if name not in steps]
    if not steps:
        raise UnshardError(f"{folder} holds several checkpoints: {listed(names, 8)}. Give the path of one.")
    if others:
        notice(f"Not considered, since their names give no step: {listed(others)}.")
    return newest_complete({n: partial(_read_folder, folder / n, depth=depth + 1) for n in steps}, folder, request)


def _read_members(members: list[Member], folder: Location, request: Request) -> Found:
    if not members:
        raise loose.NoModel(f"{folder} holds no checkpoint that unshard knows. Check the path.")
    steps = by_step(members, request)
    has_last = any(NEWEST.fullmatch(member.numbering.label) for member in members)
    if len(steps) > 1 and not has_last:
        return newest_complete({name: partial(_read_step, own, folder) for name, own in steps.items()}, folder, request)
    return _read_step([members, *steps.values()][-1], folder, request)


def _read_step(members: list[Member], folder: Location, request: Request) -> Found:
    parts = loose.read(members, folder, request)
    holders = [part.origin.label for part in parts if part.model]
    if len(holders) == 1 and (name := numbering(holders[0])).places and not name.totals and not request.has_reference:
        if error := missing_places([name], folder):
            request.refuse(error)
        notice(f"By its name, {holders[0]} may be only one part of a model. --like checks that.")
    return Found(parts, folder)
