import random

import pytest

from ci_lib.host.bisect.rules import FAILED, PASSED, SET_ASIDE, Answer, Trial, next_step


def search(count, first_bad, rate, chooser, broken=()):
    """The answer, and the number of trials."""
    trials, step = [], count - 1
    while not isinstance(step, Answer):
        is_failure = step >= first_bad and chooser.random() < rate
        trials.append(Trial(step, SET_ASIDE if step in broken else FAILED if is_failure else PASSED))
        if any(trial.outcome == FAILED for trial in trials):
            step = next_step(count, trials) if any(trial.index == 0 for trial in trials) else 0
    return step, len(trials)


@pytest.mark.parametrize(("rate", "least_right", "most_trials"), [(1, 300, 17), (0.3, 285, 63)])
def test_of_300_searches_among_64_commits(rate, least_right, most_trials):
    chooser, right, trials = random.Random(1), 0, 0
    for _ in range(300):
        first_bad = chooser.randrange(1, 65)
        answer, used = search(65, first_bad, rate, chooser)
        right, trials = right + (list(answer.suspects) == [first_bad]), trials + used
    print(f"rate {rate}: {right} right, {trials / 300:.1f} trials")
    assert right >= least_right
    assert trials / 300 <= most_trials


def test_commits_that_were_set_aside_stay_suspects():
    assert search(10, 5, 1, random.Random(1), broken=(4, 5))[0].suspects == range(4, 7)
    assert search(10, 7, 1, random.Random(1), broken=(4, 5))[0].suspects == range(7, 8)


def test_a_fault_that_is_older_than_the_good_end_is_not_blamed_on_a_commit():
    answers = [search(10, 0, 0.5, random.Random(seed))[0] for seed in range(40)]
    assert sum(answer.suspects == range(1) for answer in answers) >= 38
