"""Whether two tensors hold the same bits."""

from unshard.catalog import Tensor
from unshard.engine import plan
from unshard.engine.budget import Budget
from unshard.engine.execute import Reader


def are_equal(name: str, first: Tensor, second: Tensor) -> bool:
    """Says whether two tensors in files, of one shape and dtype, have the same bits.

    It stops at the first difference.
    """
    reader = Reader(Budget.of(remote=first.is_remote))
    reader.prove([(name, first), (name, second)])
    blocks = plan.blocks(first, first.box, reader.budget)
    return all((reader.run(block) == reader.read(second, block.box)).all() for block in blocks)
