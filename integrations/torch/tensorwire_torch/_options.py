"""The backend's options."""

import os
from datetime import timedelta
from typing import Any

from torch.distributed import rpc

FORMS = {
    "num_worker_threads": "a whole number",
    "rpc_timeout": "a finite number of seconds, or 0 for never",
    "init_method": 'a URL as text, such as "env://" or "file:///PATH"',
    "device_maps": 'a dict such as {"worker1": {0: 1}}',
    "devices": "a list of CUDA devices, such as [0, 1]",
}


def check_form(name: str, value: Any) -> None:
    """PyTorch's own refusals do not say which option they mean."""
    try:
        parsed = rpc.TensorPipeRpcBackendOptions(**{name: value})
        timedelta(seconds=parsed.rpc_timeout)  # As init_rpc will.
    except (TypeError, AttributeError):
        raise TypeError(f"`{name}` must be {FORMS[name]}, not {value!r}") from None
    except (ValueError, OverflowError, RuntimeError) as error:
        # PyTorch's own type stays, for programs that catch it.
        kind = RuntimeError if isinstance(error, RuntimeError) else ValueError
        raise kind(f"`{name}` must be {FORMS[name]}, not {value!r}: {error}") from None


class BackendOptions(rpc.TensorPipeRpcBackendOptions):  # type: ignore[misc, unused-ignore]
    """Has all that `TensorPipeRpcBackendOptions` has, and `listen`.

    `listen` is where this worker listens, such as "192.0.2.1:7400", "0.0.0.0:0", "unix:PATH", a
    (host, port) or a Path. By default that is a free port: on the interface that
    `TP_SOCKET_IFNAME` names, or else on loopback if every worker shares this one's network, or else
    under the host's name.
    """

    def __init__(
        self, *, listen: str | tuple[str, int] | os.PathLike[str] | None = None, **options: Any
    ) -> None:
        for name, value in options.items():
            if name in FORMS:
                check_form(name, value)
        super().__init__(**options)
        self.listen = listen
