from ci_lib.model.events import Collected, Fault, JobFinished, JobStarted
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results import verdicts
from ci_lib.model.results.records import Fate, Outcome, Phase, RankResult, Verdict
from ci_lib.reports.failure_text import account, outputs

TRACEBACK = (
    'Traceback (most recent call last):\n  File "/p/a.py", line 3, in boom\n    needle()\nValueError: no'
)
CHILD = RankResult(None, Fate.FAILED, "ValueError: no", TRACEBACK, child="rank 1 (pid 9)")


def record(*events):
    job = JobRecord(JobStarted(1, "run", "suite", 0.0))
    for event in (*events, JobFinished(1.0)):
        job.record(event)
    return job


def shown(*ranks):
    verdict = verdicts.failure("t", Outcome.FAILED, ranks)
    return account(verdict, record()) + outputs(verdict)


def test_a_childs_traceback_appears_once():
    printed = RankResult(None, Fate.PASSED, output=f"before\n{TRACEBACK}\nafter")
    assert shown(CHILD, printed).count("needle") == 1
    assert "before\n(the traceback above)\nafter" in shown(CHILD, printed)
    quoting = RankResult(None, Fate.FAILED, "ProcessRaisedException", TRACEBACK.replace("\n", "\nE   "))
    assert shown(quoting, CHILD).count("needle") == 1


def test_ranks_share_a_traceback_only_if_they_raised_the_same():
    def failing(rank, value):
        return RankResult(
            rank, Fate.FAILED, "no", f"rank = {rank}\n>  needle()\nE  no\nE  {value}\n\na.py:3: Error"
        )

    assert shown(failing(0, 7), failing(1, 7)).count("needle") == 1
    assert shown(failing(0, 7), failing(1, 8)).count("needle") == 2


def test_the_counts_add_up_to_the_tests():
    at_exit = verdicts.in_phase(Phase.EXIT, verdicts.failure("a.py (exit)", Outcome.ERROR, [CHILD]))
    retried = [Verdict("b", Outcome.FAILED), Verdict("b", Outcome.PASSED, attempt=2)]
    job = record(Collected(("a", "b")), verdicts.passed("a"), *retried, at_exit, Fault("gone", 3))
    assert job.tally() == "1 passed, 1 flaky; 2 errors outside the tests"
