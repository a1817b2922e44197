"""The address and interface at which a run's other nodes reach this one."""

import contextlib
import ipaddress
import socket
from collections.abc import Iterator, Sequence

import psutil

from runner.launch.placement import LOOPBACK

_BEYOND_THE_GATEWAY = "192.0.2.1"  # kept for documentation by RFC 5737, so only the default route leads to it


def own_address(peers: Sequence[str]) -> str:
    """That of the route to a peer. The host's own name will not do: Debian and Ubuntu resolve it to 127.0.1.1."""
    nearby = False
    for address in _routes_to(peers):
        if not _is_loopback(address):
            return address
        nearby = True
    if nearby:
        return LOOPBACK
    # No peer is known by a name that resolves, as under mpirun.
    guesses = [*_routes_to([socket.gethostname(), _BEYOND_THE_GATEWAY]), *_interfaces()]
    return next((address for address in guesses if not _is_loopback(address)), LOOPBACK)


def interface_of(address: str) -> str | None:
    return _interfaces().get(address)


def _routes_to(hosts: Sequence[str]) -> Iterator[str]:
    """Connecting a UDP socket sends nothing. It only has the kernel choose the route."""
    for host in hosts:
        with contextlib.suppress(OSError):
            family, kind, _, _, target = min(socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM))  # IPv4 first
            with socket.socket(family, kind) as probe:
                probe.connect(target)
                yield probe.getsockname()[0]


def _interfaces() -> dict[str, str]:
    """The names of those that are up, by their addresses."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        entry.address: name
        for name, addresses in psutil.net_if_addrs().items()
        for entry in addresses
        if name in up and entry.family in (socket.AF_INET, socket.AF_INET6) and "%" not in entry.address
    }


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
