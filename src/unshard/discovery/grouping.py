"""Whether the numbers in a family's names count steps, and which loose files make up each checkpoint of a run."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from unshard.catalog.values import is_sharded
from unshard.containers.entries import holds_model, holds_optimizer, model_names
from unshard.discovery.families import Member, is_called_model
from unshard.discovery.loose import is_training_state, read_member
from unshard.discovery.steps import find_step
from unshard.errors import DamageError, tolerating_errors
from unshard.formats.base import Request
from unshard.formats.hf.reader import INDEX_SUFFIX
from unshard.runs.names import Name, read_name
from unshard.runs.words import Meaning

_MOST_MODELS = 9  # a lone number up to here rather counts models or parts, as in `model_1.bin`


class Sketch(NamedTuple):
    """What tells a family's steps from its parts: steps are whole, have the same tensors and differ in their moment."""

    tensors: object  # their names, shapes or signature
    moment: object  # the step and epoch that it records
    is_save: bool = False  # of unshard's
    is_whole: bool = True


class Group(NamedTuple):
    """The files of one checkpoint. The first gives it its name."""

    members: list[Member]
    is_step: bool


def count_steps(names: Sequence[str], sketch: Callable[[str], Sketch | None], *, are_folders: bool) -> bool:
    """Says whether a family's names differ in their steps. Where no word says so, the contents must."""
    ordered = sorted(filter(lambda name: read_name(name).counts, names), key=lambda name: read_name(name).counts)
    if not ordered:
        return False
    first, last = read_name(ordered[0]), read_name(ordered[-1])
    if first.steps or (first.is_called_step and (are_folders or first.counts == last.counts != (0,))):
        return True
    if first.places:  # a place that comes again shows another step
        return max(Counter(read_name(name).place for name in ordered).values()) > 1
    is_bare = are_folders and ordered[0].isdecimal()
    low, high = first.counts[-1], last.counts[-1]
    could_be_parts = low <= (1 if first.meaning else 3) and high - low < 2 * len(ordered)
    is_enough = low > _MOST_MODELS if len(ordered) == 1 else are_folders and not could_be_parts
    if Meaning.SAVED in first.meaning and is_enough:
        return True
    # The newest may still be being written.
    sketches = list(filter(None, map(sketch, dict.fromkeys([ordered[0], *ordered[-2:]]))))
    are_saves = bool(sketches) and all(each.is_save for each in sketches)
    if len(ordered) == 1 or (are_saves and not could_be_parts):
        return are_saves or is_bare
    if not all(each.is_whole for each in sketches) or len({each.tensors for each in sketches}) != 1:
        return False
    return not could_be_parts or are_saves or is_bare or len({each.moment for each in sketches}) > 1


def group_members(members: Sequence[Member], is_save: Callable[[str], bool]) -> list[Group]:
    """Returns the checkpoints among a folder's files. State without a model goes with the model beside it."""
    families: dict[str, list[Member]] = {}
    for member in members:
        families.setdefault(member.reading.family, []).append(member)
    counting = [family for family in families.values() if _count_steps(family, is_save)]
    if len(members) == 1 or (len(families) == 1 and counting and not members[0].reading.places):
        return [Group([member], bool(counting)) for member in members]
    if not counting and any(map(_is_part, members)):
        return [Group(list(members), False)]
    contents = {name: _contents(family) for name, family in families.items()}

    def has_model(member: Member) -> bool:
        return contents[member.reading.family][0]

    steps: dict[tuple[int, ...], list[Member]] = {}
    for member in (member for family in counting if has_model(family[0]) for member in family):
        steps.setdefault(member.reading.counts, []).append(member)
    in_steps = {member.name for step in steps.values() for member in step}
    rest = []
    for member in (member for member in members if member.name not in in_steps):
        if member.reading.counts in steps and not has_model(member):  # `optimizer_2.pt` goes with `model_2.pt`
            steps[member.reading.counts].append(member)
        elif not (steps and member.reading.counts and not has_model(member) and _is_in(member, counting)):
            rest.append(member)

    def split(files: list[Member], is_step: bool) -> list[Group]:
        """Groups the files of one moment: all together where they need each other, or else each model by itself."""
        models = sorted(
            filter(has_model, files), key=lambda file: (not file.reading.is_called_last, not is_called_model(file.name))
        )
        others = [member for member in files if not has_model(member)]
        if any(map(_is_part, models)) or any(is_step or contents[companion.reading.family][1] for companion in others):
            return [Group([*models, *others], is_step)]
        return [Group([member], is_step) for member in models]

    if not any(map(has_model, rest)) and steps:
        common = rest if any(contents[member.reading.family][1] for member in rest) else []
        return [group for files in steps.values() for group in split([*files, *common], True)]
    return [*split(rest, False), *(group for files in steps.values() for group in split(files, True))]


def _is_in(member: Member, families: list[list[Member]]) -> bool:
    """Says whether a member belongs to one of these families."""
    return any(family[0].reading.family == member.reading.family for family in families)


def _is_part(member: Member) -> bool:
    """Says whether a member looks like one of several that make up a checkpoint: numbered, an index or a folder."""
    name: Name = member.reading
    is_numbered = bool(name.places or name.totals or (name.others and not name.counts and name.label == "model"))
    return is_numbered or member.name.endswith(INDEX_SUFFIX) or member.location.is_folder()


def _count_steps(family: list[Member], is_save: Callable[[str], bool]) -> bool:
    """Says whether the numbers in the names of a family of files are steps."""
    members = {member.name: member for member in family}

    def sketch(name: str) -> Sketch | None:
        with suppress(DamageError):
            tree = read_member(members[name], Request()).tree
            moment = (find_step(tree), str(tree.get("epoch"))) if isinstance(tree, dict) else None
            return Sketch(model_names(tree), moment, is_save(name), not is_sharded([tree]))
        return None

    with tolerating_errors():
        return not family[0].location.is_folder() and count_steps(list(members), sketch, are_folders=False)
    return False


def _contents(family: list[Member]) -> tuple[bool, bool]:
    """Says whether a family's files hold a model, and whether an optimizer. If none can be read, names tell."""
    for member in dict.fromkeys([family[-1], family[0]]):
        with tolerating_errors():
            tree = read_member(member, Request()).tree
            return holds_model(tree), holds_optimizer(tree)
    is_optimizer = "optim" in family[0].name
    return not is_optimizer and not is_training_state(family[0].name), is_optimizer
