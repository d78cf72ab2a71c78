"""What torch.distributed offers only under private names."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist


def store_of(group: Any) -> Any:
    """Returns the group's store, with a prefix that keeps unshard's keys apart."""
    return dist.PrefixStore("unshard", dist.distributed_c10d._get_process_group_store(group))


def init_unconnected_group() -> None:
    """Makes a default group that has a store and no collectives, which is all that a team needs."""
    bare: Any = dist.ProcessGroup
    dist.Backend.register_backend("unshard", lambda _, rank, size, __: bare(rank, size), devices=["cpu"])
    dist.init_process_group("unshard")


def host_of(store: Any) -> str | None:
    """Returns the name by which this process reaches the store, if that is over the network."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def gloo_device(**where: str) -> Any:
    """Returns a gloo device that listens on an `interface`, at a `hostname`, or else where gloo chooses."""
    gloo = dist.ProcessGroupGloo
    create: Any = gloo.create_device if where else gloo.create_default_device
    try:
        return create(**where, lazy_init=False)  # a lazy one would end with the first group that uses it
    except TypeError:  # torch 2.7
        return create(**where)


def can_share_gloo_device() -> bool:
    """Says whether several pairs can use one gloo device.

    With this variable set, gloo tells connections apart only by their ranks, which are 0 and 1 in every pair.
    """
    return "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER" not in os.environ


def gloo_pair(store: Any, rank: int, device: Any, seconds: float) -> Any:
    """Returns a group of two that torch does not know of, so that making it needs no third rank."""
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices, options._timeout = [device], timedelta(seconds=seconds)
    options._threads = 0  # only collectives run on them
    return dist.ProcessGroupGloo(store, rank, 2, options)
