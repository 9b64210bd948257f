"""The program on each node of a submitted job. It gets all that it needs from its standard input.

Node 0 answers with the job's events, and then with its results. A node stops when its input ends.
"""

from __future__ import annotations

import base64
import contextlib
import functools
import os
import select
import sys
import tarfile
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ci_lib.containers import archives
from ci_lib.execution import local, redaction
from ci_lib.execution.cancellation import Cancellation, Cancelled
from ci_lib.host import provenance
from ci_lib.linux import artifacts, baselines, liveness, project_copy
from ci_lib.model.codec import Codec, replacing_folder
from ci_lib.model.errors import CiLibError, Exit, InfrastructureError, UsageError
from ci_lib.model.events import EVENTS, Event, Fault, fault_of
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.pipeline import HostedSuite
from ci_lib.nodes import facts, identity
from ci_lib.nodes.first_node import FirstNode
from ci_lib.nodes.identity import NodeHints, NodeIdentity
from ci_lib.nodes.link import in_background
from ci_lib.nodes.messages import KeptFiles
from ci_lib.nodes.other_node import follow
from ci_lib.supervisor import environment

PROJECT = "project"  # within the archive, beside this package
NAME_MARK = b"@"  # begins a line with Slurm's name for node 0. The submitter answers with its address.
RESULTS_MARK = b"#"  # begins each line of the results' archive. One with nothing after it is the last.
SILENCE_SECONDS = 300  # of the submitter, which sends a line every few seconds
_NODE_WAIT = 300.0  # the cluster has started them all, but their copies may take a while

# It unpacks the archive that comes first. Its argument is how long to wait for that.
BOOT = """\
import os, select, shutil, signal, sys, tarfile, tempfile
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))  # a pod's first process would ignore it
select.select([0], [], [], float(sys.argv[1]))[0] or sys.exit("ci-lib: nobody has come for this job")
folder, stream = tempfile.mkdtemp(prefix="ci-lib-node-"), sys.stdin.buffer
try:
    left = int(stream.readline())
    with tempfile.TemporaryFile() as file:
        while left:
            left -= file.write(stream.read(min(left, 1 << 20)) or sys.exit("ci-lib: the job was cancelled"))
        file.seek(0)
        tarfile.TarFile.extraction_filter = staticmethod(lambda entry, _: entry)
        tarfile.open(fileobj=file).extractall(folder)
    sys.path[:1] = [folder]
    from ci_lib.nodes.clusters.node_program import main
    main(folder)
finally:
    shutil.rmtree(folder, ignore_errors=True)
"""


@dataclass(frozen=True)
class Submission:
    spec: JobSpec  # with the submitter's paths
    hosted: HostedSuite
    token: str
    port: int
    address: str = ""  # of node 0. Under Slurm it is not known yet.
    env: dict[str, str] = field(default_factory=dict)


SUBMISSIONS: Codec[Submission] = Codec(Submission)
_CANCELLED = Fault("the job was cancelled", Exit.INFRASTRUCTURE)


def main(folder: str) -> None:
    submission, stop = SUBMISSIONS.decode(sys.stdin.buffer.readline()), Cancellation()
    for name in ("MASTER_ADDR", "MASTER_PORT", identity.TOKEN_VARIABLE):  # those are the submitter's
        os.environ.pop(name, None)
    os.environ.update(submission.env)
    root, results = Path(folder, PROJECT), Path(folder, "results")
    results.mkdir()
    if root.exists():
        os.environ.update(
            {baselines.COPY_VARIABLE: str(root), baselines.LOG_VARIABLE: str(results / baselines.LOG)}
        )
    spec = replace(
        submission.spec, root=str(root) if root.exists() else submission.spec.root, results=str(results)
    )
    try:
        this_node = identity.identify(
            NodeHints(spec.suite.nodes, None, submission.address or _ask_for_address(), submission.port),
            os.environ,
        )
        assert this_node
        in_background(functools.partial(_stop_with_input, stop))
        (_follow if this_node.index else _lead)(submission, spec, this_node, stop)
    except CiLibError as error:
        sys.exit(f"{identity.host_name()}: {error}")


def _ask_for_address() -> str:
    """The submitter looks it up, since a node's container may have no scontrol."""
    if os.environ.get("SLURM_NODEID") == "0":
        _write(NAME_MARK + f"{identity.host_name()}\n".encode())
    for line in sys.stdin.buffer:
        if line.strip():
            return line.decode().strip()
    raise InfrastructureError(_CANCELLED.message)


