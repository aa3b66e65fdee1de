"""The programs in calls/ use the whole of each release's API, and pass on today's library.

A program is named after the release whose calls it makes, and holds only those that are new in it.
"""

import sys

import pytest
from builds import HERE, RELEASES, TODAY
from public_names import cpp_names, cpp_words, python_names, python_uses


def programs_for(build, suffix):
    """Those of this release and of the ones before it."""
    builds = [*RELEASES, TODAY]
    files = [HERE / f"calls/{one}{suffix}" for one in builds[: builds.index(build) + 1]]
    assert files[0].exists()
    return [file for file in files if file.exists()]


@pytest.fixture(scope="session")
def compiled(tmp_path_factory):
    made = {}

    def programs_on(build):
        if build not in made:
            folder = tmp_path_factory.mktemp(build.name)
            sources = programs_for(build, ".cpp")
            made[build] = [build.compile([source], folder / source.stem) for source in sources]
        return made[build]

    return programs_on


def symbols(which, *files):
    listing = TODAY.run("nm", "--dynamic", "--demangle", "--format=just-symbols", which, *files)
    return set(listing.splitlines())


def test_the_cpp_calls_build_and_pass(build, compiled):
    for program in compiled(build):
        build.run(program)


def test_the_cpp_calls_reach_every_exported_function(release, compiled):
    exported = symbols("--defined-only", release.library)
    assert "tensorwire::Pipe::abort() const" in exported
    assert exported - symbols("--undefined-only", *compiled(release)) == set()


def test_the_cpp_calls_use_every_name_in_the_headers(release):
    declared = cpp_names(release.source)
    assert {"Gpu", "gpudirect", "never", "max_pieces", "revoked"} < declared
    code = "".join(file.read_text() for file in programs_for(release, ".cpp"))
    assert declared - cpp_words(code) == set()


def test_the_python_calls_pass(build):
    build.assert_python_loads_it()
    for program in programs_for(build, ".py"):
        build.run(sys.executable, program)


def test_the_python_calls_use_every_class_attribute_and_keyword(release):
    declared = python_names(release.source)
    assert {"RevokedError", "peer_name", "fallbacks", "Context(secret=)", "put(offset=)"} < declared
    code = "".join(file.read_text() for file in programs_for(release, ".py"))
    assert declared - python_uses(code) == set()


def test_the_rpc_backends_calls_pass(torch_backend, tmp_path):
    for program in programs_for(TODAY, "_torch.py"):
        TODAY.run(sys.executable, program, tmp_path, PYTHONPATH=torch_backend)
