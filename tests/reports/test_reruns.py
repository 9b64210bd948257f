"""No sequence of retries, reruns, shards and merges is green unless each test's last failure was followed by a pass."""

import itertools
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci_lib.host import reporting
from ci_lib.model.events import EVENTS, FORMAT, JOURNAL, Collected, JobFinished, JobStarted
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.suite import Shard
from tests.reports.nights import failed, passed, skipped, write_job

TESTS = ("a/test_a.py::one", "a/test_a.py::Two::it[x]", "b/test_b.py::three")
MAKERS = {"F": failed, "P": passed, "S": skipped, "X": lambda test: Verdict(test, Outcome.XFAILED)}


@dataclass(frozen=True)
class Command:
    attempts: dict  # by test, as letters
    choice: str = "all"
    shard: tuple = ()


@st.composite
def commands(draw):
    choice = draw(st.sampled_from(["all", "all", "only", "filter", "paths", "shard"]))
    some = draw(st.lists(st.sampled_from(TESTS), unique=True))
    shard = draw(st.sampled_from([(1, 2), (2, 2), (1, 3)])) if choice == "shard" else ()
    if choice == "paths":
        some = draw(st.sampled_from([TESTS[:2], TESTS[2:]]))
    letters = st.sampled_from(["P", "P", "F", "S", "X", "FP", "FS", "FX"])
    return Command({test: draw(letters) for test in (TESTS if choice == "all" else some)}, choice, shard)


def write(base, number, run, command):
    tests = tuple(command.attempts)
    others = tuple(test for test in TESTS if test not in tests)
    header = JobStarted(FORMAT, run, "unit", number, shard=Shard(*command.shard) if command.shard else None)
    collected = Collected(
        tests,
        others if command.shard else (),
        left_out=others if command.choice in ("only", "filter") else (),
    )
    if command.choice == "only":
        header = replace(header, only=tests)
    if command.choice == "paths":
        header = replace(header, paths=(tests[0][0],))
    verdicts = [
        replace(MAKERS[letter](test), attempt=attempt)
        for test, letters in command.attempts.items()
        for attempt, letter in enumerate(letters, 1)
    ]
    folder = Path(base, run, str(number))
    folder.mkdir(parents=True)
    (folder / JOURNAL).write_bytes(
        b"".join(map(EVENTS.encode, [header, collected, *verdicts, JobFinished(1)]))
    )


def reported(history, runs):
    with tempfile.TemporaryDirectory() as base:
        for number, (run, command) in enumerate(zip(runs, history)):
            write(base, number, str(run), command)
        report, documents = reporting.gather([Path(base)], None, None, strict=False)
        return report.exit_code, any(b"<failure" in document for document in documents)


def has_open_failure(history):
    told = ("".join(command.attempts.get(test, "") for command in history) for test in TESTS)
    return any(letters.rfind("F") > letters.rfind("P") for letters in told)


@settings(max_examples=200)
@given(st.lists(commands(), min_size=1, max_size=5))
def test_within_one_run(history):
    code, has_failure = reported(history, itertools.repeat(1))
    assert code not in (0, 5) or not has_open_failure(history)
    if not any(command.shard for command in history):  # missing shards are errors of their own
        assert (code == 1) == has_failure == has_open_failure(history)


@given(
    st.lists(commands().filter(lambda one: not one.shard and len(one.attempts) < len(TESTS)), max_size=4),
    st.data(),
)
def test_after_a_whole_run(parts, data):
    history = [data.draw(commands().filter(lambda one: one.choice == "all")), *parts]
    code, has_failure = reported(history, itertools.count())
    assert (code == 1) == has_failure == has_open_failure(history)


@pytest.mark.parametrize(
    ("later", "commit", "code"),
    [
        ([skipped(TESTS[0])], "same", 1),
        ([skipped("a/test_a.py")], "same", 1),
        ([skipped(TESTS[0])], "other", 0),
        ([passed(TESTS[0])], "same", 0),
        ([MAKERS["X"](TESTS[0])], "same", 0),
        ([], "same", 0),
    ],
)
def test_a_skip_on_the_same_commit_replaces_no_failure(tmp_path, later, commit, code):
    write_job(tmp_path, [failed(TESTS[0]), passed(TESTS[2])], run="1", commit="same")
    for run in ("2", "3"):
        write_job(tmp_path, [*later, passed(TESTS[2])], run=run, commit=commit)
        report, documents = reporting.gather([tmp_path], None, None, strict=False)
        assert (report.exit_code, b"<failure" in b"".join(documents), report.flaky) == (code, bool(code), ())


def test_a_whole_new_run_starts_afresh():
    history = [Command(dict.fromkeys(TESTS, "F")), Command(dict(zip(TESTS, "PSP")))]
    assert [reported(history, runs)[0] for runs in ([1, 2], [1, 1])] == [0, 1]


@pytest.mark.parametrize(
    "line",
    [b"[" * 100_000, b'{"type":"Verdict","test":"a","outcome":"passed","seconds":NaN}'],
    ids=["deep", "NaN"],
)
def test_an_absurd_line_is_a_fault_of_its_job(tmp_path, line):
    with (write_job(tmp_path, [passed("a")]) / JOURNAL).open("ab") as journal:
        journal.write(line + b"\n")
    (tmp_path / "previous.json").write_bytes(line)
    report, _ = reporting.gather([tmp_path], None, tmp_path / "previous.json", strict=False)
    assert (report.exit_code, report.has_previous) == (3, False)
