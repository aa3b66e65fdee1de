"""Chooses where a worker listens."""

import errno
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

SIOCGIFADDR = 0x8915
# Flags of an IPv6 address, from <linux/if_addr.h>.
TEMPORARY, DAD_FAILED, DEPRECATED, TENTATIVE = 0x01, 0x08, 0x20, 0x40


def network_identity() -> str:
    """Is the same for processes that share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        # Machines that are restored from one snapshot have the same boot.
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/net').stat().st_ino}"
    except OSError:
        return os.urandom(16).hex()


def ipv4_host(interface: str) -> str | None:
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
            reply = fcntl.ioctl(handle, SIOCGIFADDR, struct.pack("40s", os.fsencode(interface)))
    except OSError as error:
        if error.errno in (errno.ENODEV, errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
            return None
        raise
    return socket.inet_ntoa(reply[20:24])


def ipv6_addresses(interface: str) -> list[ipaddress.IPv6Address]:
    """Those that can be listened on, the most lasting first."""
    table = Path("/proc/net/if_inet6")
    rows = table.read_text().splitlines() if table.exists() else []
    found = [
        (int(flags, 16) & (DEPRECATED | TEMPORARY), ipaddress.IPv6Address(int(digits, 16)))
        for digits, _, _, _, flags, name in map(str.split, rows)
        if name == interface and not int(flags, 16) & (DAD_FAILED | TENTATIVE)
    ]
    return [address for _, address in sorted(found)]


def interface_host(interface: str) -> str:
    """Raises a `LookupError` that says why, if it has no address that peers can be given."""
    if host := ipv4_host(interface):
        return host
    addresses = ipv6_addresses(interface)
    for address in addresses:
        if not address.is_link_local:
            return f"[{address}]"
    if addresses:
        raise LookupError(
            f"{interface} has only a link-local IPv6 address, which another host cannot use "
            "without naming an interface of its own: add a global or unique local address"
        )
    names = [name for _, name in socket.if_nameindex()]
    if interface in names:
        raise LookupError(f"{interface} has no IP address")
    raise LookupError(f"this host has no interface {interface!r}, only {', '.join(names)}")


def interface_address(variable: str) -> str | None:
    """On the first usable interface that an environment variable names, if it names any."""
    setting = os.environ.get(variable, "")
    faults = []
    for interface in setting.replace(",", " ").split():
        try:
            return f"{interface_host(interface)}:0"
        except LookupError as fault:
            faults.append(str(fault))
    if faults:
        raise ValueError(f"{variable} is {setting!r}, but {'; '.join(faults)}")
    return None


def default_address(one_network: bool) -> str:
    unnamed = "127.0.0.1:0" if one_network else f"{socket.gethostname()}:0"
    return interface_address("TP_SOCKET_IFNAME") or unnamed


def address_for(listen: object, one_network: bool) -> str:
    """The `listen` option as the library takes it, or else the default."""
    if listen is None or isinstance(listen, str):
        return (listen or "").strip() or default_address(one_network)
    if isinstance(listen, os.PathLike):
        return f"unix:{os.fsdecode(listen)}"
    if isinstance(listen, tuple | list) and len(listen) == 2:
        host = str(listen[0]).strip().strip("[]")
        return f"[{host}]:{listen[1]}" if ":" in host else f"{host}:{listen[1]}"
    raise TypeError(
        f'`listen` must be text such as "192.0.2.1:7400", a (host, port) or a Path, not {listen!r}'
    )
