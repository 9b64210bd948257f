"""Whatever edit fails a test in a full run fails it under `--affected` too."""

import functools
import random
import shutil

import pytest

from tests.selection import generated_edits
from tests.selection.generated_edits import SHARED_EDITS
from tests.selection.test_affected import run, that_ran

pytestmark = pytest.mark.slow

LONG = pytest.mark.exhaustive


def compare(project, base, change):
    """Returns the tests that fail after the change, and those that were left out."""
    runs, edited, env = [], base.with_name("edited"), {}
    shutil.copytree(base, edited, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "ci-results"))
    edits = change(edited, env)
    for flags in (["--affected", "--passes", base / "ci-results/passes.sqlite"], []):
        shutil.rmtree(project.folder)
        shutil.copytree(edited, project.folder, symlinks=True)
        runs.append(project.run("test", "tests", *flags, env=env))
    shutil.rmtree(edited)
    affected, full = (
        {name for name, case in ran.cases.items() if case.outcome in ("failure", "error")} for ran in runs
    )
    assert {name: edits.get(name[5:], edits) for name in full - affected} == {}
    assert runs[0].code == runs[1].code
    return full, len(runs[0].cases) - len(that_ran(runs[0]))


def recorded(project, chooser, size):
    packages = generated_edits.write_project(project.folder, chooser, size)
    assert run(project).code == 0
    return packages, shutil.copytree(project.folder, project.folder.with_name("base"), symlinks=True)


@pytest.mark.parametrize(
    ("seed", "rounds"), [(0, 2), *(pytest.param(seed, 8, marks=LONG) for seed in range(1, 13))]
)
def test_edits_of_packages(project, seed, rounds):
    chooser = random.Random(seed)
    packages, base = recorded(project, chooser, size=12)

    def edit_all(folder, env):
        return {package: generated_edits.edit_package(folder / package, chooser, env) for package in packages}

    results = [compare(project, base, edit_all) for _ in range(rounds)]
    # Otherwise it has shown nothing.
    assert any(failed for failed, _ in results)
    assert any(left_out for _, left_out in results)


@pytest.mark.parametrize("seed", [pytest.param(seed, marks=LONG) for seed in range(3)])
def test_edits_that_reach_many_tests(project, seed):
    _, base = recorded(project, random.Random(seed), size=6)

    def add(path, text, folder, _env):
        generated_edits.add(folder / path, text)
        return {path: text}

    failing = [compare(project, base, functools.partial(add, *edit))[0] for edit in SHARED_EDITS]
    assert sum(map(bool, failing)) > len(SHARED_EDITS) / 2
