"""What a file may declare. Each limit lies far above real checkpoints, and is checked before memory is spent."""

SAFETENSORS_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
METADATA_BYTES = 4 << 30  # one pickle, zip directory, index or manifest
VALUES = 50_000_000  # in one torch file
NESTING = 100  # containers inside containers
TENSORS = 2_000_000
LAYERS = 4096  # in a config
DIMENSIONS = 32
TENSOR_ELEMENTS = 1 << 44
REPEATED_BYTES = 1 << 32  # a view that is larger than its storage, as `expand` makes
RANKS = 1 << 20
