"""What a lab's pipeline says, as it works on this machine."""

import json
import os
import shlex
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.model import references


def write(project, **sections):
    project.write("pipelines/ci.yml", json.dumps({"version": 1, **sections}))


def test_globs_exclusions_lists_and_overrides(project):
    project.write(
        "tests/test_a.py",
        """
        import os, pytest
        MODE = os.environ.get("MODE")
        def test_plain(): assert MODE is None
        def test_own(): assert MODE == "caller-0"
        @pytest.mark.ranks(2)
        def test_own_marked(world): assert MODE == f"caller-{world.rank}"
        def test_known(): assert False
        def test_known_crash(): os.abort()
        def test_out(): assert False
        def test_outside(): pass
        """,
    )
    project.write("tests/test_broken.py", "raise RuntimeError")
    project.write("more/test_b.py", "def test_listed(): pass")
    project.write("more/old/test_c.py", "raise RuntimeError")
    (project.folder / "list.txt").write_bytes("\ufeffmore  # ours\r\n\r\n# 注释\r\n!more/old/\r\n".encode())
    tests = ["tests/**/test_*.py", "!tests/*_broken.py", "!tests/test_a.py::test_out", "@list.txt"]
    overrides = {"*::test_own*": {"env": {"MODE": "{env:MINE}-{rank}"}}, "*::test_known*": {"xfail": "a bug"}}
    write(project, suites={"s": {"tests": tests, "overrides": overrides}})
    ran = project.call("run", "s", env={"MINE": "caller"})
    passed = ("test_plain", "test_own", "test_own_marked", "test_outside", "test_listed")
    assert ran.outcomes == {
        **dict.fromkeys(passed, "passed"),
        "test_known": "skipped",
        "test_known_crash": "error",
    }
    assert ran.cases["test_known"].message == "expected failure: a bug"


@pytest.mark.parametrize(
    ("tests", "complaint"),
    [
        ("@list.txt", "list.txt:2: tests: The path 'test' does not exist. Did you mean 'tests'?"),
        ("tests/*_spec.py", "No Python file or folder matches"),
        (["tests", "!tests"], "This leaves no test"),
    ],
)
def test_a_slip_in_the_tests_is_named(project, tests, complaint):
    project.write("tests/test_a.py", "")
    project.write("list.txt", "tests\ntest")
    write(project, suites={"s": {"tests": tests}})
    ran = project.call("plan")
    assert (ran.code, complaint in ran.output) == (2, True)


def test_exports_references_and_ranks_that_follow_an_axis(project):
    project.write("set_env.sh", "export FROM_SCRIPT=\"hunter2 $BOTH\"; printf 'no line end'")
    suite = {
        "command": 'test "$FROM_SCRIPT|$NEXT|$TEXT|$WORLD_SIZE" = "hunter$((2)) /x:y:z|hunter$((2))|\\$HOME|$CHIPS"',
        "ranks": "{CHIPS}",
        "setup": ["source ./set_env.sh", "export NEXT=${FROM_SCRIPT% *}"],
        "keep_exports": True,
        "env": {"BOTH": "/x:{env:BOTH}:{env:UNSET:z}", "TEXT": "$HOME"},
    }
    write(project, suites={"s": suite}, matrices={"m": {"axes": {"CHIPS": [1, 3]}}})
    ran = project.call("run", "s", "--matrix", "m", "--here", env={"BOTH": "y"})
    assert (ran.code, "$HOME stays as text in TEXT" in ran.output) == (0, True)
    assert not [path for path in project.folder.glob("ci-results/*/*/*.*") if "hunter2" in path.read_text()]


@given(
    st.lists(
        st.sampled_from(["{env:A}", "{env:NONE}", "{env:NONE:'$A\" `}", "$A", "'", '"', " ", "\\", "{", "}"])
    ).map("".join)
)
def test_a_shell_resolves_references_as_we_do(value):
    env = {"A": "a $b", "PATH": os.environ["PATH"]}
    script = f'V={shlex.quote(value)}; {references.as_export({"V": value})}; printf %s "$V"'
    assert subprocess.check_output(["sh", "-c", script], env=env, text=True) == references.resolve(value, env)


def test_steps_for_each_cell_after_a_failure_and_always(project):
    stages = {
        "build": {
            "name": "build",
            "matrix": "few",
            "run": "test $A != 3 && echo $A > built",
            "artifacts": "built",
        },
        "test": {"suite": "s", "matrix": "many"},
        "after": [
            {"name": "tell", "run": "touch told", "when": "failure"},
            {"name": "tidy", "run": "touch tidied", "when": "always"},
            {"name": "publish", "run": "touch published"},
        ],
    }
    suite = {"command": 'test "$(cat built)" = "$A" && mkdir -p out && touch out/$A$B', "artifacts": "out"}
    matrices = {"few": {"axes": {"A": [1, 2, 3]}}, "many": {"axes": {"A": [1, 2, 3], "B": "x"}}}
    write(project, suites={"s": suite}, matrices=matrices, workflows={"w": {"stages": stages}})

    def made():
        return {path.name for path in project.folder.glob("[tpb]*")} - {"pipelines"}

    assert (project.call("run", "w", "--cell", "A=2").code, made()) == (0, set())
    assert [path.name for path in project.folder.glob("out/*")] == ["2x"]
    ran = project.call("run", "w")
    assert (ran.code, made()) == (1, {"told", "tidied"})
    assert sorted(path.name for path in project.folder.glob("out/*")) == ["1x", "2x"]
    assert "it waits for build, which failed" in ran.output


@pytest.mark.parametrize(("allow_empty", "code"), [(False, 5), (True, 0)])
def test_a_run_with_no_test_is_green_only_if_its_author_says_so(project, allow_empty, code):
    steps = {"test": {"suite": "s", "label": "npu"}}
    write(
        project,
        suites={"s": {"command": "true"}},
        workflows={"w": {"stages": steps, "allow_empty": allow_empty}},
    )
    (project.folder / "ci-results").mkdir()
    env = {"GITLAB_CI": "1", "CI_PIPELINE_ID": "7", "CI_PIPELINE_SOURCE": "merge_request_event"}
    ran = project.call("report", "--expect", "w", env=env)
    assert (ran.code, "it waits for the label npu" in ran.output) == (code, True)
    assert project.call("report", "--expect", "w", env={**env, "CI_MERGE_REQUEST_LABELS": "a,npu"}).code == 3


def test_plan_knows_the_runners_and_a_workstation_hears_what_it_can_do(project):
    project.write("test_a.py", "def test_a(): pass")
    runners = {"A2": [{"count": 8, "tags": "large"}, {"count": 2, "tags": "small"}]}
    suites = {"s": {"tests": "test_a.py", "backend": "hccl", "ranks": "{N}"}}
    write(
        project,
        suites=suites,
        runners=runners,
        matrices={"m": {"axes": {"device": ["A2", "A3"], "N": [2, 4, 16]}}},
    )
    jobs = json.loads(project.call("plan", "s", "--matrix", "m", "--json").output)["jobs"]
    assert [(job["runs"], job.get("runner")) for job in jobs] == [
        (True, ["small"]),
        (True, ["large"]),
        *[(False, None)] * 4,
    ]

    ran = project.call("run", "s", "--cell", "A2-N.4", "--only", "test_a.py::test_a")
    assert ran.code == 3
    advised = ran.output.partition("with your own torch: ")[2].partition("\n")[0]
    assert advised.startswith("N=4 ci-lib run s --backend gloo --ranks 4 --only test_a.py::test_a")
    assert project.call(*shlex.split(advised)[2:]).outcomes == {"test_a": "passed"}
