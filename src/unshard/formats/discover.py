"""From the paths that the user gave to the parts of one checkpoint."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from unshard.catalog import Catalog, Origin, Tensor
from unshard.catalog.coverage import Prover
from unshard.catalog.names import natural_order
from unshard.catalog.values import leaves
from unshard.errors import DamageError, UnshardError
from unshard.formats.entries import model_names
from unshard.formats.numbering import numbering
from unshard.formats.readers import dcp, loose, manifest
from unshard.formats.readers.loose import Member, NoModel
from unshard.formats.readers.single import INDEX_SUFFIX, Kind, read_file, read_json, sniff
from unshard.formats.registry import FOLDER_FORMATS, FolderFormat
from unshard.formats.request import Request
from unshard.notices import give, held_notices, notice
from unshard.storage import Location, Stat
from unshard.wording import listed

_WEIGHT_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".safetensors")
_LEFTOVER = re.compile(r"^\.|(~|\.(tmp|temp|bak|old|orig|part|partial|incomplete|lock))$")
_MOST_DEPTH = 4


class Found(NamedTuple):
    parts: list[Catalog]
    folder: Location  # where a config and a tokenizer would be


def discover(sources: Sequence[Location], request: Request) -> Found:
    for source in sources:
        if source.stat() is None:
            raise UnshardError(f"{source} does not exist. Check the path.")
    if len({source.identity() for source in sources}) < len(sources):
        raise UnshardError("The same source is given twice. Name each part once.")
    if len(sources) == 1:
        return _read_folder(sources[0], request) if sources[0].is_folder() else _read_one_file(sources[0], request)
    if all(source.is_file() for source in sources):
        unique = len({source.name for source in sources}) == len(sources)
        members = [Member(source.name if unique else str(source), source) for source in sources]
        return Found(loose.read(members, "The list of sources", request, explicit=True), sources[0].parent)
    if len({numbering(str(source)).family for source in sources}) == 1:
        sources = sorted(sources, key=lambda source: natural_order(str(source)))
    found = [discover([source], replace(request, has_reference=True)) for source in sources]
    parts = [
        replace(part, origin=Origin(f"{source}/{part.origin.label}".rstrip("/"), part.origin.stage))
        for source, one in zip(sources, found, strict=True)
        for part in one.parts
    ]
    return Found(parts, found[0].folder)


def _format_of(children: dict[str, Stat]) -> FolderFormat | None:
    return next((reader for reader in FOLDER_FORMATS if reader.recognises(children)), None)


def _read_one_file(file: Location, request: Request) -> Found:
    folder = file.parent
    kind = sniff(file.open())
    if kind is Kind.JSON and file.name != manifest.MANIFEST and not _format_of({file.name: Stat(False, 0, 0)}):
        if not isinstance(document := read_json(file), dict) or "weight_map" not in document:
            raise UnshardError(f"{file} is JSON, but not the index of a checkpoint. Give the folder, {folder}.")
        return Found(loose.read([Member(file.name + INDEX_SUFFIX, file)], file, request), folder)
    if _format_of({file.name: Stat(False, 0, 0)}):
        if kind not in (Kind.TORCH, Kind.SAFETENSORS):  # the metadata stands for its folder
            return _read_folder(folder, request)
        raise UnshardError(f"{file} is only one shard of a checkpoint. Give its folder, {folder}.")
    try:
        parts = loose.read([Member(file.name, file)], file, request)
    except DamageError as error:
        if "lacks" not in error.args[0]:
            raise
        raise DamageError(
            f"{file} is only one shard of a checkpoint; give its folder, {folder}. {error.args[0]}"
        ) from None
    if not request.has_reference and numbering(file.name).places:
        _refuse_lone_part(file, request)
    return Found(parts, folder)


def _refuse_lone_part(file: Location, request: Request) -> None:
    """A file beside others of its family is a whole model only if they are its replicas."""
    own = numbering(file.name)
    names = [name for name in file.parent.children() if numbering(name)._replace(places=own.places) == own]
    sibling = next((file.parent / name for name in names if name != file.name), None)
    if sibling is None:
        return
    trees = [read_file(location).tree for location in (file, sibling)]
    shapes = [{path: tensor.shape for path, tensor in leaves(tree, Tensor)} for tree in trees]
    if shapes[0] != shapes[1] or {"consolidated", "tp", "mp", "shard"} & {word for word, _ in own.places}:
        request.refuse(
            UnshardError(
                f"{file} is only one shard of a checkpoint, beside {sibling.name}. Give its folder, {file.parent}. "
                "To take this file by itself, pass it as --like too."
            )
        )
    else:
        notice(f"Only {file.name} is read. If {sibling.name} is another part and not a replica, give their folder.")


def _read_folder(folder: Location, request: Request, depth: int = 0) -> Found:
    children = folder.children()
    if reader := _format_of(children):
        return Found(reader.read(folder, request), folder)
    members = _members(folder, children)
    subfolders = [name for name, stat in children.items() if stat.is_folder and not _LEFTOVER.search(name)]
    part_folders = [name for name in subfolders if numbering(name).places and not numbering(name).steps]
    if len(part_folders) > 1 and not members:
        if any(_format_of((folder / name).children()) for name in part_folders):
            return discover([folder / name for name in part_folders], request)
        for name in part_folders:
            inner = _members(folder / name, (folder / name).children())
            members += [Member(f"{name}/{member.name}", member.location) for member in inner]
    try:
        if members:
            return _read_members(members, folder, request)
        raise NoModel(f"{folder} holds no checkpoint that unshard knows. Check the path.")
    except NoModel:
        inside = [name for name in subfolders if depth < _MOST_DEPTH and _may_hold_checkpoint(folder / name, depth + 1)]
        if not inside:
            raise
    steps = [name for name in inside if numbering(name).steps or numbering(name).others]
    if len(inside) > 1 and len({numbering(name).family for name in steps}) != 1:
        raise UnshardError(f"{folder} holds several checkpoints: {listed(inside, 8)}. Give the path of one.")
    choices = {name: partial(_read_folder, folder / name, depth=depth + 1) for name in steps or inside}
    return _newest_complete(dict(sorted(choices.items(), key=lambda c: natural_order(c[0]))), folder, request, inside)


def _members(folder: Location, children: dict[str, Stat]) -> list[Member]:
    """What in a folder may be part of a checkpoint. Logs and other strays are not."""
    names = [name for name in children if not _LEFTOVER.search(name)]
    indexes = [name for name in names if name.endswith(INDEX_SUFFIX)]
    # An index stands for its shards, and for stale ones of another count.
    indexed = tuple(name.partition(".")[0] + "-" for name in indexes)
    files = [
        n
        for n in names
        if not children[n].is_folder and not (n.startswith(indexed) and numbering(n).others + numbering(n).place)
    ]
    for index in indexes:
        document = read_json(folder / index)
        shards = document.get("weight_map") if isinstance(document, dict) else None
        files = [name for name in files if not isinstance(shards, dict) or name not in shards.values()]
    kinds = {name: sniff((folder / name).open()) if children[name].size else Kind.UNKNOWN for name in files}
    readable = {numbering(name).family for name, kind in kinds.items() if kind in (Kind.TORCH, Kind.SAFETENSORS)}
    # A file that should be readable and is not must be refused, not skipped.
    wanted = [
        name
        for name, kind in kinds.items()
        if numbering(name).family in readable
        or (name.endswith(_WEIGHT_SUFFIXES) and kind is not Kind.PICKLE and (_is_weights_name(name) or not readable))
    ]
    states = [n for n in names if children[n].is_folder and re.match(r"(pytorch_)?model|optim", n)]
    states = [name for name in states if not numbering(name).steps and dcp.recognises((folder / name).children())]
    return [Member(name, folder / name) for name in (*indexes, *wanted, *states)]


def _is_weights_name(name: str) -> bool:
    return not name.endswith(".bin") or bool(re.search(r"model|optim", name))


def _may_hold_checkpoint(folder: Location, depth: int) -> bool:
    children = folder.children()
    if _format_of(children) or any(name.endswith((*_WEIGHT_SUFFIXES, INDEX_SUFFIX)) for name in children):
        return True
    visible = {name: stat for name, stat in children.items() if not _LEFTOVER.search(name)}
    if any(
        sniff((folder / n).open()) in (Kind.TORCH, Kind.SAFETENSORS)
        for n, s in list(visible.items())[:8]
        if s.size and not s.is_folder
    ):
        return True
    subfolders = [name for name, stat in visible.items() if stat.is_folder]
    return depth < _MOST_DEPTH and any(_may_hold_checkpoint(folder / name, depth + 1) for name in subfolders)


def _read_members(members: list[Member], folder: Location, request: Request) -> Found:
    """A folder may hold the files of several steps."""
    steps: dict[tuple[int, ...], list[Member]] = {}
    families: dict[str, list[Member]] = {}
    for member in members:
        families.setdefault(member.numbering.family, []).append(member)
    common: list[Member] = []
    for family in families.values():
        counts_steps = _counts_steps(family, request)
        for member in family:
            number = member.numbering.steps or member.numbering.others
            (steps.setdefault(number, []) if counts_steps else common).append(member)

    def read(chosen: list[Member], request: Request) -> Found:
        return Found(loose.read([*chosen, *common], folder, request), folder)

    if len(steps) <= 1:
        return read([member for chosen in steps.values() for member in chosen], request)
    choices = {chosen[0].name: partial(read, chosen) for _, chosen in sorted(steps.items())}
    return _newest_complete(choices, folder, request, list(choices))


def _counts_steps(family: list[Member], request: Request) -> bool:
    names = [member.numbering for member in family]
    numbers = sorted({name.others for name in names})
    if names[0].steps or len(numbers) == 1 or family[0].location.is_folder():
        return bool(names[0].steps)
    if names[0].places:
        return True
    # `model_0.pt` and `model_1.pt` may be parts. They are steps only if they are whole, alike and not consecutive.
    if numbers[0][-1] <= 1 and numbers[-1][-1] - numbers[0][-1] < 2 * len(numbers):
        return False
    by_age = sorted(family, key=lambda member: member.numbering.others)
    trees = [loose.read_member(member, request).tree for member in by_age[: max(len(by_age) - 1, 1)][:2]]
    whole = not any(tensor.is_partial for _, tensor in leaves(trees, Tensor))
    return whole and len(set(map(model_names, trees))) == 1


def _newest_complete(
    choices: Mapping[str, Callable[[Request], Found]], folder: Location, request: Request, everything: list[str]
) -> Found:
    """`choices` are oldest first."""
    if len(everything) == 1:
        found = next(iter(choices.values()))(request)
        notice(f"Reading {everything[0]!r}, the only checkpoint in {folder}.")
        return found
    skipped: dict[str, UnshardError] = {}
    waiting = list(choices)
    while waiting:
        name = waiting.pop()
        try:
            with held_notices() as notices:
                found = choices[name](replace(request, problems=None))
                _require_complete(found.parts, choices[waiting[-1]] if waiting else None, request)
        except (DamageError, NoModel) as error:
            skipped[name] = error
            continue
        for other, reason in skipped.items():
            notice(f"Skipping {other!r}, which is not complete: {reason.args[0]}")
        notice(f"Reading {name!r}, the newest complete one of the {len(everything)} checkpoints in {folder}.")
        give(notices)
        return found
    raise DamageError(f"No checkpoint in {folder} is complete. {next(iter(skipped.values())).args[0]}")


def _require_complete(parts: list[Catalog], previous: Callable[[Request], Found] | None, request: Request) -> None:
    """Plain stage files cannot tell that the last is missing, but the step before them can."""
    if len(parts) == 1:
        prover = Prover()
        for name, tensor in parts[0].model.items():
            prover.prove(name, tensor)
    if previous is None or not numbering(parts[0].origin.label).places:
        return
    try:
        with held_notices():
            before = previous(replace(request, problems=None)).parts
    except UnshardError:
        return
    if {name for part in parts for name in part.model} < {name for part in before for name in part.model}:
        raise DamageError("It lacks tensors that the step before it has.")
