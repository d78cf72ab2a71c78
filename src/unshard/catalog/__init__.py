"""What a checkpoint holds and where its bytes are: pure data, no I/O."""

from unshard.catalog.box import Box, Shape, dense_strides
from unshard.catalog.catalog import Catalog, Info, OptimizerState, Origin, Reference
from unshard.catalog.dtypes import DType
from unshard.catalog.tensor import (
    Array,
    Checksums,
    Deferred,
    Held,
    LazyPieces,
    Operation,
    Piece,
    Reads,
    Source,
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
    "Info",
    "LazyPieces",
    "Operation",
    "OptimizerState",
    "Origin",
    "Piece",
    "Reads",
    "Reference",
    "Shape",
    "Source",
    "Span",
    "Stored",
    "Tensor",
    "dense_strides",
]
