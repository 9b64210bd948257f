"""Write journals as a night's jobs would leave them."""

import contextlib
import itertools
import json
import shutil

from ci_lib.host.results import new_job_folder
from ci_lib.model.events import EVENTS, FORMAT, JOURNAL, Collected, Described, JobFinished, JobStarted
from ci_lib.model.results.records import Fate, Outcome, RankResult, Verdict
from ci_lib.model.suite import Shard
from ci_lib.pipeline.axes import cell_id
from tests.support import missing

_clock = itertools.count(1_790_000_000)


def passed(test, seconds=1.0, **more):
    return Verdict(test, Outcome.PASSED, seconds=seconds, **more)


def skipped(test, reason="needs 16 devices, found 8"):
    return Verdict(test, Outcome.SKIPPED, reason)


def failed(test, message="RuntimeError: boom", output="last words", **more):
    ranks = (
        RankResult(1, Fate.FAILED, message, f"    step()\nE   {message}", output, "logs/rank1.log"),
        RankResult(
            0, Fate.STOPPED, "stopped in all_reduce", "waiting here", "rank 0 spoke", "logs/rank0.log"
        ),
    )
    return Verdict(test, Outcome.FAILED, f"rank 1: {message}", 2.0, ranks, **more)


def timed(test, seconds, baseline):
    return passed(test, properties={"timing:1 MiB": json.dumps({"seconds": seconds, "baseline": baseline})})


def write_job(
    base,
    verdicts,
    axes=None,
    run="1",
    suite="unit",
    shard=None,
    elsewhere=(),
    is_finished=True,
    day=0,
    **header,
):
    cell = cell_id(axes) if axes else ""
    rerun = (
        "ci-lib",
        "run",
        suite,
        *(("--matrix", "all", "--cell", cell) if cell else ()),
        "--only",
        "{test}",
    )
    started = next(_clock) + 86400 * day
    events = [
        JobStarted(
            FORMAT, run, suite, started, cell, axes or {}, shard and Shard(*shard), 1, rerun, **header
        ),
        Described("gloo"),
        Collected(tuple(verdict.test for verdict in verdicts), tuple(elsewhere)),
        *verdicts,
    ]
    if is_finished:
        events.append(JobFinished(3.0))
    folder = new_job_folder(base, run, f"{suite}-{cell}-{shard[0] if shard else ''}")
    (folder / JOURNAL).write_bytes(b"".join(map(EVENTS.encode, events)))
    return folder


@contextlib.contextmanager
def chromium():
    """Start a Chromium that can reach no host."""
    program = shutil.which("chromium") or missing("Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND"]
        with contextlib.closing(
            playwright.chromium.launch(executable_path=program, args=offline)
        ) as launched:
            yield launched
