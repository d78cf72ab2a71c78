"""Small helpers that make messages read well."""

import re
from collections.abc import Iterable
from itertools import groupby

_SWITCH = re.compile(r"(?<![\w-])--(overwrite|keep-names|merge-lora|trim-padding)\b")
_OPTION = re.compile(
    r"(?<![\w-])--(to|part|key|like|fused|replicas|dtype|keep-dtype|include|exclude|rename|max-shard-size|memory"
    r"|fill-from)\b(?: (?=['A-Z]))?"
)


def in_python(message: str) -> str:
    """Messages name options as the command line does. This spells them as keyword arguments."""
    message = _SWITCH.sub(lambda match: match[1].replace("-", "_") + "=True", message)
    return _OPTION.sub(lambda match: match[1].replace("-", "_") + "=", message)


def printable(text: str) -> str:
    """Escapes whatever a terminal would act on instead of showing."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def listed(names: Iterable[object], most: int = 5) -> str:
    """`'a', 'b' and 3 more`"""
    names = list(names)
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """`rank 3`, or `ranks 0, 4-7`"""
    ordered = sorted(set(numbers))
    runs = [[number for _, number in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    words = [", ".join(map(str, run)) if len(run) < 4 else f"{run[0]}-{run[-1]}" for run in runs]
    return f"{noun}{'s' * (len(ordered) > 1)} {', '.join(words[:20])}{', ...' * (len(words) > 20)}"


def sized(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"
