"""What the stand-ins for GitLab and GitHub share.

They read generated files, and run the jobs' scripts in bash. Where a script calls ci-lib, the real command runs in this
process, and talks to the stand-in's API on loopback. Only `ci-lib run` is replaced: it writes a journal at once.
"""

from __future__ import annotations

import contextlib
import http.server
import itertools
import json
import os
import shutil
import socket
import subprocess
import textwrap
import threading
import urllib.parse
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

from ci_lib.cli import main
from ci_lib.cli.parser import parse
from ci_lib.host.results import read_durations
from ci_lib.model.passes import PASSES, Pass, Passes
from ci_lib.selection import store
from tests.reports.nights import failed, passed, write_job

TESTS = ("t.py::test_a", "t.py::test_b")
PROJECT_ID, FORK_ID = 7, 8
# It stands for the Python that jobs install ci-lib with. With $REAL_PYTHON, ci-lib itself runs in a process of its own.
_PYTHON = """\
#!/bin/bash
case $3 in
  venv) mkdir -p "$4/bin" && ln -s "$0" "$4/bin/python" ;;
  pip) read -r source || true ;;
  ci_lib)
    [ -z "$REAL_PYTHON" ] || exec "$REAL_PYTHON" "$@"
    shift 3; printf '%s\\0' "$@" >&"$CALLS"; echo >&"$CALLS"
    read -r code <&"$CALLS"; exit "$code" ;;
esac
"""


@dataclass
class Run:
    """A pipeline on GitLab, or a run of a workflow on GitHub."""

    id: int
    event: str  # push, schedule, merge_request or merge_group
    branch: str  # of a merge request: the one that it comes from
    is_fork: bool = False
    labels: tuple = ()
    failing: set = field(default_factory=set)  # the tests that fail from now on
    skipping: set = field(
        default_factory=set
    )  # those that write no result, as when `affected` leaves them out
    attempt: int = 1
    results: dict = field(default_factory=dict)  # by job: success, failure or skipped
    artifacts: dict = field(default_factory=dict)  # the files of each, by their names
    inputs: list = field(
        default_factory=list
    )  # for each shard: the durations and the passes that it was given
    report: dict = field(default_factory=dict)
    history: Path | None = None  # as its report left it


@dataclass
class Upload:
    """A file in the service's durable storage."""

    id: int
    name: str
    run: Run
    content: bytes
    file_name: str = ""


class Service:
    def __init__(self, folder, pipeline):
        self.folder, self.checkout = folder, folder / "checkout"
        self.variables, self.secrets = {}, {}
        self.cache, self.uploads, self.requests = {}, [], []
        self.outage = 0  # the status with which the API refuses everything
        self.ids = itertools.count(100)
        self._late = None
        for name in (".git", "pipelines", "tests"):
            (self.checkout / name).mkdir(parents=True)
        (self.checkout / "pipelines/ci.yml").write_text(textwrap.dedent(pipeline))
        (folder / "python").write_text(_PYTHON)
        (folder / "python").chmod(0o755)
        self._server = http.server.HTTPServer(("127.0.0.1", 0), _Api)
        self._server.service = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def start(self, event="schedule", branch="main", **more):
        """Run every job but the last."""
        run = Run(next(self.ids), event, branch, **more)
        self.play(run, lambda name: not self.is_last(name))
        return run

    def finish(self, run):
        self.play(run, self.is_last)
        return run

    def run(self, *arguments, **more):
        return self.finish(self.start(*arguments, **more))

    def finish_together(self, *runs):
        """Each last job reads the cache and the storage before any of the others has written."""
        before, after, self._late = dict(self.cache), dict(self.cache), []
        for run in runs:
            self.cache = dict(before)
            self.finish(run)
            after.update(item for item in self.cache.items() if before.get(item[0]) != item[1])
        self.cache, self.uploads, self._late = after, [*self.uploads, *self._late], None

    def retry(self, run, last_too=True):
        """Run the failed jobs again."""
        run.attempt += 1
        again = {name for name, result in run.results.items() if result == "failure"}
        self.play(run, lambda name: last_too if self.is_last(name) else name in again)
        return run

    def upload(self, name, run, content, file_name=""):
        (self.uploads if self._late is None else self._late).append(
            Upload(next(self.ids), name, run, content, file_name)
        )

    def new_workspace(self):
        workspace = self.folder / f"job{next(self.ids)}"
        shutil.copytree(self.checkout, workspace)
        return workspace

    def machine_variables(self):
        return {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
            "CI_LIB_PYTHON": str(self.folder / "python"),
        }

    def bash(self, script, workspace, env, run):
        """Return the script's exit code."""
        ours, theirs = socket.socketpair()
        with ours, ours.makefile("r") as calls:
            with theirs:
                shell = subprocess.Popen(
                    ["bash", "-eo", "pipefail", "-c", script],
                    cwd=workspace,
                    stdin=subprocess.DEVNULL,
                    env={**env, "CALLS": str(theirs.fileno())},
                    pass_fds=[theirs.fileno()],
                )
            for call in calls:
                with in_job(workspace, env):
                    ours.sendall(b"%d\n" % _ci_lib(call.split("\0")[:-1], run))
        return shell.wait()


