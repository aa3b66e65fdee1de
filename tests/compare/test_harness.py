"""Runs the comparison briefly, and asserts no timing. `./dev test compare` runs these."""

import json
import math
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pytest
from compare.catalogue import ROWS
from compare.contestants import PLAIN, PYTHON
from compare.rows import RELEASED_TWINS

# Every contestant but two bare ones and read_into enters one of these.
FOR_EVERYONE = ("shm-(lat-8B|work-rpc)", "tcp-(lat-8B|work-rpc|(get|put)-64KiB)|tls-")
# Every kind of row, at its small sizes, and one contestant of each group.
KINDS = "^(?=shm|tcp).*(lat-8B|rate|64KiB|-1MiB|x4KiB|shm-put|shm-work-(fan|ping)|core|idle)"
ONE_OF_EACH = r"UCX \S+ (default|tcp)$|basic|bare|Release"


def compare(*arguments, status=0, every_ucx=False):
    command = [*os.environ["COMPARE_COMMAND"].splitlines(), *map(str, arguments)]
    # A recent UCX takes almost half a second to start, each time.
    if not every_ucx and "--ucx-prefix" in command:
        place = command.index("--ucx-prefix")
        del command[place : place + 2]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def measure(folder, *arguments, **options):
    compare("--seconds", 0.002, "--output", folder, *arguments, **options)
    return json.loads((folder / "results.json").read_text())


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("results")


@pytest.fixture(scope="module")
def results(folder):
    return measure(folder, "--rounds", 1, "--rows", KINDS, "--peers", ONE_OF_EACH)


@pytest.fixture(scope="module")
def everyone(tmp_path_factory):
    def run(folder, rows):
        return measure(folder, "--rounds", 1, "--rows", rows, every_ucx=True)

    # Side by side, since most of the time goes in starting programs.
    folders = [tmp_path_factory.mktemp("everyone") for _ in FOR_EVERYONE]
    with ThreadPoolExecutor() as pool:
        shm, tcp = pool.map(run, folders, FOR_EVERYONE)
    return {
        "entries": shm["entries"] + tcp["entries"],
        "versions": shm["versions"] | tcp["versions"],
    }


def test_every_contestant_gives_figures(results, everyone):
    entries = results["entries"] + everyone["entries"]
    assert {entry["contestant"] for entry in entries} > {name for name, *_ in PLAIN}
    for entry in entries:
        assert entry["figures"], entry
        for figures in entry["figures"].values():
            assert len(figures) == 1
            assert 0 < figures[0] < math.inf, entry


def test_every_group_and_target_of_a_measured_row_is_reported(results):
    has_release = "--release" in os.environ["COMPARE_COMMAND"].splitlines()
    absent = () if has_release else RELEASED_TWINS.values()
    for row in ROWS:
        if row.id in results["medians"]:
            groups = [group for group in row.groups if group not in absent]
            targets = [target for target in row.targets if target.reference not in absent]
            assert list(results["medians"][row.id]) == groups
            assert sum(one["row"] == row.id for one in results["verdicts"]) == len(targets)


def test_each_ucx_is_named_by_the_version_that_it_loaded(everyone):
    loaded = {name: version for name, version in everyone["versions"].items() if "UCX" in name}
    assert loaded
    for name, version in loaded.items():
        assert version.startswith(name.split()[1] + ".")


def test_the_release_loads_its_own_library():
    command = os.environ["COMPARE_COMMAND"].splitlines()
    if "--release" not in command:
        pytest.skip("the last release is left out")
    program = Path(command[command.index("--release") + 1])
    libraries = subprocess.run(["ldd", program], capture_output=True, text=True, check=True)
    assert f"=> {program.parent}/build/libtensorwire.so" in libraries.stdout


def test_charts_and_tables_are_well_formed(results, folder):
    charts = {path.stem: ElementTree.parse(path).getroot() for path in folder.glob("*.svg")}
    assert set(charts) == {"one-sided", "shm-bw", "shm-region", "shm-work", "small", "tcp-bw"}
    assert all("Tensorwire" in chart.itertext() for chart in charts.values())
    for block in (folder / "results.md").read_text().split("\n\n"):
        assert len({line.count("|") for line in block.splitlines()}) == 1


def test_a_report_renders_the_same_files_again(results, folder, tmp_path):
    compare("--report", folder / "results.json", "--output", tmp_path)
    for path in folder.iterdir():
        assert (tmp_path / path.name).read_text() == path.read_text()