def _run(hosted: HostedSuite, spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
    if not os.path.isdir(spec.root):
        raise UsageError(
            f"{identity.host_name()} has no folder {spec.root}. Give the cluster `copy_project: true`, "
            "or run from a folder that its nodes share."
        )
    # Secrets are taken out before anything leaves this node, since a pod's output is kept in its log.
    run = functools.partial(
        local.set_up_and_run, sys.executable, None, hosted, "", after_setup=_stamp(spec).touch
    )
    yield from redaction.run_redacted(environment.secrets(spec.suite), run, spec, stop)


def _facts(spec: JobSpec) -> dict[str, str]:
    return facts.of_installation(spec.suite.nodes, provenance.commit_of(Path(spec.root)))


def _stamp(spec: JobSpec) -> Path:
    return Path(spec.results).with_name("tests-began")


def _keep_written(submission: Submission, spec: JobSpec, patterns: Sequence[str]) -> None:
    if spec.root == submission.spec.root:  # a shared folder, where files stay
        artifacts.pack(spec.root, spec.results, patterns)
    else:
        project_copy.keep_written(spec.root, spec.results, str(_stamp(spec)), patterns)


def _follow(submission: Submission, spec: JobSpec, this_node: NodeIdentity, stop: Cancellation) -> None:
    def kept_files() -> Iterator[KeptFiles]:
        _keep_written(submission, spec, ())
        if any(path.is_file() and path.stat().st_size for path in Path(spec.results).rglob("*")):
            yield from (KeptFiles(part.decode()) for part in _packed(spec.results))

    goodbye = follow(
        this_node,
        submission.token,
        _facts(spec),
        _NODE_WAIT,
        lambda _, nodes: _run(submission.hosted, replace(spec, nodes=nodes), stop),
        stop,
        kept_files,
    )
    if goodbye.message and stop.fault != _CANCELLED:
        print(f"node {this_node.index}: {goodbye.message}", file=sys.stderr)


def _lead(submission: Submission, spec: JobSpec, this_node: NodeIdentity, stop: Cancellation) -> None:
    def keep(index: int, part: KeptFiles) -> None:
        with Path(spec.results, f"node{index}.tar.gz").open("ab") as archive:
            archive.write(base64.b64decode(part.base64))

    first = FirstNode(this_node, submission.token, _facts(spec), _NODE_WAIT, keep)
    to_theirs = [
        replacing_folder(spec.results, submission.spec.results),
        replacing_folder(spec.root, submission.spec.root),
    ]

    def report(event: Event) -> None:
        if isinstance(event, Fault) and event.exit_code > 128:  # which would pass for the user's own Ctrl-C
            event = Fault(
                f"the cluster has ended the job: node 0 was {event.message}", Exit.INFRASTRUCTURE, True
            )
        _write(to_theirs[1](to_theirs[0](EVENTS.encode(event))))

    _write(b"\n")
    liveness.start_beating()
    with stop.on_signals():
        try:
            for event in first.lead(functools.partial(_run, submission.hosted), spec, stop):
                report(event)
        except CiLibError as error:
            report(fault_of(error))
        except Cancelled:
            pass
        with stop.handled_by(lambda _: None):
            if stop.fault and stop.fault != _CANCELLED:
                report(stop.fault)
            first.close(Exit.PASSED)
            _keep_written(submission, spec, submission.hosted.artifacts)
            for problem in _unpack_others(Path(spec.results)):
                report(problem)
            for part in _packed(spec.results):
                _write(RESULTS_MARK + part + b"\n")
            _write(RESULTS_MARK + b"\n")


def _unpack_others(results: Path) -> Iterator[Fault]:
    for archive in sorted(results.glob("node*.tar.gz")):
        node = archive.name.partition(".")[0]
        try:
            with archive.open("rb") as file:
                archives.unpack(file, results / node)
        except (tarfile.TarError, EOFError):
            text = f"not all files of {node} arrived in time. Raise CI_LIB_ANSWER_TIMEOUT, or write fewer."
            yield Fault(text, Exit.INFRASTRUCTURE)
        archive.unlink()


def _packed(results: str) -> Iterator[bytes]:
    """Yield an archive of the folder, in parts of base64."""
    with tempfile.TemporaryFile() as file:
        with tarfile.open(fileobj=file, mode="w:gz", compresslevel=1) as archive:
            archive.add(results, "results")
        file.seek(0)
        while chunk := file.read(48_000):
            yield base64.b64encode(chunk)


def _write(line: bytes) -> None:
    with liveness.writing, contextlib.suppress(BrokenPipeError):
        while line:
            line = line[os.write(1, line) :]


def _stop_with_input(stop: Cancellation) -> None:
    while select.select([0], [], [], SILENCE_SECONDS)[0] and os.read(0, 4096):
        pass
    while not stop.fault:  # until the main thread listens
        stop.request_from_thread(_CANCELLED)
        time.sleep(0.1)
