"""How planning and reporting grow: `python benchmarks/report_scale.py`. Exits 1 if a bound is missed.

Times are of whole commands. With Chromium and playwright, the page is opened and filtered too.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from ci_lib.model.events import EVENTS, FORMAT, JOURNAL, Collected, JobFinished, JobStarted, Started
from ci_lib.model.results.records import Fate, Outcome, RankResult, Verdict

TESTS = 2000


def measure(folder, *words):
    """Seconds, seconds of processor time, and peak megabytes."""
    started = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "ci_lib", *words], cwd=folder, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    assert process.returncode in (0, 1)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def plan(folder, jobs):
    axes = f"{{device: [A2, A3], cann: [8.5.0, 9.0.0], torch: 2.9.0, N: {list(range(jobs // 40))}}}"
    suites = ", ".join(f"s{number}: {{command: 'true'}}" for number in range(10))
    steps = ", ".join(f"{{suite: s{number}, matrix: m}}" for number in range(10))
    (folder / "ci.yml").write_text(
        f"version: 1\nmatrices: {{m: {{axes: {axes}}}}}\nsuites: {{{suites}}}\n"
        f"workflows: {{nightly: {{stages: {{test: [{steps}]}}}}}}\n"
    )
    return measure(folder, "plan", "nightly", "-f", "ci.yml")


def journal(job):
    """One test in 50 fails, with 3 kB of traceback and output on each of two ranks."""
    tests = [f"tests/ops/test_{number // 40}.py::test_operator[float16-{number}]" for number in range(TESTS)]
    axes = {"cann": f"9.{job % 10}.0", "torch": f"2.{job // 10}.0"}
    yield JobStarted(FORMAT, "night", "ops", time.time(), f"cell{job}", axes)
    yield Collected(tuple(tests))
    for number, test in enumerate(tests):
        yield Started(test)
        if (number + job % 10) % 50:
            yield Verdict(test, Outcome.PASSED, seconds=0.25)
            continue
        message, text = (
            f"RuntimeError: no kernel op{number % 200}",
            f"line of job {job}, test {number}\n" * 60,
        )
        ranks = tuple(RankResult(rank, Fate.FAILED, message, text, f"{rank} {text}") for rank in range(2))
        yield Verdict(test, Outcome.FAILED, f"rank 0: {message}", 1.0, ranks)
    yield JobFinished(600)


def report(folder, jobs):
    for job in range(jobs):
        path = folder / f"results{jobs}/night/{job}" / JOURNAL
        path.parent.mkdir(parents=True)
        path.write_bytes(b"".join(map(EVENTS.encode, journal(job))))
    return measure(folder, "report", f"results{jobs}", "--out", "out", "--previous", "out/report.json")


def drive(path, chromium):
    from playwright.sync_api import sync_playwright

    with (
        sync_playwright() as playwright,
        contextlib.closing(
            playwright.chromium.launch(
                executable_path=chromium, args=["--host-resolver-rules=MAP * ~NOTFOUND"]
            )
        ) as browser,
    ):
        page = browser.new_page()
        for what, action in {
            "open": lambda: page.goto(path.as_uri()),
            "list every test": lambda: page.select_option("[name=show]", "all"),
            "filter": lambda: page.fill("[name=text]", "op150"),
            "show a traceback": lambda: (page.click(".test summary"), page.wait_for_selector("pre")),
        }.items():
            started = time.perf_counter()
            action()
            yield f"{what} {time.perf_counter() - started:.2f} s"


def main():
    is_within = True
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for step, sizes, bound, limit in ((plan, (1000, 10000), 1000, 2), (report, (10, 100), 100, 20)):
            figures = {jobs: step(folder, jobs) for jobs in sizes}
            for jobs, (seconds, processor, megabytes) in figures.items():
                print(
                    f"{step.__name__} {jobs} jobs: {seconds:.2f} s ({processor:.2f} s of CPU), {megabytes:.0f} MB"
                )
            growth = figures[sizes[1]][1] / figures[sizes[0]][1]
            print(f"ten times the jobs: {growth:.1f} times the CPU")
            is_within &= figures[bound][0] < limit and figures[bound][2] < 1024 and growth < 13
        page = folder / "out/report.html"
        print(f"page: {page.stat().st_size / 1e6:.1f} MB")
        if chromium := shutil.which("chromium"):
            print(*drive(page, chromium), sep=", ")
    return 0 if is_within else 1


if __name__ == "__main__":
    sys.exit(main())