@contextlib.contextmanager
def in_job(workspace, env):
    earlier = os.getcwd()
    os.chdir(workspace)
    try:
        with mock.patch.dict(os.environ, env, clear=True):
            yield
    finally:
        os.chdir(earlier)


def _ci_lib(words, run):
    if words[0] == "run":
        return _run_suite(parse(words), run)
    if words[0] == "build":
        return 0
    code = main(words)
    if words[0] == "report":
        run.report = json.loads(Path("ci-report/report.json").read_text())
        run.history = Path("ci-report/history.sqlite").absolute()
    return code


def _run_suite(args, run):
    index, count = args.shard or (1, 1)
    own = TESTS[index - 1 :: count]
    verdicts = [
        failed(test) if test in run.failing else passed(test, 0 if test in run.skipping else 5)
        for test in own
    ]
    axes = {"device": args.cell[0]} if args.cell else None
    elsewhere = [test for test in TESTS if test not in own]
    folder = write_job(
        Path("ci-results"), verdicts, axes, str(run.id), args.name, args.shard, elsewhere, commit=f"c{run.id}"
    )
    durations = read_durations(Path(args.durations)).get(args.name, {}) if args.durations else {}
    record = store.read(Path(args.passes), (args.name, "")) if args.passes else Passes()
    run.inputs.append((durations, {earlier.run for earlier in record.passes}))
    if args.affected or args.audit_affected:
        record_pass(folder / PASSES, args.name, str(run.id))
        store.add(folder / PASSES, (args.name, ""), Passes(failures=dict.fromkeys(run.failing, 2.0)))
    return int(not run.failing.isdisjoint(own))


def record_pass(path, suite, run):
    store.add(path, (suite, ""), Passes((Pass(f"batch {run}", run, 1.0, (), 1.0, "", (), ()),)))


def files_at(workspace, paths):
    found = (file for path in paths for file in (workspace / path, *(workspace / path).rglob("*")))
    return {str(file.relative_to(workspace)): file.read_bytes() for file in found if file.is_file()}


def put_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


class _Api(http.server.BaseHTTPRequestHandler):
    """A download is redirected to object storage, which refuses a request that brings the job's token along."""

    def answer(self):
        service, address = self.server.service, urllib.parse.urlsplit(self.path)
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        token = self.headers["JOB-TOKEN"] or self.headers["Authorization"]
        service.requests.append((self.command, address.path))
        if address.path.startswith("/objects/"):
            [upload] = (upload for upload in service.uploads if address.path == f"/objects/{upload.id}")
            status, content = (400, b"") if token else (200, upload.content)
        elif service.outage:
            status, content = service.outage, b""
        else:
            query = dict(urllib.parse.parse_qsl(address.query))
            status, content = service.api(self.command, address.path, query, token, body)
        self.send_response(status)
        if isinstance(content, Upload):
            self.send_header("Location", f"/objects/{content.id}")
            content = b""
        self.end_headers()
        self.wfile.write(content if isinstance(content, bytes) else json.dumps(content).encode())

    do_GET = do_PUT = do_DELETE = answer

    def log_message(self, *_):
        pass
