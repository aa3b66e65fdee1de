"""Runs the cases of wire_test.cpp that need no device. That is C++ so that a guest can run it."""

import os

import pytest
from builds import TODAY

PROGRAM = TODAY.folder / "tests/released/wire_test"


def list_cases():
    for line in TODAY.run(PROGRAM, "--gtest_filter=Host*", "--gtest_list_tests").splitlines():
        if line.startswith("Host"):
            suite = line
        elif line.startswith(" "):
            yield suite + line.split()[0]


@pytest.mark.parametrize("case", list(list_cases()))
def test_wire(case):
    releases = {"TENSORWIRE_TEST_RELEASES": os.environ["TENSORWIRE_TEST_RELEASES"]}
    assert "[  PASSED  ] 1 test." in TODAY.run(PROGRAM, f"--gtest_filter={case}", **releases)
