"""From the paths that the user gave to the parts of one checkpoint."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import takewhile

from unshard.catalog import Origin
from unshard.catalog.names import natural_order
from unshard.containers.entries import has_parameters
from unshard.discovery import loose
from unshard.discovery.families import Member
from unshard.discovery.folders import format_of, may_hold_checkpoint, members_of, subfolders
from unshard.discovery.found import Found
from unshard.discovery.left_out import find_weights, mention_leftovers, mention_unread, refuse_tree_of_tensors
from unshard.discovery.lone_part import question_lone_part, question_part_folder, question_surroundings
from unshard.discovery.nodes import joined_nodes
from unshard.discovery.numbering import MissingPart, missing_places, numbering
from unshard.discovery.run import Run
from unshard.discovery.steps import find_step, mention_mixed_steps
from unshard.errors import AmbiguityError, UsageError, tolerating_errors
from unshard.formats.base import FolderFormat, Request
from unshard.formats.files import Kind, read_json, sniff
from unshard.formats.hf.reader import INDEX_SUFFIX
from unshard.messages import emit_notices, held_notices, listed, notice
from unshard.storage import Location, Stat
from unshard.storage.base import absent

_CHECKS = "{} checks that."


def discover(sources: Sequence[Location], request: Request) -> Found:
    found = _find(sources, request)
    mention_mixed_steps(found.parts)
    first = found.parts[0]
    if first.info.step is None:
        first.info = replace(first.info, step=find_step(first.extra))
    return found


def _find(sources: Sequence[Location], request: Request) -> Found:
    for source in sources:
        if source.stat() is None:
            raise absent(source)
    if len({source.identity() for source in sources}) < len(sources):
        raise UsageError("The same source is given twice. Name each part once.")
    if len(sources) == 1:
        if not request.has_reference:
            question_surroundings(sources[0], request)
        found = _read_folder(sources[0], request) if sources[0].is_folder() else _read_one_file(sources[0], request)
        if not request.has_reference and not found.parts[0].plain:
            question_part_folder(sources[0], request)
        return found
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
        if not request.has_reference and (error := missing_places(names, "The list of sources", request)):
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
        advice = request.advise("like", _CHECKS)
        notice(f"Nothing in the files proves that the sources hold all parts of the model.{advice}")
    return Found(parts, found[0].folder)


def _names_a_format(file: Location) -> bool:
    return format_of({file.name: Stat(False, 0, 0)}) is not None


def _refuse_part_of_a_format(file: Location) -> None:
    if _names_a_format(file):
        raise UsageError(f"{file} is only one shard of a checkpoint. Give its folder, {file.parent}.", path=file)


def _read_one_file(file: Location, request: Request) -> Found:
    folder, kind = file.parent, sniff(file.open())
    if kind is not Kind.TENSORS and _names_a_format(file):  # the metadata stands for its folder
        return _read_folder(folder, request)
    _refuse_part_of_a_format(file)
    if kind is Kind.JSON:
        if "weight_map" not in read_json(file):
            raise UsageError(
                f"{file} is JSON, but not the index of a checkpoint. Give the folder, {folder}.", path=file
            )
        return Found(loose.read([Member(file.name + INDEX_SUFFIX, file)], file, request), folder)
    try:
        parts = loose.read([Member(file.name, file)], file, request)
    except MissingPart as error:
        raise MissingPart(
            f"This is only one shard of a checkpoint; give its folder, {folder}. {error.message}", path=folder
        ) from None
    # What unshard wrote is whole, whatever it is called.
    if not request.has_reference and numbering(file.name).places and not parts[0].plain:
        question_lone_part(file, request)
    return Found(parts, folder)


def _read_folder(folder: Location, request: Request, depth: int = 0) -> Found:
    children = folder.children()
    mention_leftovers(folder)
    if (reader := format_of(children)) and (found := _read_format(reader, folder, request, depth)):
        return found
    members, below = members_of(folder, children), subfolders(children)
    part_folders = [name for name in below if numbering(name).places and not numbering(name).steps]
    may_be_nodes = not members and not Run.by_step(below)
    if may_be_nodes and (nodes := joined_nodes([folder / name for name in below], named=False)):
        return _read_folder(nodes, request)
    if len(part_folders) > 1 and not members:
        found = _read_part_folders(folder, part_folders, request)
        mention_unread(folder, find_weights(folder, [n for n in below if n not in part_folders]), found.parts, request)
        return found
    below = [name for name in below if all(name != member.name for member in members)]
    try:
        with held_notices() as notices:
            found = _read_members(members, folder, request)
    except loose.NoModel:
        if inside := _read_inside(folder, below, request, depth):
            return inside
        raise
    if steps := [name for name in Run.by_step(below) if may_hold_checkpoint(folder / name, depth + 1)]:
        if not any(has_parameters(part.model) for part in found.parts):  # a data set's statistics, say
            notice(f"Not read, since no model is among them: {listed(member.name for member in members)}.")
            mention_unread(folder, find_weights(folder, [name for name in below if name not in steps]), [], request)
            return _read_below(folder, steps, request, depth)
        notices.append(
            f"Reading the files in {folder} itself, not those in {listed(reversed(steps), 2)}. They may be older, or "
            f"of another model. For the run's highest step, give {folder / steps[-1]}."
        )
    emit_notices(notices)
    if request.wants_model and _lacks_model(found, below):
        with held_notices() as notices:
            inside = _read_inside(folder, below, request, depth)
        if inside and any(has_parameters(part.model) for part in inside.parts):
            emit_notices(notices)
            if any(part.model for part in found.parts) or any(part.optimizers for part in inside.parts):
                notice(f"Not read, since no model is among them: {listed(member.name for member in members)}.")
                return inside
            return Found([*inside.parts, *found.parts], inside.folder)
    mention_unread(folder, find_weights(folder, [name for name in below if name not in steps]), found.parts, request)
    return found


def _lacks_model(found: Found, below: list[str]) -> bool:
    """Accelerate's hooks and verl put the model in a subfolder, and leave seeds and other state beside it."""
    if any(has_parameters(part.model) for part in found.parts):
        return False
    return "model" in below or not any(t.dtype.is_floating for part in found.parts for t in part.model.values())


