"""Counts the test cases of one run, and closes with `N passed, N failed, N skipped`.

Meson counts executables. This counts the cases inside them, names each that failed or was skipped,
and exits 1 unless the run passed.
"""

import argparse
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

# A wrapper puts its name in the log's.
MESON_LOGS = "meson-logs/testlog*.json"


@dataclass
class Tally:
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    def add_report(self, report: Path) -> None:
        """Adds the cases of a JUnit file, as GoogleTest and pytest write it."""
        try:
            cases = ElementTree.parse(report).iter("testcase")
        except (OSError, ElementTree.ParseError) as error:
            self.failed.append(f"{report.stem}: left no readable report ({error})")
            return
        for case in cases:
            name = f"{case.get('classname')}.{case.get('name')}"
            skip = case.find("skipped")
            if case.find("failure") is not None or case.find("error") is not None:
                self.failed.append(name)
            elif skip is not None:
                reason = " ".join(skip.get("message", "").split())
                self.skipped.append(f"{name}: {reason or 'no reason given'}")
            elif case.get("status") == "notrun":
                self.skipped.append(f"{name}: disabled")
            else:
                self.passed += 1

    def add_program(self, name: str, report: Path | None, failure: str | None) -> None:
        """Adds a test program's cases. `failure` says how it ended, unless it ended well."""
        failures_before = len(self.failed)
        if report is not None and (failure is None or report.exists()):
            self.add_report(report)
        elif failure is None:
            self.passed += 1
        # A crash, a time-out, or a sanitizer's complaint at exit fails no case in the report.
        if failure is not None and len(self.failed) == failures_before:
            self.failed.append(f"{name}: {failure}")

    def conclude(self, runner_status: int) -> int:
        """Prints the result, and gives the exit status."""
        if not self.failed:
            if runner_status != 0:
                self.failed.append(f"the build or the runner ended with status {runner_status}")
            elif not self.passed and not self.skipped:
                self.failed.append("no test ran")
        for skipped in self.skipped:
            print(f"SKIPPED {skipped}")
        for failed in self.failed:
            print(f"FAILED {failed}")
        print(f"{self.passed} passed, {len(self.failed)} failed, {len(self.skipped)} skipped")
        return 1 if self.failed else 0


def meson_reports(build: Path) -> dict[str, Path | None]:
    """Each Meson test's name, and where it writes its report if it is a GoogleTest."""
    tests = json.loads((build / "meson-info/intro-tests.json").read_text())
    return {
        test["name"]: Path(test["workdir"] or build, f"{test['name']}.xml")
        if test["protocol"] == "gtest"
        else None
        for test in tests
    }


def clear(build: Path) -> None:
    """Removes the last run's reports, which a crash would otherwise leave to be counted again."""
    for report in [*build.glob(MESON_LOGS), *meson_reports(build).values()]:
        if report is not None:
            report.unlink(missing_ok=True)


def add_meson_run(tally: Tally, build: Path) -> None:
    log = next(build.glob(MESON_LOGS), None)
    if log is None:
        return
    reports = meson_reports(build)
    for line in log.read_text().splitlines():
        run = json.loads(line)
        # The log puts the project and suites before the name, in a form that varies by release.
        name = max((name for name in reports if run["name"].endswith(name)), key=len)
        if run["result"] == "SKIP":
            tally.skipped.append(f"{name}: {run['stdout'].strip() or 'no reason given'}")
        elif run["result"] in ("OK", "EXPECTEDFAIL"):
            tally.add_program(name, reports[name], None)
        else:
            failure = f"{run['result']}, exit status {run['returncode']}"
            tally.add_program(name, reports[name], failure)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["clear", "meson", "junit"])
    parser.add_argument("path", type=Path, help="a Meson build folder, or a JUnit file")
    parser.add_argument("--status", type=int, default=0, help="the test runner's exit status")
    arguments = parser.parse_args()

    if arguments.action == "clear":
        clear(arguments.path)
        return 0
    tally = Tally()
    if arguments.action == "meson":
        add_meson_run(tally, arguments.path)
    else:
        tally.add_report(arguments.path)
    return tally.conclude(arguments.status)


if __name__ == "__main__":
    sys.exit(main())
