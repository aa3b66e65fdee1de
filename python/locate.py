"""Finds, for Meson, what the Python package is built from.

nanobind LINK: makes LINK lead to this interpreter's nanobind.
library FILE: prints each file that bundles this shared library, a tab, and its name in the wheel.
licence FILE: the same for its licence alone.
"""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path


def link_nanobind(link: Path) -> None:
    spec = importlib.util.find_spec("nanobind")
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} has no nanobind; install it with pip")
    link.unlink(missing_ok=True)
    link.symlink_to(Path(spec.origin).parent)


def list_library(file: Path) -> None:
    if not file.exists():
        return
    dynamic = subprocess.check_output(["readelf", "--dynamic", file], text=True)
    soname = re.search(r"\(SONAME\).*\[(.+)\]", dynamic)
    if soname is None:
        sys.exit(f"{file} has no soname")
    print(f"{file}\t{soname[1]}")
    list_licence(file)


def list_licence(file: Path) -> None:
    documents = Path("/usr/share")
    licences = [
        *documents.glob(f"doc/{file.stem}[0-9]*/copyright"),
        *documents.glob(f"licenses/{file.stem}/*"),
        *documents.glob(f"licenses/{file.stem.removeprefix('lib')}/*"),
    ]
    if licences:
        print(f"{min(licences)}\t{file.stem}.LICENSE")


if __name__ == "__main__":
    jobs = {"nanobind": link_nanobind, "library": list_library, "licence": list_licence}
    jobs[sys.argv[1]](Path(sys.argv[2]))
