"""What a suite's keys do."""

import json
import subprocess
import textwrap

import pytest

from tests.support import REPOSITORY, missing, read_junit


def run_suite(project, keys, *args, **options):
    project.write(
        "pipelines/ci.yml", "version: 1\nsuites:\n  s:\n" + textwrap.indent(textwrap.dedent(keys), "    ")
    )
    return project.run("run", "s", *args, **options)


@pytest.mark.slow
def test_fallback_says_that_it_is_one(project):
    ran = project.run(
        "run", "hccl-2rank", "-f", REPOSITORY / "pipelines", "--results", "out", "--backend", "gloo"
    )
    assert (ran.code, set(ran.outcomes.values())) == (0, {"passed"})
    assert "gloo on CPU, standing in for hccl" in ran.output
    [junit] = project.folder.glob("out/*/hccl-2rank-cpu-gloo-fallback/junit.xml")
    assert 'name="hccl-2rank [cpu-gloo-fallback]: gloo on CPU, standing in for hccl"' in junit.read_text()


def test_fallback_waives_the_suites_gates_but_not_a_tests(project):
    project.write(
        "test_a.py",
        "import pytest\ndef test_any(): pass\n@pytest.mark.requires(cann='>=8')\ndef test_own(): 0",
    )
    keys = "{tests: test_a.py, backend: hccl, fallback: gloo, requires: {device: A2, cann: '>=8.5.0'}}"
    ran = run_suite(project, keys, env={"ASCEND_RT_VISIBLE_DEVICES": ""})
    assert (ran.code, ran.outcomes) == (0, {"test_any": "passed", "test_own": "skipped"})


def test_overrides(project):
    project.write(
        "test_a.py",
        """
        import multiprocessing, os, threading, pytest
        def test_gated(): pass
        @pytest.mark.parametrize("n", [1, 2])
        def test_disabled(n): pass
        def test_slow(): threading.Event().wait()
        def test_death():
            child = multiprocessing.Process(target=os.abort)
            child.start()
            child.join()
        """,
    )
    ran = run_suite(
        project,
        """
        tests: test_a.py
        overrides:
          "*::test_gated": {requires: {cann: ">=8.6.0"}}
          "*::test_disabled[2]": {disabled: see the tracker}
          "*::test_slow": {timeout: 1s}
          "test_a.py::test_death": {expect_deaths: true}
          "*::test_renamed": {timeout: 1s}
        """,
    )
    assert {name: (case.outcome, case.message[:19]) for name, case in ran.cases.items()} == {
        "test_gated": ("skipped", "needs cann >=8.6.0,"),
        "test_disabled[1]": ("passed", ""),
        "test_disabled[2]": ("skipped", "disabled: see the t"),
        "test_slow": ("error", "timed out after 1 s"),
        "test_death": ("passed", ""),
    }
    assert ran.output.count("matches no test") == 1
    assert "'*::test_renamed' matches no test" in ran.output


def test_retries_rerun_the_gang_and_keep_every_attempt(project):
    project.write(
        "test_a.py",
        """
        import os, pathlib, pytest
        def attempt(name):
            with open(os.environ["SCRATCH"] + "/" + name, "a+") as file:
                file.write("x")
                return file.tell()
        @pytest.mark.ranks(2)
        def test_flaky(world):
            assert attempt(f"flaky{world.rank}") == 2 or world.rank == 0, "not yet"
        def test_broken():
            raise ValueError(f"attempt {attempt('broken')}")
        """,
    )
    ran = run_suite(project, "{tests: test_a.py, retries: 2}")
    assert (ran.code, ran.outcomes) == (1, {"test_flaky": "passed", "test_broken": "failure"})
    assert [child.tag for child in ran.cases["test_flaky"].element] == [
        "system-out",
        "flakyFailure",
        "properties",
    ]
    assert (project.scratch / "flaky0").read_text() == "xx"
    broken = ran.cases["test_broken"]
    assert [child.get("message") for child in broken.element.iter("rerunFailure")] == [
        f"ValueError: attempt {number} (test_a.py:10)" for number in (1, 2)
    ]
    assert broken.message.startswith("ValueError: attempt 3 (")
    assert "1 flaky" in ran.output


def test_reuse_keeps_ranks_until_a_failure(project):
    project.write(
        "test_a.py",
        """
        import os, pytest, torch
        @pytest.mark.ranks(1)
        @pytest.mark.parametrize("n", range(4))
        def test_n(n, record_property):
            record_property("group", (os.getpid(), id(torch.distributed.group.WORLD)))
            assert n != 1
        """,
    )
    cases = run_suite(project, "{tests: test_a.py, reuse: true}").cases.values()
    assert [case.outcome for case in cases] == ["passed", "failure", "passed", "passed"]
    groups = [case.element.find("properties/property").get("value") for case in cases]
    assert groups[0] == groups[1] != groups[2] == groups[3]


def test_commands_run_as_ranks_with_their_own_variables(project):
    ran = run_suite(
        project,
        """
        ranks: 3
        env: {ME: "{rank}/{world_size}", HERE: "{endpoint}", ALL: "{endpoints}", JSON: '{"a": 1}'}
        command:
          - echo "$ME $HERE $ALL $JSON" > $SCRATCH/rank$RANK
          - test $RANK != 2 || { echo gave up; exit 7; }; sleep 600
        """,
    )
    passed, failed = ran.cases.values()
    assert (ran.code, passed.outcome, failed.message) == (1, "passed", "rank 2: exited with code 7")
    assert "gave up" in failed.text
    lines = [(project.scratch / f"rank{rank}").read_text().split(maxsplit=3) for rank in range(3)]
    assert [line[0] for line in lines] == ["0/3", "1/3", "2/3"]
    assert {line[2] for line in lines} == {",".join(dict.fromkeys(line[1] for line in lines))}
    assert lines[0][3] == '{"a": 1}\n'


