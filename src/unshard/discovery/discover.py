"""From the paths that the user gave to the parts of one checkpoint."""

from collections.abc import Sequence
from dataclasses import replace

from unshard.catalog import Origin
from unshard.catalog.names import natural_order
from unshard.containers.entries import has_parameters, holds_model
from unshard.discovery import final_weights, loose
from unshard.discovery.examiner import FolderExaminer
from unshard.discovery.families import Member, SeveralModels
from unshard.discovery.folders import MOST_DEPTH, format_of, may_hold_checkpoint, members_of, subfolders
from unshard.discovery.found import FoundCheckpoint
from unshard.discovery.left_out import find_weights, mention_leftovers, mention_unread, refuse_tree_of_tensors
from unshard.discovery.lone_part import question_lone_part, question_part_folder, question_surroundings
from unshard.discovery.missing import MissingPart, missing_places
from unshard.discovery.nodes import joined_nodes, require_nodes_of_one_step
from unshard.discovery.steps import find_step, require_named_for_one_step, require_one_step
from unshard.discovery.survey import Survey, survey
from unshard.errors import DamageError, UsageError, tolerating_errors
from unshard.formats.base import FolderFormat, Request
from unshard.formats.files import Kind, read_json, sniff
from unshard.formats.hf.reader import INDEX_SUFFIX
from unshard.formats.sharded.reader import MANIFEST
from unshard.messages import emit_notices, held_notices, listed, notice
from unshard.runs.choice import choose_latest, retry_until_stable
from unshard.runs.entries import Entry
from unshard.runs.names import read_name
from unshard.storage import Location, Stat
from unshard.storage.base import absent, changed
from unshard.storage.union import Union

_CHECKS = "{} checks that."


def discover(sources: Sequence[Location], request: Request) -> FoundCheckpoint:
    """Finds the one checkpoint that the sources stand for, and reads the metadata of its parts."""
    try:
        return _of_one_step(_find(sources, request), request)
    except (DamageError, loose.NoModel):
        for source in sources:
            if source.afresh().stat() is None:
                raise changed(source) from None
        raise


def survey_of(folder: Location, depth: int = 0, children: dict[str, Stat] | None = None) -> Survey:
    """Surveys a folder. `depth` is how far it lies below the given source, and `children` its listing if at hand."""
    return survey(folder, lambda inner: _of_one_step(_read_folder(inner, Request(), depth + 1), Request()), children)


def examiner_of(folder: Location, depth: int = 0) -> FolderExaminer:
    """Returns an examiner that reads the entries of a run as `discover` would."""
    return FolderExaminer(folder, lambda run, entry: _of_one_step(_read_entry(run, entry, Request(), depth), Request()))


def _of_one_step(checkpoint: FoundCheckpoint, request: Request) -> FoundCheckpoint:
    """Returns the checkpoint with its step filled in from its entries, and refuses parts of different steps."""
    require_one_step(checkpoint.parts, request)
    first = checkpoint.parts[0]
    if first.info.step is None:
        first.info = replace(first.info, step=find_step(first.extra))
    return checkpoint


def _find(sources: Sequence[Location], request: Request) -> FoundCheckpoint:
    for source in sources:
        if source.stat() is None:
            raise absent(source)
    if len({source.identity() for source in sources}) < len(sources):
        raise UsageError("The same source is given twice. Name each part once.")
    if request.files:
        return _read_members([Member(name, sources[0] / name) for name in request.files], sources[0], request)
    if len(sources) == 1:
        if not request.has_reference:
            question_surroundings(sources[0], request)
        result = _read_folder(sources[0], request) if sources[0].is_folder() else _read_one_file(sources[0], request)
        if not request.has_reference and not result.parts[0].plain:
            question_part_folder(sources[0], request)
        return result
    require_named_for_one_step(sources, request)
    if all(source.is_file() for source in sources):
        return _read_files(sources, request)
    nodes = joined_nodes(sources, named=True) if all(source.is_folder() for source in sources) else None
    return _read_each(sources, request) if nodes is None else _read_nodes(nodes, request)


def _read_nodes(nodes: Union, request: Request) -> FoundCheckpoint:
    """Reads the folders of a job's nodes as one checkpoint."""
    checkpoint = _read_folder(nodes, request)
    require_nodes_of_one_step(checkpoint.parts[0], request)
    return checkpoint


def _read_files(files: Sequence[Location], request: Request) -> FoundCheckpoint:
    """Reads files that the user has listed as the parts of one checkpoint."""
    for file in files:
        _refuse_part_of_a_format(file)
    unique = len({file.name for file in files}) == len(files)
    members = [Member(file.name if unique else str(file), file) for file in files]
    return FoundCheckpoint(
        loose.read(members, "The list of sources", request, explicit=True), files[0].parent, files[0].parent
    )