def _read_format(reader: FolderFormat, folder: Location, request: Request, depth: int) -> Found | None:
    if (parts := reader.read(folder, request)) is None:
        return None
    inner = reader.follow_pointer(folder)
    found = _read_folder(parts, request, depth + 1) if isinstance(parts, Location) else Found(parts, folder)
    unread = {folder: [name for name in folder.children() if inner is folder or name != inner.name]}
    if inner is not folder and not isinstance(parts, Location):
        mention_leftovers(inner)
        unread[inner] = list(inner.children())
    for place, names in unread.items():
        weights = find_weights(place, [name for name in names if not reader.reads.fullmatch(name)])
        mention_unread(place, weights, found.parts, request)
    return found


def _read_inside(folder: Location, below: list[str], request: Request, depth: int) -> Found | None:
    """Reads the checkpoint among the subfolders, if there is one."""
    inside = [name for name in below if may_hold_checkpoint(folder / name, depth + 1)]
    deeper = find_weights(folder, [name for name in below if name not in inside])
    if not Run.by_step(inside):
        refuse_tree_of_tensors(folder, [*inside, *deeper])
    if not inside:
        return None
    steps = Run.by_step([name for name in below if name not in deeper])
    if empty := list(takewhile(lambda name: name not in inside, reversed(steps))):
        notice(f"Skipping {listed(empty)} in {folder}, where no checkpoint is found.")
    found = _read_below(folder, inside, request, depth)
    if len(inside) > 1 and set(inside) == set(map(str, range(len(inside)))):
        _question_bare_numbers(folder, found, request)
    mention_unread(folder, deeper, found.parts, request)
    return found


def _question_bare_numbers(folder: Location, last: Found, request: Request) -> None:
    """Subfolders that are called 0, 1, 2 and so on may be epochs, and may as well be ranks or stages."""
    first = last
    with tolerating_errors(), held_notices():
        first = _read_folder(folder / "0", replace(request, problems=None))
    way_out = "If they are the parts of one model, name them all as sources."
    if {name for part in first.parts for name in part.model} != {name for part in last.parts for name in part.model}:
        raise AmbiguityError(
            f"The numbered subfolders of {folder} hold different tensors. {way_out} Otherwise give the path of one.",
            path=folder,
        )
    notice(f"The numbered subfolders of {folder} are taken for steps. {way_out}")


def _read_part_folders(folder: Location, names: list[str], request: Request) -> Found:
    listings = {name: (folder / name).children() for name in names}
    if any(map(format_of, listings.values())):
        return discover([folder / name for name in names], request)
    members = []
    for name, children in listings.items():
        mention_leftovers(folder / name)
        own = {member.name: member.location for member in members_of(folder / name, children)}
        members += [Member(f"{name}/{file}", location) for file, location in own.items()]
        unread = find_weights(folder / name, [inner for inner in subfolders(children) if inner not in own])
        mention_unread(folder / name, unread, [], request)
    return _read_members(members, folder, request)


def _read_below(folder: Location, names: list[str], request: Request, depth: int) -> Found:
    return Run(folder).read_subfolder(names, partial(_read_folder, depth=depth + 1), request)


def _read_members(members: list[Member], folder: Location, request: Request) -> Found:
    if not members:
        raise loose.NoModel(f"{folder} holds no checkpoint that unshard knows. Check the path.")
    return Run(folder).read_files(members, partial(_read_step, folder, members), request)


def _read_step(folder: Location, all_steps: list[Member], members: list[Member], request: Request) -> Found:
    parts = loose.read(members, folder, request)
    holders = [part.origin.label for part in parts if part.model]
    if len(holders) == 1 and (name := numbering(holders[0])).places and not name.totals and not request.has_reference:
        if error := missing_places([name], folder, request):
            request.refuse(error)
        notice(f"By its name, {holders[0]} may be only one part of a model.{request.advise('like', _CHECKS)}")
    families = {member.numbering.family for member in members}
    if absent := {m.numbering.family: m.name for m in all_steps if m.numbering.family not in families}:
        notice(
            f"Not read, since they are of another step, although this has none like them: {listed(absent.values())}."
        )
    return Found(parts, folder)
