"""Checks that includes point only to folders that come earlier, so that there is no cycle."""

import re
import sys
from pathlib import Path

LAYERS = [
    "platform",
    "core/base",
    "core/loop",
    "core/wire",
    "core/path",
    "transport/shared",
    "transport",
    "channels",
    "core/session",
    "core/pipe",
]
# The core knows the paths only by the interfaces in core/path.
PATHS = ("transport", "channels")


def layer_of(path: str) -> int | None:
    return next((rank for rank, name in enumerate(LAYERS) if path.startswith(name + "/")), None)


def find_faults(file: str) -> list[str]:
    own = layer_of(file)
    faults = []
    for header in re.findall(r'^#include "(.*)"', Path(file).read_text(), re.MULTILINE):
        other = layer_of(header)
        if file.startswith("cluster/") and not header.startswith(("cluster/", "tensorwire/")):
            faults.append(f"{file}: cluster is built on the public API, not on {header}")
        if own is None or other is None:
            continue
        if other > own or (file.startswith("core/") and header.startswith(PATHS)):
            faults.append(f"{file}: {LAYERS[own]} may not include {header}")
    return faults


def main() -> None:
    if faults := [fault for file in sys.argv[1:] for fault in find_faults(file)]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
