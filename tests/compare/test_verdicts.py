"""How figures become verdicts, on made-up figures."""

import pytest
from compare.catalogue import ROWS, SHM_SWEEP
from compare.measure import survivors
from compare.results import Entry, Results
from compare.rows import (
    BEST_UCX,
    DEFAULT_UCX,
    OURS,
    OURS_INTO,
    OURS_POLL,
    RELEASE,
    RELEASE_POLL,
    Target,
)
from compare.tables import conditions


def verdicts(*entries):
    results = Results("a machine", 3, 0.1, False, [], {}, list(entries))
    return [(one.reference, one.value, one.met) for one in results.verdicts()]


def test_a_group_counts_as_its_best_median():
    row = "shm-bw-1MiB"
    assert verdicts(
        Entry(row, "ours", [OURS], {"bandwidth": [1, 20, 21]}),
        Entry(row, "plain", [BEST_UCX, DEFAULT_UCX], {"bandwidth": [5, 5, 99]}),
        Entry(row, "tuned", [BEST_UCX], {"bandwidth": [40, 40, 40]}),
    ) == [(DEFAULT_UCX, 4, True), (BEST_UCX, 0.5, False)]


def test_each_library_is_named_once_with_its_version():
    versions = {"Open MPI sm": "5.0", "Open MPI default": "5.0", "UCX 1.13 posix": "1.13.1"}
    results = Results("a machine", 3, 0.1, False, [], versions, [])
    assert conditions(results).endswith("Loaded: Open MPI 5.0, UCX 1.13.1.")


def test_the_lowest_latency_is_the_best():
    row = "tcp-lat-8B"
    assert verdicts(
        Entry(row, "ours", [OURS], {"latency": [6]}),
        Entry(row, "slow", [BEST_UCX], {"latency": [12]}),
        Entry(row, "quick", [BEST_UCX], {"latency": [4]}),
    ) == [(BEST_UCX, 1.5, False)]


def test_each_mode_is_held_to_ucx_on_small_messages():
    row = "shm-lat-8B"
    assert verdicts(
        Entry(row, "ours", [OURS], {"latency": [5]}),
        Entry(row, "ours poll", [OURS_POLL], {"latency": [4]}),
        Entry(row, "tuned", [BEST_UCX], {"latency": [4]}),
    ) == [(BEST_UCX, 1.25, False), (BEST_UCX, 1, True)]


@pytest.mark.parametrize(
    ("row", "expected"), [("shm-work-fan-in", [(BEST_UCX, 0.5, False)]), ("tcp-work-fan-in", [])]
)
def test_many_senders_are_held_to_the_best_ucx_on_shared_memory(row, expected):
    ours = Entry(row, "ours", [OURS], {"bandwidth": [1]})
    assert verdicts(ours, Entry(row, "tuned", [BEST_UCX], {"bandwidth": [2]})) == expected


def test_read_into_is_judged_apart_from_the_two_calls():
    row = "shm-rate-8B"
    assert verdicts(
        Entry(row, "ours", [OURS], {"rate": [8]}),
        Entry(row, "ours into", [OURS_INTO], {"rate": [9]}),
        Entry(row, "tuned", [BEST_UCX], {"rate": [10]}),
    ) == [(BEST_UCX, 0.8, True), (BEST_UCX, 0.9, False)]


def test_each_mode_is_held_to_the_same_mode_of_the_release():
    row = "tcp-lat-8B"
    assert verdicts(
        Entry(row, "ours", [OURS], {"latency": [6]}),
        Entry(row, "ours poll", [OURS_POLL], {"latency": [5]}),
        Entry(row, "old", [RELEASE], {"latency": [12]}),
        Entry(row, "old poll", [RELEASE_POLL], {"latency": [4]}),
    ) == [(RELEASE, 0.5, True), (RELEASE_POLL, 1.25, False)]


def test_every_timed_row_of_the_library_is_held_to_the_release():
    unheld = [
        row.id
        for row in ROWS
        if row.transport in ("shm", "tcp") and Target(1, RELEASE) not in row.targets
    ]
    assert unheld == ["shm-memory", "shm-idle"]


def test_the_geometric_mean_needs_every_size():
    entries = [
        Entry(row.id, group, [group], {"bandwidth": [figure]})
        for row in ROWS
        if row.sweep == SHM_SWEEP
        for group, figure in ((OURS, 128 if row.id.endswith("-64KiB") else 1), (BEST_UCX, 1))
    ]
    assert verdicts(*entries)[-1] == (BEST_UCX, pytest.approx(2), True)
    assert verdicts(*entries[2:])[-1] == (BEST_UCX, 1, True)


def test_calibration_keeps_close_rivals_and_a_distant_runner_up():
    assert survivors({"a": 1, "b": 1.05, "c": 1.4, "d": 1.6}) == {"a", "b", "c"}
    assert survivors({"a": 1, "b": 1.9, "c": 1.95}) == {"a", "b"}
    assert survivors({"a": 1, "b": 3}) == {"a"}
