"""The size of ninety nights' history, of 100 jobs with 2,000 tests, and the time of the last night's report."""

import random
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from ci_lib.cli import main
from ci_lib.host import history
from ci_lib.model.events import EVENTS, FORMAT, JOURNAL, Collected, JobFinished, JobStarted
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.suite import Cell
from ci_lib.reports.nightly.results import Failure, Result

TESTS = [f"tests/test_{number // 20}.py::test_case[{number}]" for number in range(2000)]
chooser = random.Random(1)

with tempfile.TemporaryDirectory() as scratch:
    path = Path(scratch, history.HISTORY)
    with history.FORMAT.writing(path) as database:
        for night in range(89):
            durations = {test: 1 + chooser.random() for test in TESTS}
            result = Result("unit", Cell(""), run=str(night), started=night * 86400, durations=durations)
            for cell in range(100):  # each with five failures of its own
                failures = dict.fromkeys(
                    chooser.sample(TESTS, 5), Failure("", "", "", host="lab", chips=(0, 1))
                )
                marks = {**dict.fromkeys(TESTS, "."), **dict.fromkeys(failures, "F")}
                history.add(database, replace(result, cell=Cell(str(cell)), marks=marks, failures=failures))
    for cell in map(str, range(100)):
        outcomes = (Outcome.FAILED if chooser.random() < 0.0025 else Outcome.PASSED for _ in TESTS)
        verdicts = (Verdict(test, outcome, seconds=1.5) for test, outcome in zip(TESTS, outcomes))
        header = JobStarted(FORMAT, "89", "unit", 89 * 86400, cell, {"N": cell})
        folder = Path(scratch, "89", cell)
        folder.mkdir(parents=True)
        events = (header, Collected(tuple(TESTS)), *verdicts, JobFinished(1))
        (folder / JOURNAL).write_bytes(b"".join(map(EVENTS.encode, events)))
    wall, cpu = time.perf_counter(), time.process_time()
    main(["report", scratch])
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"history {path.stat().st_size / 1e6:.0f} MB; report {wall:.1f} s, of CPU {cpu:.1f} s")
