"""The values that a pipeline names are in nothing that a real run writes."""

import json

from tests.support import leaks, wait_until

KEY, PASSED = "zq7key-0123456789-abcdefghijklmnopqrstuvwxyz-xj9end", "zq7passed-value"
ENV = {"MY_KEY": KEY, "PASSED": PASSED}
NAMING = {"env": {"API_KEY": "{env:MY_KEY}"}, "pass_env": "PASSED"}


def write(project, suite, **top):
    project.write("pipelines/ci.yml", json.dumps({"version": 1, "suites": {"s": {**NAMING, **suite}}, **top}))


def test_what_tests_say_and_leave_running(project):
    project.write(
        "test_a.py",
        """
        import os, subprocess, warnings, pytest
        KEY = os.environ["API_KEY"]

        def test_leaves_a_process(record_property):
            subprocess.Popen(["sh", "-c", "sleep 600; :", "a long name for the program that is left", KEY])
            record_property("key", KEY)
            warnings.warn(KEY)

        def test_compares():
            print(KEY, os.environ["PASSED"])
            assert [KEY] is None

        def test_is_shortened():
            assert KEY == "other"

        def test_skips():
            pytest.skip(KEY)

        @pytest.mark.parametrize("value", [KEY, os.environ["PASSED"]])
        def test_id(value):
            assert value != KEY or os.path.exists("mended")
        """,
    )
    write(project, {"tests": "test_a.py", "affected": True})
    ran = project.call("run", "s", env=ENV)
    assert (ran.outcomes["test_id[{env:MY_KEY}]"], ran.outcomes["test_id[{env:PASSED}]"]) == (
        "failure",
        "passed",
    )
    assert "left running" in ran.output
    assert "{env:MY_KEY} {env:PASSED}" in ran.cases["test_compares"].text
    project.write("mended", "")
    assert project.call("run", "s", "--failed", env=ENV).outcomes["test_id[{env:MY_KEY}]"] == "passed"
    assert project.call("run", "s", "--only", f"test_a.py::test_id[{KEY}]", env=ENV).code == 0
    project.call("report", "ci-results")
    assert leaks(project, "zq7key", "zq7pas", "xj9end") == []


def test_setup_and_what_it_exports(project):
    setup = ["echo $API_KEY; export FETCHED=zq7$((6 * 7))fetched; echo $FETCHED"]
    suite = {
        "env": {**NAMING["env"], "B": "{env:FETCHED}"},
        "command": "echo $B; false",
        "keep_exports": True,
    }
    write(project, {**suite, "setup": setup})
    assert "{env:FETCHED}" in project.call("run", "s", "--here", env=ENV).output
    write(project, {**suite, "setup": f"{setup[0]}; false"})
    assert "{env:MY_KEY}\n{env:FETCHED}" in project.call("run", "s", "--here", env=ENV).output
    assert leaks(project, "zq7key", "zq742") == []


def test_a_step_that_writes_a_value_in_two_parts(project):
    command = (
        'printf "begun\\n%.9s" $MY_KEY; until [ -e go ]; do sleep 0.02; done; echo ${MY_KEY#?????????}; false'
    )
    write(project, {"command": "true"}, workflows={"w": {"stages": {"a": {"name": "step", "run": command}}}})
    process = project.start("run", "w", env=ENV)
    wait_until(lambda: "\nbegun\n" in process.log.read_text())
    project.write("go", "")
    assert "\nbegun\n{env:MY_KEY}\n" in project.finish(process).output
    assert leaks(project, "zq7key", "xj9end") == []
