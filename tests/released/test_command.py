"""The command keeps each release's flags, variables, JSON fields and exit statuses."""

import json
import re

import pytest
from builds import TODAY, address_of

BRIEFLY = "--seconds 0.001 --verify --json"
SERVE = "serve --listen 127.0.0.1:0 --max-memory 1GiB --max-client-memory 512MiB --max-clients 8"
# Each command line, and what its first row must hold. ADDRESS is that of `SERVE`.
REPORTS = {
    "info --json": {"no_gpu_reason": ""},
    "check ADDRESS --json": {"kind": "transport", "result": "works"},
    f"perf --connect ADDRESS --wait 30 --test bandwidth --size 1KB,2K --tensors 3 {BRIEFLY}": {
        "test": "bandwidth",
        "size": 1000,
        "tensors": 3,
        "verified": True,
    },
    f"perf --test get --size 1MiB --transport tcp --channel lanes --mode poll {BRIEFLY}": {
        "test": "get",
        "transport": "tcp",
        "channel": "lanes",
    },
    f"perf --test put --size 1M --memory region --peer-memory heap --mode thread {BRIEFLY}": {
        "test": "put",
        "size": 1 << 20,
    },
    f"perf --size 1M --memory cuda-region:0 --peer-memory cuda:1 --transport auto {BRIEFLY}": {
        "channel": "cuda_ipc"
    },
    f"perf --test latency --size 8 --channel auto --pin {BRIEFLY}": {"test": "latency"},
    "perf --test latency --size 1M --cold --seconds 0.001 --json": {"verified": False},
}
# A value that each variable takes, and one that it refuses.
VARIABLES = {
    "TENSORWIRE_CHANNELS": ("inline,stream", "pigeon"),
    "TENSORWIRE_LANES": ("16", "0"),
    "TENSORWIRE_LOG": ("info", "loud"),
    "TENSORWIRE_PEER_TIMEOUT": ("40.5", "soon"),
    "TENSORWIRE_RDMA_DEVICES": ("auto", "mlx5_0:port"),
    "TENSORWIRE_RDMA_GID_INDEX": ("1", "256"),
    "TENSORWIRE_RDMA_TRAFFIC_CLASS": ("104", "256"),
    "TENSORWIRE_TRANSPORTS": ("shm,tcp", "pigeon"),
}
ONE_ROW = f"perf --test latency --size 8 {BRIEFLY}"


def rows_of(build, line, **settings):
    with build.start(build.command, *SERVE.split()) as server:
        words = line.replace("ADDRESS", address_of(server)).split()
        return [
            json.loads(row) for row in build.run(build.command, *words, **settings).splitlines()
        ]


def fields_of(value, path=""):
    """The path and the type of each field, at any depth."""
    if isinstance(value, dict):
        return {one for key in value for one in fields_of(value[key], f"{path}.{key}")}
    if isinstance(value, list):
        return {(path, list)} | {one for item in value for one in fields_of(item, f"{path}[]")}
    return {(path, type(value))}


def outcome(build, line, **settings):
    with build.start(build.command, *line.split(), **settings) as process:
        return process.wait()


@pytest.mark.parametrize("line", REPORTS)
def test_a_report_keeps_its_flags_and_fields(release, line):
    released, todays = rows_of(release, line), rows_of(TODAY, line)
    for rows in released, todays:
        assert rows[0].items() >= REPORTS[line].items()
    assert fields_of(released) - fields_of(todays) == set()


def test_every_path_keeps_its_name(release):
    released, todays = (
        {(path["kind"], path["name"]) for path in rows_of(build, "info --json")[0]["paths"]}
        for build in (release, TODAY)
    )
    assert ("channel", "lanes") in released
    assert released - todays == set()


@pytest.mark.parametrize("name", VARIABLES)
def test_a_variable_takes_a_value_and_refuses_a_wrong_one(build, name):
    right, wrong = VARIABLES[name]
    assert json.loads(build.run(build.command, *ONE_ROW.split(), **{name: right}))["verified"]
    refusal = outcome(build, ONE_ROW, **{name: wrong})
    assert refusal.returncode != 0
    assert name in refusal.stderr


def test_the_exit_status_tells_success_failure_and_bad_usage_apart(build, tmp_path):
    assert re.fullmatch(r"tensorwire \d+\.\d+\.\d+\n", build.run(build.command, "--version"))
    assert outcome(build, f"perf --connect unix:{tmp_path}/none --wait 0.001").returncode == 1
    assert outcome(build, "perf --test pigeon").returncode == 2


def test_these_tests_use_every_flag_and_variable(release):
    for subcommand in "perf", "serve", "check", "info":
        offered = set(re.findall(r"--[\w-]+", release.run(release.command, subcommand, "--help")))
        lines = [line for line in (SERVE, *REPORTS) if line.startswith(subcommand)]
        assert offered - set(" ".join(lines).split()) == {"--help"}
    named = set(re.findall(r"TENSORWIRE_[A-Z_]+", release.library.read_text("latin-1")))
    # wire_test.cpp covers the secret.
    assert named - set(VARIABLES) == {"TENSORWIRE_SECRET"}