@pytest.mark.parametrize(("span", "sessions"), [("true", 2), ("false", 4)])
def test_session_fixtures_can_span_files(project, span, sessions):
    project.write(
        "t/conftest.py",
        """
        import os, pytest
        @pytest.fixture(scope="session", autouse=True)
        def once():
            yield
            with open(os.environ["SCRATCH"] + "/sessions", "a") as file: file.write("x")
        """,
    )
    for name in "ab":
        project.write(f"t/test_{name}.py", f"def test_{name}1(): pass\ndef test_{name}2(): pass")
    assert run_suite(project, f"{{tests: t, launch: torchrun, span_files: {span}}}").code == 0
    assert len((project.scratch / "sessions").read_text()) == sessions


def test_private_folder_still_loads_with_one_warning(project):
    project.write("test_a.py", "def test_a(): open('made', 'w').close()")
    ran = run_suite(project, "{tests: test_a.py, private_folder: true}")
    assert (ran.code, ran.output.count("`private_folder` has no effect")) == (0, 1)
    assert (project.folder / "made").exists()


def test_private_network_isolates_any_socket(project):
    if subprocess.run(["unshare", "-rn", "true"], check=False).returncode:
        missing("the kernel refuses network namespaces")
    body = """
        import os, pathlib, socket, time, pytest
        def test_{me}():
            with socket.create_server(("127.0.0.1", 18080)):
                pathlib.Path(os.environ["SCRATCH"], "{me}").touch()
                while not os.path.exists(os.environ["SCRATCH"] + "/{other}"): time.sleep(0.01)
        @pytest.mark.ranks(2)
        def test_ranks_{me}(): assert socket.if_nameindex()[0][1] == "lo"
    """
    project.write("t/test_a.py", body.format(me="a", other="b"))
    project.write("t/test_b.py", body.format(me="b", other="a"))
    ran = run_suite(project, "{tests: t, private_network: true, jobs: 2}")
    assert list(ran.outcomes.values()) == ["passed"] * 4


def test_refused_network_namespace_is_explained(project):
    project.write("test_a.py", "def test_a(): pass")
    project.write("pipelines/ci.yml", "version: 1\nsuites: {s: {tests: test_a.py, private_network: true}}")
    # The limit is the new user namespace's own, so the rest of the machine does not notice it.
    script = 'echo 0 > /proc/sys/user/max_net_namespaces && exec "$@"'
    if subprocess.run(["unshare", "-r", "sh", "-c", script, "-", "true"], check=False).returncode:
        missing("the kernel refuses user namespaces")
    ran = project.run("run", "s", under=["unshare", "-r", "sh", "-c", script, "-"])
    assert ran.code == 2
    assert "the kernel refuses a network namespace" in ran.output


def test_shards_run_every_test_once(project):
    project.write("t/test_file.py", "def test_a(): pass\ndef test_b(): pass")
    project.write("t/test_bad.py", "import absent_module")
    project.write("t/test_marked.py", "import pytest\n@pytest.mark.ranks(1, 2, 3)\ndef test_m(): pass")
    shards = [run_suite(project, "{tests: t}", "--shard", f"{index}/2").outcomes for index in (1, 2)]
    assert all(shards)
    assert sorted([*shards[0], *shards[1]]) == [
        "t.test_bad",
        "test_a",
        "test_b",
        *(f"test_m[ranks{n}]" for n in "123"),
    ]


def test_projects_configuration_and_plugins_keep_working(project):
    project.write(
        "pytest.ini",
        """
        [pytest]
        addopts = -n 2 --junitxml=theirs.xml --ignore=t/skipped -W error --strict-markers --maxfail=2
        python_files = *_st.py
        pythonpath = src
        """,
    )
    project.write("src/theirs.py", "VALUE = 3")
    project.write("t/skipped/a_st.py", "raise OSError")
    project.write("conftest.py", "def pytest_addoption(parser): parser.addoption('--size')")
    project.write(
        "t/a_st.py",
        """
        import warnings, pytest, theirs
        @pytest.mark.ranks(2)
        def test_option(request, tmp_path, capsys, caplog):
            (tmp_path / "mine").touch(exist_ok=False)
            print(request.config.getoption("size"), theirs.VALUE)
            assert capsys.readouterr().out == "5 3\\n"
        def test_warning(): warnings.warn("strict")
        def test_second_failure(): assert False
        def test_too_many(): pass
        """,
    )
    ran = project.run("test", "t", "--jobs", "1", "--", "--size", "5")
    assert list(ran.outcomes.values()) == ["passed", "failure", "failure", "skipped"]
    assert not (project.folder / "theirs.xml").exists()


@pytest.mark.parametrize(("threshold", "code"), [(80, 0), (100, 1)])
def test_coverage_adds_up_over_files_and_ranks(project, threshold, code):
    project.write("lib.py", "".join(f"def f{n}():\n    return {n}\n" for n in range(4)))
    project.write("t/test_a.py", "import lib\ndef test_a(): lib.f2()")
    project.write(
        "t/test_b.py",
        "import lib, pytest\n@pytest.mark.ranks(2)\ndef test_b(world): [lib.f0, lib.f1][world.rank]()",
    )
    ran = project.run("test", "t", "--", "--cov=lib", "--cov-report=json", f"--cov-fail-under={threshold}")
    assert ran.code == code
    assert json.loads((project.folder / "coverage.json").read_text())["files"]["lib.py"]["missing_lines"] == [
        8
    ]
    assert ("(coverage)" in read_junit(ran.junit)) == bool(code)
