"""Which changes start a round, and what comes first in it."""

import pytest

from ci_lib.model.batches import Case, Style
from ci_lib.model.job_spec import JobSpec, Watch
from ci_lib.model.suite import Suite
from ci_lib.supervisor.rules import failures_first, scheduling
from ci_lib.supervisor.rules.scheduling import Capacity
from ci_lib.watch_mode.rules import Change, Round, Saves

SECOND = 1_000_000_000
OLD = f"{SECOND} 1 1"


def state(seconds):
    return f"{int(seconds * SECOND)} 1 1"


def end_round(saves, number, **facts):
    """Round 1 lasts from second 10 to 15, round 2 from 20 to 25, and so on."""
    saves.end_round(Round(10 * number * SECOND, (10 * number + 5) * SECOND, **facts))


@pytest.mark.parametrize(
    ("change", "facts", "is_save"),
    [
        (Change("/p/a.py", state(12)), {"read": {"/p/a.py": [OLD]}}, True),
        (Change("/p/a.py", state(12)), {"read": {"/p/a.py": [OLD, state(12)]}}, True),
        (Change("/p/a.py", state(12)), {"read": {"/p/a.py": [state(12)]}}, False),
        (Change("/p/test_new.py", state(12)), {}, True),
        (Change("/p/made.py", state(12)), {"written": ["/p/made.py"]}, False),
        (Change("/p/new/made.py", state(12)), {"written": ["/p/new"]}, False),
        (Change("/p/newer/a.py", state(12)), {"written": ["/p/new"]}, True),
        (Change("/p/a.json", state(12)), {"read": {"/p/a.json": [OLD]}}, True),
        (Change("/p/count", state(12)), {"read": {"/p/count": [OLD]}, "written": ["/p/count"]}, False),
        (Change("/p/model.pt", state(12)), {}, False),
        (Change("/p/model.pt", state(12)), {"read": {"/p/model.pt": [state(11)]}}, False),
        (Change("/p/model.pt", state(15.1)), {}, True),
        (Change("/p/a.py", ""), {"read": {"/p/a.py": [OLD]}}, True),
        (Change("/p/a.py", ""), {"read": {"/p/a.py": [OLD]}, "written": ["/p/a.py"]}, False),
        (Change("/p/4913", ""), {}, False),
        (Change("/p/.a.py.swp", state(16), is_ignored=True), {}, False),
        (Change("/p/.env", state(16), is_ignored=True), {"read": {"/p/.env": [OLD]}}, True),
    ],
)
def test_a_change_at_the_end_of_the_first_round(change, facts, is_save):
    saves = Saves(["/p/a.py", "/p/a.json", "/p/model.pt"])
    end_round(saves, 1, **facts)
    assert saves.decide([change]).saved == ((change.path,) if is_save else ())


def rounds_started(path, most=6, existing=(), is_read=False, **facts):
    """Count the rounds in a row that follow if the file changes in each, and no write is recorded."""
    saves, before = Saves(existing), OLD
    for number in range(1, most + 1):
        end_round(saves, number, read={path: [before]} if is_read else {}, **facts)
        before = state(10 * number + 2)
        if not saves.decide([Change(path, before)]).saved:
            return number - 1
    return most


def test_an_unseen_writer_cannot_keep_the_rounds_going():
    assert rounds_started("/p/log", existing=["/p/log"]) == 0
    assert rounds_started("/p/resume.pt", is_read=True) == 2
    assert rounds_started("/p/made.py", ran_programs=True) == 2


def test_source_may_be_saved_in_every_round():
    assert rounds_started("/p/a.py", is_read=True) == 6


def test_a_file_that_only_native_code_reads_counts_once_a_round_has_left_it_alone():
    saves = Saves(["/p/kernel.cpp"])
    end_round(saves, 1)
    end_round(saves, 2)
    assert saves.decide([Change("/p/kernel.cpp", state(22))]).saved


def test_an_output_may_grow_for_a_moment_after_the_round():
    saves = Saves([])
    end_round(saves, 1)
    assert [bool(saves.decide([Change("/p/tee.log", state(at))]).saved) for at in (12, 15.5, 17)] == [
        False,
        False,
        True,
    ]


def test_a_folder_that_is_moved_in_counts_though_its_files_are_old():
    saves = Saves([])
    end_round(saves, 1)
    saves.decide([])
    assert saves.decide([Change("/p/data/a.txt", OLD)]).saved


def batch(*tests, style=Style.FILE):
    return tuple(Case(test, test.partition("::")[0], style, 1, 0, (), 10.0, 0) for test in tests)


def started(batches, watch):
    capacity = Capacity(cores=4)
    queue = [scheduling.queued(each, 9 - number, capacity, 1, False) for number, each in enumerate(batches)]
    return [entry.batch[0].id for entry in failures_first.in_order(queue, capacity, watch)]


def test_failed_batches_start_first_unless_tests_share_files():
    batches = [
        batch("a::1"),
        batch("m::1", style=Style.FRESH),
        batch("m::2", style=Style.FRESH),
        batch("z::1"),
    ]
    assert started(batches, Watch({"z::1": 0})) == ["z::1", "a::1", "m::1", "m::2"]
    assert started(batches, Watch({"z": 0})) == ["z::1", "a::1", "m::1", "m::2"]
    assert started(batches[1:], Watch({"m::2": 0})) == ["m::2", "m::1", "z::1"]
    assert started(batches, Watch({"z::1": 0}, shares_files=True)) == ["a::1", "m::1", "m::2", "z::1"]


@pytest.mark.parametrize(
    ("watch", "previewed"),
    [
        (None, []),
        (Watch({"a::1": 0.1, "z::1": 0.1}), []),
        (Watch({"a::2": 0.1}), ["a::2"]),
        (Watch({"a::2": 5.5}), ["a::2"]),
        (Watch({"a::2": 30.0}), []),
        (Watch({"z::1": 0.1}, shares_files=True), ["z::1"]),
    ],
)
def test_a_failed_test_that_cannot_move_gets_a_preview(watch, previewed):
    spec = JobSpec(Suite("test"), "/p", "/r", 1, durations={"a::1": 5.0}, watch=watch)
    found = failures_first.previews([batch("a::1", "a::2"), batch("z::1")], spec)
    assert [case.id for each in found for case in each] == previewed
