"""On generated suites, our verdicts and exit code are plain pytest's, but for the two documented differences."""

import xml.etree.ElementTree as ET

import pytest

from tests.supervisor.generated_suites import generate

QUICK, MANY = 16, 500
WORST_FIRST = ("failed", "skipped", "passed")


def verdicts(junit):
    """pytest writes two cases for a test that fails and then has a broken teardown."""
    found = {}
    for case in ET.parse(junit).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        name = ".".join(filter(None, (case.get("classname"), case.get("name"))))
        name = case.get("name") if case.get("classname") == case.get("name") else name
        found[name] = min(outcome, found.get(name, "passed"), key=WORST_FIRST.index)
    return {name: outcome for name, outcome in found.items() if not name.endswith("(session)")}


@pytest.mark.parametrize(
    "seed",
    [*range(QUICK), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(QUICK, MANY))],
)
def test_generated_suite(project, seed):
    suite = generate(seed)
    for path, text in suite.files.items():
        project.write(path, text)
    project.env.update(WORLD_SIZE="3", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    # We run the other files when one cannot be imported, as this flag makes pytest do.
    theirs = project.run_pytest(*suite.paths, *suite.options, "--continue-on-collection-errors")
    ours = project.run(
        "test", *suite.paths, *(["--span-files"] if suite.spans_files else []), "--", *suite.options
    )
    expected = verdicts(theirs.junit)
    assert verdicts(ours.junit) == expected
    # A run in which every test was skipped is not green for us.
    has_run = "passed" in expected.values() or "pytest.xfail" in theirs.junit.read_text()
    assert ours.code == (5 if theirs.code == 0 and not has_run else theirs.code)
