"""Whether two tensors hold the same bits."""

from unshard.catalog import Held, Tensor
from unshard.engine import plan
from unshard.engine.budget import Budget
from unshard.engine.read import Reader


def are_equal(name: str, first: Tensor, second: Tensor) -> bool:
    """It stops at the first block that differs. A running model is not read, so only a tie makes its tensors equal."""
    if first is second:
        return True
    sources = [*first.sources(), *second.sources()]
    if str(first) != str(second) or not sources or any(isinstance(source, Held) for source in sources):
        return False
    reader = Reader(Budget.of(remote=first.is_remote))
    reader.prove([(name, first), (name, second)])
    blocks = plan.blocks(first, first.box, reader.budget)
    return all((reader.read(first, box) == reader.read(second, box)).all() for box in blocks)
