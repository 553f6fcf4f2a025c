"""Refuse a script's connections, apart from those between its own processes.

The kernel tells connections apart by their port alone. So a job may use the ports that the system hands out on demand,
less those on which something was listening when it started. In Python, the host must be this machine too.
"""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from . import audit_events, scratch

REFUSAL = "fxguard dry-run allows no connection without --allow-network"
_USUAL_RANGE = 49152, 65535  # where the system does not say
_LISTENING = "0A"  # a socket's state in the kernel's tables
_SENDING = ("socket.connect", "socket.sendto", "socket.sendmsg")
_LOOKING_UP = ("socket.getaddrinfo", "socket.gethostbyname")


class OwnPorts(NamedTuple):
    """The ports on which only the job itself can be listening."""

    first: int
    last: int
    taken: frozenset[int]

    @staticmethod
    def now() -> OwnPorts:
        if sys.platform != "linux":
            return OwnPorts(*_USUAL_RANGE, frozenset())
        first, last = map(int, Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split())
        tables = [table for table in map(Path, ("/proc/net/tcp", "/proc/net/tcp6")) if table.exists()]
        sockets = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
        listening = [address for _, address, _, state, *_ in sockets if state == _LISTENING]
        return OwnPorts(first, last, frozenset(int(address.rpartition(":")[2], 16) for address in listening))

    def has(self, port: int) -> bool:
        return self.first <= port <= self.last and port not in self.taken

    def all(self) -> list[int]:
        return [port for port in range(self.first, self.last + 1) if port not in self.taken]


def refuse_connections(ports: OwnPorts, on_refusal: Callable[[str], None]) -> None:
    """From now on, a connection fails as on a machine with no network, which much code knows how to do without."""

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if event in _SENDING and not _is_own_address(args[0], args[1], ports):
            on_refusal(_spell(args[1]))
            raise OSError(errno.ENETUNREACH, REFUSAL)
        if event in _LOOKING_UP and not _needs_no_server(args[0]):
            on_refusal(_spell(args[0]))
            raise socket.gaierror(socket.EAI_FAIL, REFUSAL)

    def connect_ex(connection: socket.socket, address: Any) -> int:
        """A launcher asks this way whether a port of this machine is free."""
        is_local = connection.family != socket.AF_UNIX and _is_this_machine(address[0])
        return errno.ECONNREFUSED if is_local and not ports.has(address[1]) else original(connection, address)

    audit_events.listen((*_SENDING, *_LOOKING_UP), hear)
    original = socket.socket.connect_ex
    socket.socket.connect_ex = connect_ex  # type: ignore[method-assign, assignment]


def _is_own_address(connection: socket.socket, address: Any, ports: OwnPorts) -> bool:
    if address is None:  # the socket is connected already
        return True
    if connection.family == socket.AF_UNIX:
        path = os.fsdecode(address)
        return path.startswith("\0") or scratch.is_within(os.path.realpath(path), scratch.kept_by_a_script or ())
    if connection.family not in (socket.AF_INET, socket.AF_INET6):  # such as a question to the kernel
        return True
    return connection.type == socket.SOCK_STREAM and _is_this_machine(address[0]) and ports.has(address[1])


def _is_this_machine(host: Any) -> bool:
    name = os.fsdecode(host or "localhost")
    try:
        return ipaddress.ip_address(name).is_loopback or ipaddress.ip_address(name).is_unspecified
    except ValueError:
        return name in ("localhost", socket.gethostname())


def _needs_no_server(host: Any) -> bool:
    """Whether looking a host up asks no name server."""
    try:
        return _is_this_machine(host) or bool(ipaddress.ip_address(os.fsdecode(host)))
    except ValueError:
        return False


def _spell(address: Any) -> str:
    return f"{os.fsdecode(address[0])}:{address[1]}" if isinstance(address, tuple) else os.fsdecode(address)
