"""Builds and runs the Meson tests of the suite `rdma`, and counts their cases.

Meson and Python start slowly under emulation. So the tests are listed here, and a shell script runs
their executables: all in one guest, but for the suite `two-hosts`, which gets a pair of guests.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from count_tests import Tally

SOFT_RDMA = Path(__file__).with_name("soft-rdma.sh")
LEAVE_OUT = Path(__file__).with_name("leave-out.sh")
# The tests divide their volumes by this, and multiply their deadlines.
GUEST_SLOWDOWN = 10
# One for each of the guest's cores.
JOBS = 2
# Beyond the tests' own time-outs, for booting on a busy machine.
BOOT_SECONDS = 120
TIMED_OUT = 124
# The first guest of a pair.
SERVER = "10.77.2.1:7400"
# A guest has the devices that every test needs, so this reason for a skip means something broke.
LACKS_DEVICE = re.compile(r"verbs is not available|RDMA (device|port)|Soft-RoCE")

# run RESULT COMMAND...: leaves RESULT.log and RESULT.status, and prints a line.
PRELUDE = f"""\
run() {{
  local result=$1 start=$SECONDS status=0 verdict=OK
  "${{@:2}}" >"$result.log" 2>&1 || status=$?
  echo "$status" >"$result.status"
  [[ $status -eq 0 ]] || verdict=FAIL
  printf '%-32s %-4s %4d s\\n' "${{result##*/}}" "$verdict" $((SECONDS - start))
}}
await_free_core() {{
  while [[ $(jobs -pr | wc -l) -ge {JOBS} ]]; do wait -n; done
}}
"""


@dataclass(frozen=True)
class Test:
    name: str
    command: list[str]
    environment: dict[str, str]
    folder: Path
    seconds: int
    parallel: bool
    gtest: bool
    two_hosts: bool
    targets: list[str]
    results: Path

    def result(self, suffix: str = "") -> Path:
        return self.results / f"{self.name}{suffix}"

    def shell_line(self) -> str:
        settings = [f"{name}={value}" for name, value in self.environment.items()]
        report = [f"--gtest_output=xml:{self.result('.xml')}"] if self.gtest else []
        limit = ["timeout", "--kill-after=10", str(self.seconds)]
        wrapper = [str(LEAVE_OUT)] if self.gtest and os.environ.get("LEFT_OUT") else []
        words = ["env", f"--chdir={self.folder}", *settings, *wrapper, *self.command, *report]
        return shlex.join(["run", str(self.result()), *limit, *words])


def list_tests(build: Path, results: Path, wanted_suite: str) -> list[Test]:
    info = build / "meson-info"
    files = {
        target["id"]: [os.path.relpath(file, build) for file in target["filename"]]
        for target in json.loads((info / "intro-targets.json").read_text())
    }
    tests = []
    for test in json.loads((info / "intro-tests.json").read_text()):
        suites = {suite.partition(":")[2] for suite in test["suite"]}
        if wanted_suite in suites:
            tests.append(
                Test(
                    name=test["name"],
                    command=test["cmd"],
                    environment=test["env"],
                    folder=Path(test["workdir"] or build),
                    seconds=test["timeout"],
                    parallel=test["is_parallel"],
                    gtest=test["protocol"] == "gtest",
                    two_hosts="two-hosts" in suites,
                    targets=[file for target in test["depends"] for file in files[target]],
                    results=results,
                )
            )
    return tests


def narrow(test: Test, pattern: str) -> None:
    """Keeps the cases that match both `pattern` and the filter that the test has already."""
    listing = subprocess.run(
        [*test.command, "--gtest_list_tests"], capture_output=True, text=True, check=True
    )
    suite, cases = "", []
    for line in filter(str.strip, listing.stdout.splitlines()):
        if not line.startswith(" "):
            suite = line.split()[0]
        elif re.search(pattern, suite + line.split()[0]):
            cases.append(suite + line.split()[0])
    test.command.append(f"--gtest_filter={':'.join(cases) or '-*'}")


def script_for(tests: list[Test]) -> str:
    together = [f"await_free_core; {test.shell_line()} &" for test in tests if test.parallel]
    alone = [test.shell_line() for test in tests if not test.parallel]
    return "\n".join([PRELUDE, *together, "wait", *alone, ""])


def script_for_pair(tests: list[Test], build: Path) -> str:
    """The first guest serves until the second has run the tests, and must then exit cleanly."""
    return f"""\
