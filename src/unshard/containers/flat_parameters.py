"""The flat slices that the various FSDPs save from one rank. They look like a state dict, and are not the model."""

import re
from typing import Any

from unshard.catalog import Catalog
from unshard.errors import UnsupportedError

_TORCH = (
    "one of FSDP's flat parameters (LOCAL_STATE_DICT), and the files do not say which weights it holds. Load them in a "
    "job like the one that wrote them, and save with unshard.save."
)
_FAIRSCALE = (
    "a flat parameter of fairscale's FSDP, which unshard does not read. Its "
    "FullyShardedDataParallel.consolidate_shard_weights makes the model from the files of all ranks."
)
_XLA = (
    "a flat slice from torch_xla's FSDP, which unshard does not read. "
    "`python -m torch_xla.distributed.fsdp.consolidate_sharded_ckpts` makes the model from the files of all ranks."
)
_BY_NAME = {
    re.compile(r"_fsdp_shard[._]"): _XLA,
    re.compile(r"(?<![^.])flat_param_[0-9]+$"): _FAIRSCALE,
    re.compile(r"(?<![^._])flat_param(\.data)?$"): _TORCH,
}
_BY_RECORD = {"shard_info": _XLA, "param_metadata": _FAIRSCALE}


def refuse_flat_parameters(catalog: Catalog, shard_metadata: Any) -> None:
    """Refuses a model that consists of an FSDP's flat slices.

    `shard_metadata` is the checkpoint's entry of that name, which gives away slices that have kept their parameters'
    names.
    """
    names = [*catalog.model, *catalog.model_values]
    for name in (name for name in names if "flat_param" in name or "_fsdp_shard" in name):
        if what := next((what for pattern, what in _BY_NAME.items() if pattern.search(name)), None):
            raise UnsupportedError(f"{name!r} is {what}")
    if names and isinstance(shard_metadata, dict) and all(len(t.shape) < 2 for t in catalog.model.values()):
        for record in _BY_RECORD.keys() & shard_metadata.keys():
            raise UnsupportedError(f"{names[0]!r} is {_BY_RECORD[record]}")
