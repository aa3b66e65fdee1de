"""Finds, for Meson, what the Python package is built from.

nanobind LINK: makes LINK lead to this interpreter's nanobind.
library FILE: prints each file that bundles this shared library, a tab, and its name in the wheel.
licence FILE: the same for the licence alone of a conda package's library.
"""

import importlib.util
import json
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


def list_conda_licence(file: Path) -> None:
    records = [
        json.loads(record.read_text()) for record in file.parents[1].glob("conda-meta/*.json")
    ]
    (package,) = (record for record in records if f"lib/{file.name}" in record["files"])
    licence = min(Path(package["extracted_package_dir"], "info/licenses").iterdir())
    print(f"{licence}\t{file.stem}.LICENSE")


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
    jobs = {"nanobind": link_nanobind, "library": list_library, "licence": list_conda_licence}
    jobs[sys.argv[1]](Path(sys.argv[2]))
