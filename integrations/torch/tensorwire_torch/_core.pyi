from datetime import timedelta

import torch
from torch.distributed import Store, rpc

class Runtime:
    def close(self) -> None: ...

class GroupBackend: ...

def join(
    runtime: Runtime,
    store: Store,
    rank: int,
    size: int,
    listen: str,
    name: str,
    timeout: timedelta,
    /,
) -> GroupBackend: ...

class Port:
    def __init__(self, name: str, address: str, /) -> None: ...
    def gpu_fault(self) -> str: ...
    def addresses(self) -> list[str]: ...
    def close(self) -> None: ...

class Member:
    def __init__(
        self,
        info: rpc.WorkerInfo,
        address: str,
        token: int,
        request_map: dict[torch.device, torch.device],
        reply_map: dict[torch.device, torch.device],
        /,
    ) -> None: ...

class Agent(rpc.RpcAgent):  # type: ignore[misc, unused-ignore]
    def __init__(
        self,
        port: Port,
        members: list[Member],
        rank: int,
        devices: list[torch.device],
        threads: int,
        timeout: float,
        /,
    ) -> None: ...
    def inherited(self) -> bool: ...
    def greet(self, rank: int, /) -> None: ...
    def shutdown(self) -> None: ...
    def leave(self) -> None: ...
