"""Outcomes of other projects' NPU suites on emulated chips, with each failure under the cause that it was traced to.

Usage: python benchmarks/npu_suites.py FOLDER SUITE [PATH ...]
       python benchmarks/npu_suites.py --tally SUITE JUNIT ...
FOLDER holds a checkout for each table of npu_suites.toml. This Python has torch_npu, ci-lib[emulator] and what the
suites import. PATHs replace the table's. Of several JUnit files, the last that has run a test counts.
It exits with 1 if a failure has no cause in the table.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from xml.etree import ElementTree

import tomllib

NOT_TRACED = "NOT TRACED"


def run(checkout, suite, paths, junit):
    folder = checkout / suite["folder"]
    found = (path.relative_to(folder).as_posix() for glob in suite["paths"] for path in folder.glob(glob))
    paths = paths or sorted(set(found).difference(suite.get("left_out", ())))
    options = ["--emulate", "A2", "--threads", "1", "--junit", str(junit), *suite.get("options", ())]
    subprocess.run(
        [sys.executable, "-m", "ci_lib", "test", *paths, *options],
        cwd=folder,
        env={**os.environ, "PYTHONHASHSEED": "0", **suite.get("env", {})},
        check=False,
    )


def outcomes_in(files):
    """Return the outcome and the message of each test that has run to its end."""
    found = {}
    for case in (case for file in files for case in ElementTree.parse(file).iter("testcase")):
        test = f"{case.get('classname')}::{case.get('name')}"
        marks = [child for child in case if child.tag in ("failure", "error", "skipped")]
        message = marks[0].get("message", "") if marks else ""
        if not marks:
            found[test] = "passed", ""
        elif marks[0].tag == "skipped":
            found[test] = "not emulated" if message.startswith("not emulated") else "skipped", message
        elif case.get("name") == "(job)":
            print(f"a job had an error outside its tests: {message}")
        elif message.startswith(("did not run", "interrupted")):
            found.setdefault(test, ("not run", message))
        else:
            found[test] = "failed", f"{message}\n{''.join(case.itertext())}"
    return found


def cause_of(test, message, causes):
    """The test must still fail as it did when it was traced."""
    for cause in causes:
        for pattern, phrase in cause["tests"].items():
            if fnmatchcase(test, pattern) and phrase in message:
                return cause["cause"]
    return NOT_TRACED


def tally(suite, files):
    found = outcomes_in(files)
    counts = Counter(outcome for outcome, _ in found.values())
    tried = counts["passed"] + counts["not emulated"] + counts["failed"]
    print(", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    print(f"{counts['passed'] / max(tried, 1):.1%} of the {tried} that the suite does not skip have passed")
    causes = {
        test: cause_of(test, message, suite["causes"])
        for test, (outcome, message) in found.items()
        if outcome == "failed"
    }
    gaps = [message for outcome, message in found.values() if outcome == "not emulated"]
    for reason, count in (*Counter(gaps).most_common(), *Counter(causes.values()).most_common()):
        print(f"{count:4}  {reason}")
    untraced = [test for test, cause in causes.items() if cause == NOT_TRACED]
    for test in untraced:
        print(f"{NOT_TRACED}: {test}: {found[test][1].splitlines()[0][:200]}")
    return 1 if untraced or not tried else 0


def main():
    suites = tomllib.loads(Path(__file__).with_suffix(".toml").read_text())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tally", action="store_true")
    if not parser.parse_known_args()[0].tally:
        parser.add_argument("folder", type=Path)
    parser.add_argument("suite", choices=suites)
    parser.add_argument("paths", nargs="*")
    args = parser.parse_args()
    if args.tally:
        return tally(suites[args.suite], args.paths)
    with tempfile.TemporaryDirectory() as folder:
        junit = Path(folder, "junit.xml")
        run(args.folder / args.suite, suites[args.suite], args.paths, junit)
        return tally(suites[args.suite], [junit]) if junit.exists() else 1


if __name__ == "__main__":
    sys.exit(main())
