"""Checks every worker's device maps, and works out what they mean for one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

DeviceMap = dict[torch.device, torch.device]


@dataclass(frozen=True)
class Seat:
    """What one worker has and asks for. Devices are named as in "cuda:0"."""

    name: str
    gpus: int
    devices: list[str]
    # For each callee, from this worker's devices to the callee's.
    maps: dict[str, dict[str, str]]

    def fault(self, name: str) -> str:
        """Why this worker cannot use the device, if so."""
        device = torch.device(name)
        if device == torch.device("cpu"):
            return ""
        if device.type != "cuda" or device.index is None:
            return f"{name} is neither the cpu nor a CUDA device with an index"
        if not 0 <= device.index < self.gpus:
            count = {0: "no GPU", 1: "1 GPU"}.get(self.gpus, f"{self.gpus} GPUs")
            return f"{self.name} has no {name}: it sees {count}"
        if self.devices and name not in self.devices:
            return f"{name} is not among the `devices` of {self.name}: {', '.join(self.devices)}"
        return ""


def faults(seats: Sequence[Seat]) -> Iterator[str]:
    named = {seat.name: seat for seat in seats}
    for seat in seats:
        for index, device in enumerate(seat.devices):
            if device in seat.devices[:index]:
                yield f"{seat.name} lists {device} twice in `devices`"
            if fault := seat.fault(device):
                yield f"{seat.name} lists {device} in `devices`, but {fault}"
        for callee, pairs in seat.maps.items():
            if callee not in named:
                yield f"{seat.name} has a device map for {callee!r}, but no worker has that name"
                continue
            sources: dict[str, str] = {}
            for source, target in pairs.items():
                mapping = f"{seat.name} maps its {source} to {target} of {callee}"
                if fault := seat.fault(source) or named[callee].fault(target):
                    yield f"{mapping}, but {fault}"
                if sources.setdefault(target, source) != source:
                    yield f"{mapping}, and its {sources[target]} too: a map must be one to one"


def request_map(caller: Seat, callee: Seat) -> DeviceMap:
    pairs = caller.maps.get(callee.name, {})
    return {torch.device(source): torch.device(target) for source, target in pairs.items()}


def reply_map(caller: Seat, callee: Seat) -> DeviceMap:
    return {target: source for source, target in request_map(caller, callee).items()}


def devices_of(own: Seat, seats: Sequence[Seat]) -> list[torch.device]:
    """The GPUs that it lists, or else those that any map gives it."""
    used = set(map(torch.device, own.devices))
    for other in seats:
        used.update(request_map(own, other), reply_map(other, own))
    return sorted((one for one in used if one.type == "cuda"), key=lambda one: one.index)
