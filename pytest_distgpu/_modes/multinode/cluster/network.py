"""How other machines reach this one."""

from __future__ import annotations

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable, Iterator

from ...._core import procfs
from ...._launch import ports

_GLOO = "GLOO_SOCKET_IFNAME"
_SIOCGIFADDR = 0x8915


def own_address(peers: Iterable[str]) -> str:
    """Our end of the first route to a peer that leaves the machine; else loopback."""
    for peer in peers:
        with contextlib.suppress(OSError):
            for family, kind, _, _, target in socket.getaddrinfo(peer, 1, type=socket.SOCK_DGRAM):
                with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                    probe.connect(target)  # picks a route, and sends nothing
                    if not _is_loopback(address := str(probe.getsockname()[0])):
                        return address
    return "127.0.0.1"


def gloo_interface(address: str) -> str | None:
    """The interface to name to gloo, if its own choice would be out of other machines' reach.

    gloo listens where the host's name points, and many systems point that at loopback.
    """
    if _is_loopback(address) or not procfs.LINUX:
        return None
    with contextlib.suppress(OSError):
        found = socket.getaddrinfo(socket.gethostname(), None, type=socket.SOCK_STREAM)
        if not _is_loopback(str(found[0][4][0])):
            return None
    wanted = ipaddress.ip_address(address.partition("%")[0]).packed
    return next((name for name, packed in _interfaces() if packed == wanted), None)


@contextlib.contextmanager
def gloo_on(interface: str | None) -> Iterator[None]:
    """Sets gloo's interface for ranks that start in the block, unless the user has set one."""
    if interface is None or _GLOO in os.environ:
        yield
        return
    os.environ[_GLOO] = interface
    try:
        yield
    finally:
        os.environ.pop(_GLOO, None)


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    with ports.reserve("") as holder:
        yield holder.getsockname()[1]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address.partition("%")[0]).is_loopback


def _interfaces() -> Iterator[tuple[str, bytes]]:
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no IPv4 address
                answer = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                yield name, answer[20:24]
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as table:
        for row in map(str.split, table):
            yield row[-1], bytes.fromhex(row[0])
