"""Regular expressions that are compiled on first use. A command needs few, and all would slow its start by a tenth."""

import re
from typing import Any, cast


class _Uncompiled:
    def __init__(self, pattern: str, flags: int) -> None:
        self.pattern, self._flags = pattern, flags

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # as `copy` and `pickle` ask of an object that is still empty
            raise AttributeError(name)
        setattr(self, name, value := getattr(re.compile(self.pattern, self._flags), name))
        return value


def regex(pattern: str, flags: int = 0) -> re.Pattern[str]:
    """Works like `re.compile`, for a module's constants. Call the result's methods: the functions of `re` refuse it."""
    return cast(re.Pattern[str], _Uncompiled(pattern, flags))
