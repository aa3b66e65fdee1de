"""One exception for each of the library's error codes."""


class Error(Exception):
    """The base of Tensorwire's errors. `code` is the library's name for the cause."""

    code: str = "unknown"


class ClosedError(Error, ConnectionError):
    """One end closed the pipe, listener or context in good order."""

    code = "closed"


class PeerLostError(Error, ConnectionError):
    """The peer died, aborted, froze or was cut off; or a transfer could not be withdrawn."""

    code = "peer_lost"


class UnreachableError(Error, ConnectionError):
    """No connection could be made, or no permitted path works."""

    code = "unreachable"


class ProtocolError(Error, ConnectionError):
    """The peer broke the protocol, or does not speak it."""

    code = "protocol_error"


class IncompatibleVersionError(Error, ConnectionError):
    """The peers have no protocol version in common."""

    code = "incompatible_version"


class UnauthenticatedError(Error, ConnectionError):
    """The secrets differ, or only one end has one."""

    code = "unauthenticated"


class TimedOutError(Error, TimeoutError):
    """The timeout passed."""

    code = "timed_out"


class CancelledError(Error, ConnectionError):
    """The pipe was aborted, or its context ended.

    Or the sender withdrew a message that `peek` or a selector had reported, and the pipe goes on.
    """

    code = "cancelled"


class DiscardedError(Error):
    """The receiver dropped the message, gave up half way, or closed before receiving it."""

    code = "discarded"


class RevokedError(Error):
    """The owner has revoked the token of a `get` or a `put`."""

    code = "revoked"


class InvalidArgumentError(Error, ValueError):
    """The caller's mistake. Nothing moved, and the pipe goes on."""

    code = "invalid_argument"


class InvalidDeviceError(Error, ValueError):
    """A device that this process, or the peer, does not have."""

    code = "invalid_device"


class DeviceError(Error):
    """A device failed during the transfer."""

    code = "device_error"


class ResourceExhaustedError(Error):
    """A stated limit, or this host's memory, threads, ports or file descriptors, ran out."""

    code = "resource_exhausted"


class AddressInUseError(Error, OSError):
    """Something else listens on that address."""

    code = "address_in_use"


# What the extension raises for each of the library's codes.
BY_CODE = {subclass.code: subclass for subclass in Error.__subclasses__()}
