"""Installs the library, and uses it from outside the checkout. `./dev test install` runs this."""

import json
import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
CONSUMER = Path(__file__).with_name("consumer")
HEADERS = sorted(header.name for header in (ROOT / "include/tensorwire").iterdir())
VERSION = re.search(r"\bversion: '([\d.]+)'", (ROOT / "meson.build").read_text())[1]
CXX = shlex.split(os.environ.get("CXX", "c++"))
# The optimised build has these. The others lack them, which also makes them quicker.
OPTIONAL_PATHS = ["cuda", "verbs"]
# Compiling many sources as one takes under half of the time.
QUICKLY = ["-Dbuildtype=plain", "-Dunity=on", "-Dunity_size=200"]
# The longest command builds the whole library.
TIMEOUT_SECONDS = 900


def attempt(*command, cwd=None, **environment):
    return subprocess.run(
        [str(word) for word in command],
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=TIMEOUT_SECONDS,
        check=False,
    )


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, f"{shlex.join(result.args)}\n{result.stdout}"
    return result.stdout


def introspect(build, topic):
    return json.loads((build / f"meson-info/intro-{topic}.json").read_text())


def assert_moves_a_tensor(program, **environment):
    assert run(program, **environment) == f"tensorwire {VERSION} moved a tensor\n"


def needed_libraries(program):
    return re.findall(r"\(NEEDED\).*\[(.+)\]", run("readelf", "--dynamic", program))


@dataclass
class Installation:
    """Where the installed files are."""

    prefix: Path
    libdir: Path
    static: bool


def install(build, destdir):
    run("meson", "install", "--no-rebuild", "-C", build, "--destdir", destdir)
    options = {option["name"]: option["value"] for option in introspect(build, "buildoptions")}
    prefix = destdir / options["prefix"].lstrip("/")
    static = options["default_library"] == "static"
    return Installation(prefix, prefix / options["libdir"], static)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """The optimised build that ./dev made, installed away from the prefix that it was made for."""
    return install(Path(os.environ["TENSORWIRE_BUILD"]), tmp_path_factory.mktemp("shared"))


@pytest.fixture(scope="session")
def bare(tmp_path_factory):
    """A static installation, from a build that can find only what the library itself needs.

    It has neither CUDA nor RDMA.
    """
    folder = tmp_path_factory.mktemp("bare")
    for module in ["fmt", "libsodium", "libuv"]:
        source = run("pkg-config", "--variable=pcfiledir", module).strip()
        shutil.copy(Path(source, f"{module}.pc"), folder)
    hidden = {"PKG_CONFIG_LIBDIR": folder, "PKG_CONFIG_PATH": "", "CMAKE": "false"}
    options = [*QUICKLY, "-Ddefault_library=static"]
    options += [f"-D{name}=disabled" for name in OPTIONAL_PATHS]
    run("meson", "setup", *options, f"--prefix={folder}/prefix", folder / "build", ROOT, **hidden)
    run("ninja", "-C", folder / "build")
    return install(folder / "build", Path("/"))


