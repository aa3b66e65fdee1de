"""Chooses where a worker listens."""

import fcntl
import os
import socket
import struct
from pathlib import Path

SIOCGIFADDR = 0x8915


def network_identity() -> str:
    """Is the same for processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # Machines that are restored from one snapshot have the same boot.
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/net').stat().st_ino}"
    except OSError:
        return os.urandom(16).hex()


def interface_address(name: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        try:
            reply = fcntl.ioctl(handle, SIOCGIFADDR, struct.pack("40s", name.encode()))
        except OSError as error:
            raise ValueError(
                f"TP_SOCKET_IFNAME is {name!r}, which has no IPv4 address: {error.strerror}"
            ) from None
    return socket.inet_ntoa(reply[20:24])


def default_address(one_network: bool) -> str:
    if interface := os.environ.get("TP_SOCKET_IFNAME"):
        return f"{interface_address(interface)}:0"
    return "127.0.0.1:0" if one_network else f"{socket.gethostname()}:0"
