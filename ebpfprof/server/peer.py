"""Asks the kernel which user owns the other end of a loopback TCP connection.

A socket that its process has closed lingers (FIN_WAIT, TIME_WAIT) and shows uid 0 and inode 0.
A client could send a request and close at once to pass for root, so inode 0 counts as no owner.
"""

import ipaddress
import socket
import struct
import sys
from typing import NamedTuple

from ebpfprof.server.settings import ip_address

# linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h
NETLINK_SOCK_DIAG = 4
SOCK_DIAG_BY_FAMILY = 20
NLM_F_REQUEST = 1
ALL_STATES = 0xFFFFFFFF
NO_COOKIE = b"\xff" * 8
TCP_LISTEN = 10
_HEADER = struct.Struct("=IHHII")
_REQUEST = struct.Struct("=BBxxI")
_SOCKET_ID = struct.Struct("!HH16s16s4x8s")
_REPLY = struct.Struct("=xB2x48x12xII")


class Endpoint(NamedTuple):
    address: ipaddress.IPv4Address | ipaddress.IPv6Address
    port: int


def peer_uid(connection: socket.socket) -> int | None:
    """None when the peer is not on loopback, or no process holds its socket any more."""
    try:
        peer, local = _endpoint(connection.getpeername()), _endpoint(connection.getsockname())
    except OSError:
        return None
    if not peer.address.is_loopback:
        return None
    try:
        return uid_by_netlink(peer, local)
    except OSError:
        return uid_by_proc(peer, local)


def uid_by_netlink(source: Endpoint, destination: Endpoint) -> int | None:
    """One hash lookup. Raises OSError if there is no such socket, or no `tcp_diag` module."""
    family = socket.AF_INET if source.address.version == 4 else socket.AF_INET6
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, ALL_STATES) + _SOCKET_ID.pack(
        source.port, destination.port, source.address.packed, destination.address.packed, NO_COOKIE
    )
    header = _HEADER.pack(_HEADER.size + len(request), SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        # Connected, so that no other process can send the answer.
        kernel.connect((0, 0))
        kernel.send(header + request)
        reply = kernel.recv(8192)
    if _HEADER.unpack_from(reply)[1] != SOCK_DIAG_BY_FAMILY:
        raise OSError("sock_diag found no socket")
    state, uid, inode = _REPLY.unpack_from(reply, _HEADER.size)
    # Without an exact match the kernel answers with whoever listens on the source port.
    return int(uid) if inode and state != TCP_LISTEN else None


def uid_by_proc(source: Endpoint, destination: Endpoint) -> int | None:
    """The same from /proc, which walks every socket of the network namespace."""
    for table in ("/proc/self/net/tcp", "/proc/self/net/tcp6"):
        try:
            with open(table, "rb") as file:
                rows = [line.split() for line in file.readlines()[1:]]
        except OSError:
            continue
        for row in rows:
            if (
                row[1].endswith(b":%04X" % source.port)
                and (_parse_proc(row[1]), _parse_proc(row[2])) == (source, destination)
                and int(row[9]) != 0
            ):
                return int(row[7])
    return None


def _endpoint(name: tuple[str, int]) -> Endpoint:
    return Endpoint(ip_address(name[0]), name[1])


def _parse_proc(field: bytes) -> Endpoint:
    address, port = field.split(b":")
    words = (int(address[at : at + 8], 16) for at in range(0, len(address), 8))
    packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
    return _endpoint((str(ipaddress.ip_address(packed)), int(port, 16)))
