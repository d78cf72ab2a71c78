"""Whether the command converts by itself, or as one of torchrun's ranks."""

import os
import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import unshard

if TYPE_CHECKING:
    from unshard.results import Conversion


def convert(*arguments: Any, **options: Any) -> "Conversion":
    """Converts alone, or together with torchrun's other ranks. Those other than 0 have nothing to print, and exit."""
    if not _is_rank():
        return unshard.convert(*arguments, **options)
    if find_spec("torch") is None:
        raise unshard.UsageError("To spread a conversion over torchrun's ranks, install torch here. Or run it alone.")
    from unshard.live.convert import convert as convert_together

    return convert_together(*arguments, **options) or sys.exit(0)


def is_leader() -> bool:
    """Says whether this process runs alone or is torchrun's rank 0."""
    return not _is_rank() or os.environ.get("RANK") == "0"


def _is_rank() -> bool:
    """Says whether torchrun itself started this command, as one of several ranks.

    A job's own call of the command inherits torchrun's variables too, and must not wait for ranks that never come.
    torchrun makes each rank the leader of a session, and a job that calls the command in-process has imported torch.
    """
    launched = "TORCHELASTIC_RUN_ID" in os.environ and os.environ.get("WORLD_SIZE", "1") != "1"
    return launched and os.getsid(0) == os.getpid() and "torch" not in sys.modules
