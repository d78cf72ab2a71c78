"""What a checkpoint holds and where its bytes are: pure data, no I/O."""

from unshard.catalog.box import Box, Shape, dense_strides
from unshard.catalog.catalog import Catalog, OptimizerState, Origin, Trait
from unshard.catalog.dtypes import DType
from unshard.catalog.skeleton import Skeleton
from unshard.catalog.tensor import (
    Array,
    Checksums,
    Deferred,
    Held,
    Inputs,
    LazyPieces,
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
    "DType",
    "Deferred",
    "Held",
    "Inputs",
    "LazyPieces",
    "Operation",
    "OptimizerState",
    "Origin",
    "Piece",
    "PieceSource",
    "Region",
    "Shape",
    "Skeleton",
    "Span",
    "Stored",
    "Tensor",
    "Trait",
    "dense_strides",
]
