"""The backend's options."""

from typing import Any

from torch.distributed import rpc


class BackendOptions(rpc.TensorPipeRpcBackendOptions):  # type: ignore[misc, unused-ignore]
    """Has all that `TensorPipeRpcBackendOptions` has, and `listen`.

    `listen` is where this worker listens, such as "192.0.2.1:7400", "0.0.0.0:0" or "unix:PATH".
    By default that is a free port: on the interface that `TP_SOCKET_IFNAME` names, or else on
    loopback if every worker shares this one's network, or else under the host's name.
    """

    def __init__(self, *, listen: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.listen = listen
