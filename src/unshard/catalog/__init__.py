"""What a checkpoint holds and where its bytes are: pure data, no I/O."""

from unshard.catalog.box import Box, Place, Shape, dense_strides
from unshard.catalog.catalog import Catalog, OptimizerState, Origin, Trait
from unshard.catalog.dtypes import DType
from unshard.catalog.skeleton import Skeleton
from unshard.catalog.tensor import (
    Array,
    Checksums,
    Computation,
    Deferred,
    Held,
    Inputs,
    LazyPieces,
    Move,
    Operation,
    Piece,
    PieceSource,
    Region,
    Span,
    Stored,
    Tensor,
)

__all__ = [
    "Array",
    "Box",
    "Catalog",
    "Checksums",
    "Computation",
    "DType",
    "Deferred",
    "Held",
    "Inputs",
    "LazyPieces",
    "Move",
    "Operation",
    "OptimizerState",
    "Origin",
    "Piece",
    "PieceSource",
    "Place",
    "Region",
    "Shape",
    "Skeleton",
    "Span",
    "Stored",
    "Tensor",
    "Trait",
    "dense_strides",
]
