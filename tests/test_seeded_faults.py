"""The tests of the pure rules must notice a wrong rule, and must need nothing but pytest and Hypothesis."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support import PATIENCE, REPOSITORY

FAULTS = [
    ("supervisor/rules/supervision", "else min(failed_at, now)", "else now"),
    ("supervisor/rules/supervision", "failed_at if is_excused else min", "min"),
    ("judging/joint_verdict", " and result.is_waiting:", ":"),
    ("supervisor/rules/supervision", "len(state.results) == limits.size", "len(state.results) > 0"),
    ("supervisor/rules/supervision", "was_idle and sample.in_collective", "was_idle"),
    ("supervisor/rules/supervision", "seen.result.rank in state.left", "seen.result.rank in state.done"),
    ("children/rules/waits", " or wait.call != answer.call", ""),
    ("children/rules/waits", " or _has_work_gone_on(wait, cpu_ticks, now)", ""),
    ("children/rules/deaths", "-self.ended.code in self.signals", "bool(self.signals)"),
    ("judging/joint_verdict", "if not lost_its_peer(result)]", "]"),
    (
        "judging/joint_verdict",
        "all(result.fate is Fate.FAILED for result in uncovered)",
        "any(result.fate is Fate.FAILED for result in uncovered)",
    ),
    ("supervisor/rules/scheduling", "demand.seconds <= wait or demand.width <= spare", "True"),
    ("supervisor/rules/scheduling", " or any(entry.is_alone for entry, _ in running)", ""),
    ("collectives/rules/stalls", "bool(active or native) or not waits", "not waits"),
    ("collectives/rules/stalls", " and len(rank.streams) == 1", ""),
    ("collectives/rules/matching", "source, destination, call.tag", "source, destination, 0"),
    ("collectives/rules/matching", "self._pair_again(channel, inside.calls)", "pass"),
    ("collectives/rules/findings", "began + seconds < deadline and ", ""),
    ("collectives/rules/comparison", "calls[taker].takes, giver_index", "calls[taker].takes, taker_index"),
    ("races/rules/history", "(is_write or earlier.is_write)", "earlier.is_write"),
    ("races/rules/spans", "one[0] >= other[1] or other[0] >= one[1]", "one[2] != other[2]"),
    ("supervisor/rules/reuse", "after.is_in_step and is_alike", "is_alike"),
    ("supervisor/rules/scoreboard", "verdicts.after(state.retrying.pop(test, None), verdict)", "verdict"),
    ("supervisor/rules/scoreboard", "not self._stop and ", ""),
    ("supervisor/rules/scoreboard", "self._today() <= override.until", "self._today() < override.until"),
    ("supervisor/rules/scoreboard", "state.retrying[case.id] = replace(end.verdict, test=case.id)", "pass"),
    ("supervisor/rules/void_attempts", "if all(words", "if any(words"),
    ("supervisor/rules/rounds", "(has_failed or is_first_round)", "is_first_round"),
    ("supervisor/rules/units", "cases=cold", "cases=unit.cases"),
]
TESTS_OF_RULES = (
    "tests/judging",
    "tests/children",
    "tests/supervisor/rules",
    "tests/collectives/rules",
    "tests/races/rules",
)


def run_tests_of_rules(folder, fault=None):
    for part in ("ci_lib", *TESTS_OF_RULES):
        # Bytecode saves a second each time. Another process may be writing some under a passing name.
        shutil.copytree(REPOSITORY / part, folder / part, ignore=shutil.ignore_patterns("*.pyc.*"))
    tests = TESTS_OF_RULES
    (folder / "torch.py").write_text("raise ImportError")
    profile = (
        "from hypothesis import settings as s; s.register_profile('p', derandomize=True); s.load_profile('p')"
    )
    (folder / "conftest.py").write_text(profile)
    if fault:
        module, right, wrong = fault
        path = folder / "ci_lib" / f"{module}.py"
        assert path.read_text().count(right) == 1
        path.write_text(path.read_text().replace(right, wrong))
        tests = sorted(tests, key=lambda part: not part.startswith(f"tests/{module.partition('/')[0]}"))
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-xq", "--import-mode=importlib", *tests]
    return subprocess.run(command, cwd=folder, env=env, timeout=PATIENCE, check=False).returncode


@pytest.mark.slow
def test_they_pass_without_torch(tmp_path):
    assert run_tests_of_rules(tmp_path) == 0


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault[0])
def test_a_fault_is_caught(tmp_path, fault):
    assert run_tests_of_rules(tmp_path, fault) == 1