@pytest.fixture(params=["shared", "bare"])
def installation(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def consumer(tmp_path):
    return Path(shutil.copytree(CONSUMER, tmp_path / "consumer"))


def configure_with_cmake(consumer, installation, version):
    found_by = f"-DCMAKE_PREFIX_PATH={installation.prefix}"
    return attempt(
        "cmake", "-GNinja", "-Bbuild", found_by, f"-DWANTED_VERSION={version}", cwd=consumer
    )


def folders_built_by_default(build, *options):
    """The top-level folders in which `meson install` would first build something."""
    again = ["--reconfigure"] if build.exists() else []
    run("meson", "setup", *again, *options, build, ROOT)
    outputs = re.findall(r" -o (\S+)", run("ninja", "-C", build, "-t", "commands", "all"))
    return {output.split("/")[0].partition(".")[0] for output in outputs}


def test_tests_and_examples_are_built_only_when_asked_for(tmp_path):
    build = tmp_path / "build"
    installed = {"libtensorwire", "perf"}
    assert folders_built_by_default(build) == installed
    assert "parameter_server" in [target["name"] for target in introspect(build, "targets")]
    assert folders_built_by_default(build, "-Dexamples=enabled") == {*installed, "examples"}
    for value in "enabled", "auto":
        assert "tests" in folders_built_by_default(build, f"-Dtests={value}")


def test_the_shared_library_is_versioned(shared):
    soname = f"libtensorwire.so.{VERSION.rpartition('.')[0]}"
    library = shared.libdir / f"libtensorwire.so.{VERSION}"
    assert f"[{soname}]" in run("readelf", "--dynamic", library)
    assert (shared.libdir / soname).resolve() == library
    assert (shared.libdir / "libtensorwire.so").resolve() == library


def test_the_installed_command_finds_its_library_and_moves_tensors(shared):
    command = shared.prefix / "bin/tensorwire"
    output = run(command, "perf", "--size=4K", "--seconds=0.05", "--verify", "--json")
    rows = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert rows
    assert all(row["verified"] for row in rows)


def test_the_library_installs_without_the_command_and_test_dependencies(bare):
    assert (bare.libdir / "libtensorwire.a").is_file()
    assert not (bare.prefix / "bin").exists()


def test_a_build_without_cuda_and_verbs_reads_none_of_their_headers(bare):
    headers = run("ninja", "-C", bare.prefix.with_name("build"), "-t", "deps")
    assert "tensorwire/context.h" in headers
    assert re.findall(r"/include/(?:cuda\w*\.h|infiniband/|rdma/)", headers) == []


def test_nothing_installed_links_to_cuda_or_rdma_or_is_a_driver(shared):
    for program in [shared.prefix / "bin/tensorwire", shared.libdir / "libtensorwire.so"]:
        assert re.findall(r"cuda|ibverbs|rdmacm", " ".join(needed_libraries(program))) == []
    assert list(shared.prefix.rglob("libcuda*")) == []


def test_a_program_builds_through_pkg_config(installation, consumer):
    if installation.static:
        how = ["--static"]
    else:
        how = [f"--define-variable=prefix={installation.prefix}"]
    found_by = {"PKG_CONFIG_PATH": installation.libdir / "pkgconfig"}
    flags = shlex.split(run("pkg-config", *how, "--cflags", "--libs", "tensorwire", **found_by))
    run(*CXX, "-std=c++20", "main.cpp", "-o", "consumer", *flags, cwd=consumer)
    assert_moves_a_tensor(consumer / "consumer", LD_LIBRARY_PATH=installation.libdir)


def test_a_program_builds_through_cmake(installation, consumer):
    configured = configure_with_cmake(consumer, installation, "0.1")
    assert configured.returncode == 0, configured.stdout
    run("cmake", "--build", "build", cwd=consumer)
    assert_moves_a_tensor(consumer / "build/consumer")


def test_cmake_refuses_a_release_older_than_the_one_asked_for(shared, consumer):
    configured = configure_with_cmake(consumer, shared, "999")
    assert configured.returncode != 0
    assert f"version: {VERSION}" in configured.stdout


@pytest.fixture(scope="session")
def git_url(tmp_path_factory):
    """A repository that holds the working tree, so that uncommitted changes are tested too."""
    folder = tmp_path_factory.mktemp("repository")
    run("git", "init", "--quiet", folder)
    git = ["git", f"--git-dir={folder}/.git", f"--work-tree={ROOT}"]
    run(*git, "add", "--all", cwd=ROOT)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run(*git, *author, "commit", "--quiet", "--no-gpg-sign", "--no-verify", "-m", "Snapshot")
    return folder.as_uri()


@pytest.mark.parametrize("kind", ["shared", "static"])
def test_a_program_builds_with_a_subproject_from_a_git_url(git_url, consumer, kind):
    if kind == "static" and os.environ.get("DEV_BRIEF"):
        pytest.skip("DEV_BRIEF is set, and other tests build the static library")
    (consumer / "subprojects").mkdir()
    (consumer / "subprojects/tensorwire.wrap").write_text(
        f"[wrap-git]\nurl = {git_url}\nrevision = HEAD\n[provide]\ndependency_names = tensorwire\n"
    )
    options = [*QUICKLY, f"-Ddefault_library={kind}", "--force-fallback-for=tensorwire"]
    options += [f"-Dtensorwire:{name}=disabled" for name in [*OPTIONAL_PATHS, "openssl"]]
    run("meson", "setup", *options, "build", cwd=consumer)
    targets = introspect(consumer / "build", "targets")
    assert sorted(target["name"] for target in targets) == ["consumer", "tensorwire"]

    run("ninja", "-C", "build", cwd=consumer)
    program = consumer / "build/consumer"
    assert_moves_a_tensor(program)
    assert any("tensorwire" in name for name in needed_libraries(program)) == (kind == "shared")

    refused = attempt(program, TENSORWIRE_ENCRYPT="1", TENSORWIRE_SECRET="a secret")
    assert refused.returncode == 1
    assert "TENSORWIRE_ENCRYPT is set, but this build has no OpenSSL" in refused.stdout


def test_only_the_public_api_is_exported(shared):
    code = "".join(header.read_text() for header in shared.prefix.glob("include/tensorwire/*"))
    declared = set(re.findall(r"\w+", re.sub(r"//.*", "", code))) - {"detail"}
    listing = run("nm", "-D", "-C", "--defined-only", shared.libdir / "libtensorwire.so")
    symbols = [line.split(maxsplit=2)[2] for line in listing.splitlines()]

    def is_public(symbol):
        words = re.findall(r"\w+", re.split(r"[(\[]", symbol)[0])
        return words[0] == "tensorwire" and declared.issuperset(words)

    assert "tensorwire::version()" in symbols
    assert [symbol for symbol in symbols if not is_public(symbol)] == []


@pytest.mark.parametrize("name", HEADERS)
def test_a_public_header_compiles_alone_and_names_no_dependency(shared, tmp_path, name):
    includes = shared.prefix / "include"
    text = (includes / "tensorwire" / name).read_text()
    assert re.findall(r"libuv|\buv\.h|\buv_\w+|\bfmt\b", text) == []

    (tmp_path / "unit.cpp").write_text(f"#include <tensorwire/{name}>\n")
    warnings = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Werror"]
    run(*CXX, "-std=c++20", *warnings, "-fsyntax-only", f"-I{includes}", tmp_path / "unit.cpp")
