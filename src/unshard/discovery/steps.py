"""Which step a checkpoint is of, and which loose files of a folder belong to one step."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from unshard.catalog import Catalog
from unshard.catalog.values import Unread, is_sharded
from unshard.containers.entries import model_names
from unshard.discovery.families import Member
from unshard.discovery.loose import read_member
from unshard.discovery.words import Meaning, words_for
from unshard.errors import DamageError
from unshard.formats.base import Request
from unshard.messages import notice


def find_step(extra: dict[Any, Any]) -> int | None:
    return _find_count(extra, words_for(Meaning.ENTRY))


def mention_mixed_steps(parts: Sequence[Catalog]) -> None:
    """Ranks that each overwrite their own file leave such a mixture when the job is killed between them.

    It is not refused, since a stage may keep a count of its own, and parts may have been trained apart.
    """
    for key in (*words_for(Meaning.ENTRY), "epoch") if len(parts) > 1 else ():
        labels = {_find_count(part.extra, [key]): part.origin.label for part in reversed(parts)}
        if len(counts := sorted(count for count in labels if count is not None)) > 1:
            low, high = counts[0], counts[-1]
            notice(
                f"The parts are not of one moment: {key!r} is {low} in {labels[low]} and {high} in {labels[high]}. If "
                "the job was killed while it saved, they make up a model that never existed; use an earlier checkpoint."
            )
            return


def _find_count(extra: dict[Any, Any], keys: Sequence[str]) -> int | None:
    for holder in (extra, *(value for value in extra.values() if isinstance(value, dict))):
        for key in keys:
            value = holder.get(key)
            with suppress(DamageError):  # which is reported where the value itself is wanted
                if type(value := value.read() if isinstance(value, Unread) else value) is int:
                    return value
    return None


def group_by_step(members: Sequence[Member], request: Request) -> dict[str, list[Member]]:
    """Returns the files of each step, lowest first, by the name of one of them. A file without a step is in each."""
    families: dict[str, list[Member]] = {}
    for member in members:
        families.setdefault(member.numbering.family, []).append(member)
    counting = [member for family in families.values() if _counts_steps(family, request) for member in family]
    steps: dict[tuple[int, ...], list[Member]] = {}
    for member in counting:
        steps.setdefault(member.numbering.steps or member.numbering.others, []).append(member)
    # `optimizer_2.pt` goes with `model_2.pt`, although nothing in it says that it is a step.
    rest = [member for member in members if member not in counting]
    common = [member for member in rest if member.numbering.others not in steps]
    for member in rest:
        steps.get(member.numbering.others, []).append(member)
    return {own[0].name: [*own, *common] for _, own in sorted(steps.items())}


def _counts_steps(family: list[Member], request: Request) -> bool:
    names = [member.numbering for member in family]
    if names[0].steps:
        return True
    if len({name.others for name in names}) == 1 or not names[0].may_count_steps or family[0].location.is_folder():
        return False
    if names[0].places:  # a place that comes again shows another step
        return max(Counter(name.place for name in names).values()) > 1
    return _are_whole_steps(sorted(family, key=lambda member: member.numbering.others), request)


def _are_whole_steps(family: list[Member], request: Request) -> bool:
    """`model_0.pt` and `model_1.pt` may be parts or steps. Steps are whole and alike, and differ in when they are."""
    trees = []
    for member in dict.fromkeys([family[0], *family[-2:]]):
        with suppress(DamageError):  # the newest may still be being written
            trees.append(read_member(member, request).tree)
    if is_sharded(trees) or len(set(map(model_names, trees))) != 1:
        return False
    first, last = family[0].numbering.others[-1], family[-1].numbering.others[-1]
    could_be_ranks = first <= 1 and last - first < 2 * len(family)
    moments = {(find_step(tree), str(tree.get("epoch"))) for tree in trees if isinstance(tree, dict)}
    return not could_be_ranks or len(moments) > 1
