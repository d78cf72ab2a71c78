"""Choosing the network interface on which the other ranks can reach this one.

gloo's own choice is the address of the hostname, which on many machines is loopback. So the job's settings come first,
and then the route to the job's store, which is known to work.
"""

import ipaddress
import os
import socket
from contextlib import suppress
from typing import Any

from unshard.live.ranks import c10d


def address_of(store: Any) -> str | None:
    """Returns the store's address as other machines can use it. On the store's own machine, that may not be known."""
    with suppress(OSError):
        host = c10d.host_of(store) or os.environ.get("MASTER_ADDR")
        for *_, (address, *_) in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM) if host else ():
            parsed = ipaddress.ip_address(address)
            if not (parsed.is_loopback or parsed.is_link_local or parsed.is_unspecified) and _own_address(str(address)):
                return str(address)
    return None


def listen(store_address: str | None) -> Any:
    """Returns a gloo device. `store_address` is what `address_of` gave on any rank."""
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return c10d.gloo_device(interface=names.split(",")[0])
    for name in _interfaces_of_nccl():
        with suppress(RuntimeError):  # it has no address
            return c10d.gloo_device(interface=name)
    if store_address and (address := _own_address(store_address)):
        return c10d.gloo_device(hostname=address)
    return c10d.gloo_device()


def _interfaces_of_nccl() -> list[str]:
    """Returns the interfaces that NCCL_SOCKET_IFNAME chooses.

    The setting lists prefixes, or after "=" whole names. After "^" it only rules some out, which chooses none.
    """
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    if not setting or setting.startswith("^"):
        return []
    present, is_exact = [name for _, name in socket.if_nameindex()], setting.startswith("=")
    wanted = filter(None, setting.removeprefix("=").split(","))
    return [name for start in wanted for name in present if name == start or (not is_exact and name.startswith(start))]


def _own_address(towards: str) -> str | None:
    """Returns this machine's address on the route to another. Connecting a datagram socket sends nothing."""
    family = socket.AF_INET6 if ":" in towards else socket.AF_INET
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((towards, 1))
        return probe.getsockname()[0]
    return None
