"""What the framework's tests share."""

import contextlib
import os
import subprocess
import sys
import textwrap
import time
import xml.etree.ElementTree as ET
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import pytest

REPOSITORY = Path(__file__).resolve().parent.parent
PATIENCE = 300  # seconds; reached only when something is wrong
PYTHON = os.environ.get("CI_LIB_TEST_PYTHON", sys.executable)  # under test, for `nox -s compat`


def missing(reason):
    """For a real component that is not installed. CI installs them all, so there it is a failure."""
    if os.environ.get("CI_LIB_COMPLETE"):
        pytest.fail(f"missing: {reason}", pytrace=False)
    pytest.skip(reason)


def wait_until(condition, what="the condition"):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


@dataclass(frozen=True)
class Case:
    outcome: str  # passed, skipped, failure or error
    message: str
    text: str  # all that GitLab would show
    element: ET.Element


def read_junit(path):
    """Cases by name."""
    cases = {}
    for element in ET.parse(path).iter("testcase"):
        result = next((child for child in element if child.tag in ("failure", "error", "skipped")), None)
        outcome, message = ("passed", "") if result is None else (result.tag, result.get("message"))
        assert element.get("name") not in cases, "give the sample tests different names"
        cases[element.get("name")] = Case(outcome, message, "\n".join(element.itertext()), element)
    return cases


@dataclass(frozen=True)
class Ran:
    code: int
    output: str
    junit: Path

    @property
    def cases(self):
        return read_junit(self.junit)

    @property
    def outcomes(self):
        return {name: case.outcome for name, case in self.cases.items()}


def leaks(project, *texts):
    """The files of its commands, with their consoles, whose name or content holds one of the texts."""
    files = [
        *project.scratch.glob("output*"),
        *project.scratch.glob("junit*"),
        *project.folder.glob("ci-*/**/*"),
    ]
    contents = {file: os.fsencode(file) + file.read_bytes() for file in files if file.is_file()}
    return [file for file, content in contents.items() if any(text.encode() in content for text in texts)]


class Project:
    """A user's project in a scratch folder, and real `ci-lib` processes to run in it."""

    def __init__(self, folder):
        self.folder = folder / "project"
        self.scratch = folder / "scratch"  # for sample tests to leave marks in, as $SCRATCH
        self.folder.mkdir()
        self.scratch.mkdir()
        outside = (
            "CI",
            "GITLAB_CI",
            "GITHUB_",
            "RUNNER_NAME",
            "BUILDKIT_",
            "PYTEST_",
            "COV_CORE_",
            "COVERAGE_",
        )
        self.env = {
            name: value
            for name, value in os.environ.items()
            if name.startswith("CI_LIB_") or not name.startswith(outside)
        }
        self.env["SCRATCH"] = str(self.scratch)
        self.env.setdefault("CI_LIB_TEST_TIMER_SCALE", "0.5")  # see ci_lib/model/timers.py
        self._started = []
        self._calls = 0

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def start(self, *args, env=None, under=(), **options):
        """`test` and `run` also get --junit."""
        junit = self.scratch / f"junit{len(self._started)}.xml"
        extra = ["--junit", str(junit)] if args[0] in ("test", "run") and "--junit" not in args else []
        log = self.scratch / f"output{len(self._started)}.log"
        with log.open("wb") as file:
            process = subprocess.Popen(
                [*under, sys.executable, "-m", "ci_lib", args[0], *extra, *map(str, args[1:])],
                cwd=self.folder,
                env={**self.env, **(env or {})},
                **{"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file, **options},
            )
        process.junit, process.log = junit, log
        self._started.append(process)
        return process

    def finish(self, process, patience=PATIENCE):
        code = process.wait(patience)
        output = process.log.read_text(errors="replace")
        print(output)  # shown if the test fails
        return Ran(code, output, process.junit)

    def run(self, *args, **options):
        return self.finish(self.start(*args, **options))

    def call(self, *args, env=None):
        """Like `run`, but the command itself runs in this process. Its supervisors and tests are still real."""
        from ci_lib.cli import main

        # A new process would not remember what an earlier command has found out about the machine.
        for module in [module for name, module in sys.modules.items() if name.startswith("ci_lib.host.")]:
            for cached in (value for value in vars(module).values() if hasattr(value, "cache_clear")):
                cached.cache_clear()
        self._calls += 1
        junit, log = (
            self.scratch / name.format(self._calls) for name in ("junit-call{}.xml", "output-call{}.log")
        )
        extra = ["--junit", str(junit)] if args[0] in ("test", "run") and "--junit" not in args else []
        with (
            pytest.MonkeyPatch.context() as patch,
            mock.patch.dict(os.environ, {**self.env, **(env or {})}, clear=True),
            log.open("w", encoding="utf-8") as file,
        ):
            patch.chdir(self.folder)
            patch.setattr(sys, "stdout", file)
            patch.setattr(sys, "stderr", file)
            try:
                code = main([args[0], *extra, *map(str, args[1:])])
            except SystemExit as error:  # from argparse
                code = error.code
        output = log.read_text(errors="replace")
        print(output)  # shown if the test fails
        return Ran(code, output, junit)

    def run_pytest(self, *args):
        """Plain pytest, in the same folder."""
        junit = self.scratch / "pytest.xml"
        command = [Path(sys.executable).with_name("pytest"), f"--junitxml={junit}", *args]
        done = subprocess.run(
            command,
            cwd=self.folder,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=PATIENCE,
            check=False,
        )
        print(done.stdout, done.stderr)
        return Ran(done.returncode, done.stdout, junit)

    def processes(self):
        """The living processes that came from this project's commands."""
        found = []
        for environ in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"SCRATCH={self.scratch}\0".encode() in environ.read_bytes():
                    found.append(int(environ.parent.name))
        return found

    def close(self):
        for process in self._started:
            process.kill()
            process.wait()
        wait_until(lambda: not self.processes(), "every process to end")