def _read_each(sources: Sequence[Location], request: Request) -> FoundCheckpoint:
    """Reads each source as a checkpoint of its own, of one stage or the optimizer say, and pools their parts."""
    names = [read_name(source.name) for source in sources]
    if len({name.family for name in names}) == 1:
        sources = sorted(sources, key=lambda source: natural_order(source.name))
        if not request.has_reference and (error := missing_places(names, "The list of sources", request)):
            request.refuse(error)
    # A source that is one part by itself may well look incomplete. Coverage is proven when they have been joined.
    checkpoints = [discover([source], replace(request, has_reference=True)) for source in sources]
    parts = []
    for source, checkpoint in zip(sources, checkpoints, strict=True):
        stage = read_name(source.name).stage
        for part in checkpoint.parts:
            label = f"{source}/{part.origin.label}".rstrip("/")
            parts.append(replace(part, origin=Origin(label, part.origin.stage if stage is None else stage)))
    if not request.has_reference and len({frozenset(part.model) for part in parts if part.model}) > 1:
        advice = request.advise("like", _CHECKS)
        notice(f"Nothing in the files proves that the sources hold all parts of the model.{advice}")
    return FoundCheckpoint(parts, checkpoints[0].folder, sources[0].parent)


def _names_a_format(file: Location) -> bool:
    """Says whether a file's name alone marks its folder as one of a format, as `.metadata` does."""
    return format_of({file.name: Stat(False, 0, 0)}) is not None


def _refuse_part_of_a_format(file: Location) -> None:
    """Refuses a file that belongs to a folder format, and can be read only with its folder."""
    if _names_a_format(file):
        raise UsageError(f"{file} is only one shard of a checkpoint. Give its folder, {file.parent}.", path=file)


def _read_one_file(file: Location, request: Request) -> FoundCheckpoint:
    folder, kind = file.parent, sniff(file.open())
    if kind is not Kind.TENSORS and _names_a_format(file):  # the metadata stands for its folder
        return _read_folder(folder, request)
    _refuse_part_of_a_format(file)
    if kind is Kind.JSON:
        if "weight_map" not in read_json(file):
            raise UsageError(
                f"{file} is JSON, but not the index of a checkpoint. Give the folder, {folder}.", path=file
            )
        return FoundCheckpoint(loose.read([Member(file.name + INDEX_SUFFIX, file)], file, request), folder, file)
    try:
        parts = loose.read([Member(file.name, file)], file, request)
    except MissingPart as error:
        raise MissingPart(
            f"This is only one shard of a checkpoint; give its folder, {folder}. {error.message}", path=folder
        ) from None
    # What unshard wrote is whole, whatever it is called.
    if not request.has_reference and read_name(file.name).places and not parts[0].plain:
        question_lone_part(file, request)
    return FoundCheckpoint(parts, folder, file)


def _read_folder(folder: Location, request: Request, depth: int = 0) -> FoundCheckpoint:
    """Reads a folder's latest checkpoint if it is a run, and otherwise the folder itself as a checkpoint."""
    if depth > 2 * MOST_DEPTH:  # links may lead in a circle
        raise loose.NoModel(f"{folder} holds no checkpoint that unshard knows. Check the path.")
    children = folder.children()
    # What is only looked at in a run must not count among the sources, which no output may replace.
    may_be_run = any(name.counts or name.is_called_last for name in map(read_name, children))
    contents = survey_of(folder.afresh() if may_be_run else folder, depth, children)
    is_chosen_by_key = request.key and not any(entry.counts or entry.stat.is_folder for entry in contents.entries)
    if contents.is_run and not is_chosen_by_key:
        return _read_run(folder, contents, request, depth)
    try:
        return _read_itself(folder, children, request, depth)
    except (DamageError, loose.NoModel):
        if _is_changing(folder, children):
            raise changed(folder) from None
        raise


def _is_changing(folder: Location, children: dict[str, Stat]) -> bool:
    """Says whether another process is at work in a folder that was listed as `children`, and seems to be incomplete."""
    with tolerating_errors():
        now = folder.afresh().children()
        if now.keys() != children.keys() or now.get(MANIFEST) != children.get(MANIFEST):
            return True
        claims = (folder / MANIFEST).claims()
        return any(map(claims.is_alive, claims.names()))
    return False