cd "$SOFT_RDMA_COMMON"
if [[ $SOFT_RDMA_GUEST == 1 ]]; then
  {shlex.quote(str(build / "perf/tensorwire"))} serve --listen {SERVER} >listening &
  until [[ -e finished ]] || ! kill -0 $!; do sleep 0.5; done
  kill $!
  wait $!
  exit
fi
until [[ -s listening ]]; do sleep 0.5; done
export TENSORWIRE_TEST_SERVER={SERVER}
{script_for(tests)}
touch finished
"""


def run_script(script: Path, text: str, launcher: list[str]) -> int:
    script.write_text(text)
    return subprocess.run([*launcher, "bash", str(script)], cwd=script.parent).returncode


def run_in_guests(tests: list[Test], build: Path, results: Path) -> int:
    os.environ.setdefault("TENSORWIRE_TEST_SLOWDOWN", str(GUEST_SLOWDOWN))

    def launcher(group: list[Test]) -> list[str]:
        return [str(SOFT_RDMA), "--timeout", str(BOOT_SECONDS + sum(t.seconds for t in group))]

    status = 0
    if group := [test for test in tests if not test.two_hosts]:
        status = run_script(results / "guest.sh", script_for(group), launcher(group))
    if group := [test for test in tests if test.two_hosts]:
        text = script_for_pair(group, build)
        status = run_script(results / "pair.sh", text, [*launcher(group), "--pair"]) or status
    return status


def add_result(tally: Tally, test: Test) -> None:
    failure: str | None
    if not test.result(".status").exists():
        failure = "did not end" if test.result(".log").exists() else "did not start"
    elif (status := int(test.result(".status").read_text())) == TIMED_OUT:
        failure = f"stopped after {test.seconds} s"
    else:
        failure = f"exit status {status}" if status else None
    tally.add_program(test.name, test.result(".xml") if test.gtest else None, failure)
    if failure and test.result(".log").exists():
        print(f"--- {test.result('.log')}, less the cases that passed")
        log = test.result(".log").read_text(errors="replace")
        print(re.sub(r"(?m)^\[ RUN +\] .*\n\[ +OK \] .*\n", "", log))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("place", choices=["host", "guest"], help="where the devices are")
    parser.add_argument("build", type=Path, help="a Meson build folder")
    parser.add_argument("names", nargs="*", help="only the Meson tests whose names start so")
    parser.add_argument("--filter", metavar="PATTERN", help="only the cases that match this regex")
    arguments = parser.parse_intermixed_args()
    build = arguments.build.resolve()
    results = build / "rdma-results"
    shutil.rmtree(results, ignore_errors=True)
    results.mkdir()

    tally = Tally()
    if status := subprocess.run(["ninja", "-C", build, "build.ninja"]).returncode:
        return tally.conclude(status)
    known = list_tests(build, results, "rdma")
    tests = [test for test in known if test.name.startswith(tuple(arguments.names) or "")]
    if not tests:
        parser.error(f"no test has that name; choose from: {' '.join(t.name for t in known)}")
    targets = sorted({target for test in tests for target in test.targets})
    if status := subprocess.run(["ninja", "-C", build, *targets]).returncode:
        return tally.conclude(status)
    for test in tests:
        if arguments.filter and test.gtest:
            narrow(test, arguments.filter)

    if arguments.place == "host":
        status = run_script(results / "host.sh", script_for(tests), [])
    else:
        status = run_in_guests(tests, build, results)
    for test in tests:
        add_result(tally, test)
    if arguments.place == "guest":
        tally.failed += [f"{skip} (skipped)" for skip in tally.skipped if LACKS_DEVICE.search(skip)]
        tally.skipped = [skip for skip in tally.skipped if not LACKS_DEVICE.search(skip)]
    return tally.conclude(status)


if __name__ == "__main__":
    sys.exit(main())
