"""The addresses by which nodes reach each other.

On Debian and Ubuntu a host's own name resolves to 127.0.1.1, which no other node can use.
"""

import os
import socket
from collections.abc import Iterable
from ipaddress import ip_address

import psutil


def toward(host: str) -> str:
    """This node's address on the route to a host. Nothing is sent."""
    with socket.socket(type=socket.SOCK_DGRAM) as route:
        route.connect((host, 9))
        return str(route.getsockname()[0])


def reachable(own: str, seen_as: Iterable[str]) -> str:
    """Our own idea of our address or, if that is loopback, what another node resolved."""
    return next((a for a in (own, *seen_as) if not ip_address(a).is_loopback), own)


def gloo_interface(address: str) -> dict[str, str]:
    """Unless it is told an interface, gloo offers its peers what the host's name resolves to."""
    if "GLOO_SOCKET_IFNAME" not in os.environ:
        for name, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                return {"GLOO_SOCKET_IFNAME": name}
    return {}