def _read_run(folder: Location, contents: Survey, request: Request, depth: int) -> FoundCheckpoint:
    """Reads the checkpoint that `latest` gives."""
    examiner, surveys = examiner_of(folder, depth), 0

    def entries_now() -> list[Entry]:
        nonlocal surveys
        surveys += 1
        return contents.candidates() if surveys == 1 else survey_of(folder.afresh(), depth).candidates()

    def read(entries: list[Entry]) -> tuple[FoundCheckpoint, bool]:
        entry = _choose(entries, examiner, request)
        checkpoint = _read_entry(folder if surveys == 1 else folder.afresh(), entry, request, depth)
        _mention_choice(folder, entries, entry, checkpoint, request)
        if entry.name and not checkpoint.run:
            checkpoint = checkpoint._replace(location=folder if entry.files else folder / entry.name, run=folder)
        return checkpoint, entry is entries[-1]

    return retry_until_stable(folder, entries_now, read)


def _mention_choice(
    folder: Location, entries: list[Entry], chosen: Entry, checkpoint: FoundCheckpoint, request: Request
) -> None:
    """Gives notices about which entry of a run is read, and which other weights are not."""
    family = chosen.reading.family
    series = {entry.name for entry in entries if entry.reading.family == family}
    if chosen.name:
        which = f", the latest of the {len(series)} checkpoints" if len(series) > 1 else ""
        notice(f"Reading {chosen.name!r}{which} in {folder}.")
        mention_leftovers(folder)
        others = [name for entry in entries if entry.name not in series for name in entry.files or [entry.name] if name]
        mention_unread(folder, find_weights(folder.afresh(), others), checkpoint.parts, request)


def _choose(entries: list[Entry], examiner: FolderExaminer, request: Request) -> Entry:
    """Returns the entry of a run to read. If none is complete it is the last, whose reading says what is wrong."""
    if request.wants_base and (base := final_weights.own_model(entries)):
        return base
    if len(entries) == 1 and entries[0].is_save:
        return entries[0]
    try:
        chosen = choose_latest(examiner.folder, entries, examiner)
    except DamageError:
        if not request.has_reference and request.wants_model:  # a reference may prove that no part is missing after all
            raise
        chosen = None
    if chosen is None:
        return next((entry for entry in reversed(entries) if entry.counts), entries[-1])
    if not request.wants_step:
        final_weights.require_accounted_for(entries, chosen[0], examiner, request)
    return chosen[0]


def _read_entry(folder: Location, entry: Entry, request: Request, depth: int) -> FoundCheckpoint:
    """Reads one entry of a run: a subfolder, one or several files, or the run's folder itself."""
    if not entry.name:
        children = folder.children()
        if not format_of(children):  # the steps beside it are entries of their own
            children = {name: stat for name, stat in children.items() if stat.is_folder or not read_name(name).steps}
        return _read_itself(folder, children, request, depth)
    if entry.stat.is_folder:
        return _read_folder(folder / entry.name, request, depth + 1)
    checkpoint = _read_members([Member(name, folder / name) for name in entry.files or [entry.name]], folder, request)
    return checkpoint._replace(location=folder) if entry.files else checkpoint


def _read_itself(folder: Location, children: dict[str, Stat], request: Request, depth: int) -> FoundCheckpoint:
    """Reads a folder as one checkpoint."""
    mention_leftovers(folder)
    if (reader := format_of(children)) and (result := _read_format(reader, folder, request, depth)):
        return result
    members, below = members_of(folder, children), subfolders(children)
    part_folders = [name for name in below if read_name(name).places and not read_name(name).steps]
    if not members and (nodes := joined_nodes([folder / name for name in below], named=False)):
        return _read_nodes(nodes, request)
    if len(part_folders) > 1 and not members:
        result = _read_part_folders(folder, part_folders, request)
        mention_unread(folder, find_weights(folder, [n for n in below if n not in part_folders]), result.parts, request)
        return result
    below = [name for name in below if all(name != member.name for member in members)]
    try:
        with held_notices() as notices:
            result = _read_members(members, folder, request)
    except loose.NoModel:
        if inside := _read_inside(folder, below, request, depth):
            return inside
        raise
    emit_notices(notices)
    if request.wants_model and _lacks_model(result, below):
        with held_notices() as notices:
            inside = _read_inside(folder, below, request, depth)
        if inside and any(has_parameters(part.model) for part in inside.parts):
            emit_notices(notices)
            if any(part.model for part in result.parts) or any(part.optimizers for part in inside.parts):
                notice(f"Not read, since no model is among them: {listed(member.name for member in members)}.")
                return inside
            return FoundCheckpoint([*inside.parts, *result.parts], inside.folder, folder)
    mention_unread(folder, find_weights(folder, below), result.parts, request)
    return result