def test_cold_buffers_arrive_intact(tmp_path):
    chosen = ["--rows", "tcp-put-64KiB", "--peers", "nobody"]
    assert measure(tmp_path, "--cold", "--rounds", 1, *chosen)["medians"]


def test_rounds_follow_a_calibration(tmp_path):
    chosen = ["--rows", "shm-bw-1MiB", "--peers", "TensorPipe"]
    entries = measure(tmp_path, "--rounds", 2, *chosen)["entries"]
    assert len(entries) == 3
    for entry in entries:
        assert entry["dropped_at"] or len(entry["figures"]["bandwidth"]) == 2


def test_memory_leaves_out_the_buffers(tmp_path):
    results = measure(tmp_path, "--rounds", 1, "--rows", "memory", "--peers", "nobody")
    assert 0 < results["medians"]["shm-memory"]["Tensorwire"]["memory"] < 256


def write_checkpoint(path, lengths):
    header, end = {"__metadata__": {}}, 0
    for number, length in enumerate(lengths):
        header[str(number)] = {
            "dtype": "U8",
            "shape": [length],
            "data_offsets": [end, end + length],
        }
        end += length
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + os.urandom(end))
    return path


def test_every_python_contestant_bounces_an_array_and_sends_a_checkpoint(tmp_path):
    checkpoint = write_checkpoint(tmp_path / "small.safetensors", [8, 0, 300_000, 4096])
    chosen = ["--rows", "python-(lat|checkpoint)", "--checkpoint", checkpoint]
    results = measure(tmp_path, "--rounds", 1, *chosen)
    absent = set() if "--gloo" in os.environ["COMPARE_COMMAND"].splitlines() else {"gloo into"}
    assert set(results["versions"]) == {"Tensorwire C++", *(name for name, *_ in PYTHON)} - absent
    assert len(results["verdicts"]) == 3
    assert "Checkpoint: small.safetensors" in (tmp_path / "results.md").read_text()
    assert "pyzmq" in ElementTree.parse(tmp_path / "python.svg").getroot().itertext()


def test_both_rpc_backends_give_figures(tmp_path):
    if "--torch" not in os.environ["COMPARE_COMMAND"].splitlines():
        pytest.skip("PyTorch is not installed")
    chosen = ["--rows", "^rpc-(echo-4B|async|idle)", "--peers", "PyTorch default"]
    results = measure(tmp_path, "--rounds", 1, *chosen)
    assert [one["row"] for one in results["verdicts"]] == ["rpc-echo-4B", "rpc-async", "rpc-idle"]
    assert all(one["value"] > 0 for one in results["verdicts"])


def test_the_all_reduces_give_figures(tmp_path):
    if not {"--torch", "--mpi"} <= set(os.environ["COMPARE_COMMAND"].splitlines()):
        pytest.skip("PyTorch or Open MPI is not installed")
    chosen = ["--rows", "^(allreduce|c10d)-2x(8B|1MiB)", "--peers", "sm in-place|gloo"]
    results = measure(tmp_path, "--rounds", 1, *chosen)
    assert [one["value"] > 0 for one in results["verdicts"]] == [True] * 4


@pytest.mark.parametrize(
    ("lengths", "size", "reason"),
    [([8], 20, "not a safetensors"), ([800], 500, "its size"), ([12], None, "multiple of 8")],
)
def test_an_unfit_checkpoint_is_refused(tmp_path, lengths, size, reason):
    path = write_checkpoint(tmp_path / "unfit", lengths)
    path.write_bytes(path.read_bytes()[:size])
    assert reason in compare("--rows", "checkpoint", "--checkpoint", path, status=1).stderr


def test_a_contestant_that_fails_is_reported(monkeypatch):
    monkeypatch.setenv("TENSORWIRE_TRANSPORTS", "tcp")
    done = compare("--rounds", 1, "--rows", "shm-idle", "--peers", "nobody", status=1)
    assert "Failures" in done.stdout


def test_pythons_jobs_are_measured_beside_their_peers(tmp_path):
    if "--jobs" not in os.environ["COMPARE_COMMAND"].splitlines():
        pytest.skip("PyTorch is not installed")
    results = measure(tmp_path, "--rounds", 1, "--rows", "^(paged-put|server)")
    assert [one["value"] > 0 for one in results["verdicts"]] == [True] * 3


@pytest.mark.parametrize("arguments", [("--rows", "nothing"), ("--rows", "("), ("--rounds", 0)])
def test_bad_arguments_are_refused(arguments):
    assert "Traceback" not in compare(*arguments, status=2).stderr