def _lacks_model(checkpoint: FoundCheckpoint, below: list[str]) -> bool:
    """Says whether a folder's own files lack the model, which may then be in one of the subfolders `below`.

    Accelerate's hooks and verl put the model in a subfolder, and leave seeds and other state beside it.
    """
    if any(has_parameters(part.model) for part in checkpoint.parts):
        return False
    return "model" in below or not any(t.dtype.is_floating for part in checkpoint.parts for t in part.model.values())


def _read_format(reader: FolderFormat, folder: Location, request: Request, depth: int) -> FoundCheckpoint | None:
    """Reads a folder with its format's reader, and names the weights that it leaves out. None if that declines."""
    if (parts := reader.read(folder, request)) is None:
        return None
    inner = reader.follow_pointer(folder)
    checkpoint = (
        _read_folder(parts, request, depth + 1)
        if isinstance(parts, Location)
        else FoundCheckpoint(parts, folder, inner)
    )
    unread = {folder: [name for name in folder.children() if inner is folder or name != inner.name]}
    if inner is not folder and not isinstance(parts, Location):
        mention_leftovers(inner)
        unread[inner] = list(inner.children())
    for place, names in unread.items():
        weights = find_weights(place, [name for name in names if not reader.reads.fullmatch(name)])
        mention_unread(place, weights, checkpoint.parts, request)
    return checkpoint


def _read_inside(folder: Location, below: list[str], request: Request, depth: int) -> FoundCheckpoint | None:
    """Reads the checkpoint among the subfolders, if there is one."""
    inside = [name for name in below if may_hold_checkpoint(folder / name, depth + 1)]
    deeper = find_weights(folder, [name for name in below if name not in inside])
    refuse_tree_of_tensors(folder, [*inside, *deeper])
    if not inside:
        return None
    models = inside if len(inside) == 1 else [name for name in inside if _may_hold_model(folder / name, depth)]
    if len(models) != 1:
        raise SeveralModels(
            f"{folder} holds several checkpoints: {listed(models or inside, 8)}. Give the path of one. If they are the "
            "parts of one model, name them all as sources.",
            path=folder,
        )
    checkpoint = _read_folder(folder / models[0], request, depth + 1)
    notice(f"Reading {models[0]!r} in {folder}.")
    if others := [name for name in inside if name not in models]:
        notice(f"Not read, since no model is among them: {listed(others)}.")
    mention_unread(folder, deeper, checkpoint.parts, request)
    return checkpoint


def _may_hold_model(folder: Location, depth: int) -> bool:
    """Says whether a folder holds a model, and not only training state. What cannot be read may be a model."""
    with tolerating_errors(), held_notices():
        try:
            parts = _read_folder(folder.afresh(), Request(has_reference=True), depth + 1).parts
        except loose.NoModel:
            return False
        return any(holds_model(part.model) for part in parts)
    return True


def _read_part_folders(folder: Location, names: list[str], request: Request) -> FoundCheckpoint:
    """Reads subfolders such as `rank0` and `rank1` as the parts of one checkpoint."""
    listings = {name: (folder / name).children() for name in names}
    if any(map(format_of, listings.values())):
        return discover([folder / name for name in names], request)
    members = []
    for name, children in listings.items():
        mention_leftovers(folder / name)
        files = {member.name: member.location for member in members_of(folder / name, children)}
        members += [Member(f"{name}/{file}", location) for file, location in files.items()]
        unread = find_weights(folder / name, [inner for inner in subfolders(children) if inner not in files])
        mention_unread(folder / name, unread, [], request)
    return _read_members(members, folder, request)


def _read_members(members: list[Member], folder: Location, request: Request) -> FoundCheckpoint:
    """Reads loose files as one checkpoint, and warns if by its name the only model file may be one of several."""
    if not members:
        raise loose.NoModel(f"{folder} holds no checkpoint that unshard knows. Check the path.")
    parts = loose.read(members, folder, request)
    holders = [part.origin.label for part in parts if part.model]
    if len(holders) == 1 and (name := read_name(holders[0])).places and not name.totals and not request.has_reference:
        if error := missing_places([name], folder, request):
            request.refuse(error)
        notice(f"By its name, {holders[0]} may be only one part of a model.{request.advise('like', _CHECKS)}")
    files = [member.location for member in members if len(parts) == 1 and member.name in holders]
    return FoundCheckpoint(parts, folder, files[0] if files and files[0].is_file() else folder)
