"""pytest's own results, flags and plugins, when files run in processes of their own."""

import json
import xml.etree.ElementTree as ET

import pytest

pytestmark = pytest.mark.slow


def two_files(project, first="pass", second="pass", head=""):
    project.write("test_a.py", f"{head}\ndef test_a(request): {first}")
    project.write("test_b.py", f"{head}\ndef test_b(request): {second}")


@pytest.mark.parametrize(
    ("code", "exit", "outcome"), [(3, 1, "error"), (None, 1, "error"), (0, 0, "skipped")]
)
def test_pytest_exit_stops_the_job(project, code, exit, outcome):
    project.write(
        "test_a.py",
        f"import pytest\ndef test_1(): pass\ndef test_2(): pytest.exit('why', {code})\ndef test_3(): 0",
    )
    project.write("test_b.py", "def test_4(): pass")
    ran = project.run("test", ".", "--jobs", "1", "--retries", "1")
    assert (ran.code, list(ran.outcomes.values())) == (exit, ["passed", outcome, "skipped", "skipped"])
    assert ran.cases["test_4"].message == "not run, because of pytest.exit: why"


def test_pytest_exit_before_the_tests(project):
    project.write("conftest.py", "import pytest\ndef pytest_sessionstart(): pytest.exit('no licence')")
    two_files(project)
    ran = project.run("test", ".")
    assert ran.code == 1
    assert "no licence" in ran.cases["(collection)"].message


@pytest.mark.parametrize("flags", [[], ["--span-files"]], ids=["apart", "together"])
def test_a_hook_can_fail_the_session(project, flags):
    project.write(
        "conftest.py",
        """
        leaks = []
        def pytest_sessionfinish(session):
            if leaks:
                print("leaked", *leaks)
                session.exitstatus = 7
        """,
    )
    two_files(project, second="conftest.leaks.append('a handle')", head="import conftest")
    ran = project.run("test", ".", *flags)
    [error] = [case for case in ran.cases.values() if case.outcome != "passed"]
    assert (ran.code, error.message) == (
        1,
        "at the end of the session: pytest's exit status became 7 (leaked a handle)",
    )
    assert ("--span-files gives" in ran.output) == (not flags)


def test_the_collecting_session_hears_of_every_verdict(project):
    project.write(
        "conftest.py",
        """
        def pytest_terminal_summary(terminalreporter):
            counts = {kind: len(terminalreporter.stats.get(kind, ())) for kind in ("passed", "failed")}
            terminalreporter.write_line(f"in all: {counts}")
        """,
    )
    two_files(project, second="assert False")
    assert "in all: {'passed': 1, 'failed': 1}" in project.run("test", ".").output
    assert json.loads((project.folder / ".pytest_cache/v/cache/lastfailed").read_text()) == {
        "test_b.py::test_b": True
    }
    assert project.run("test", ".", "--", "--lf").outcomes == {"test_b": "failure"}


def test_what_a_sessions_start_makes_outlives_the_first_file(project):
    project.write(
        "conftest.py",
        """
        import os, tempfile
        def pytest_sessionstart(session): session.config.folder = tempfile.mkdtemp()
        def pytest_sessionfinish(session): os.rmdir(session.config.folder)
        """,
    )
    check = "assert os.path.isdir(request.config.folder)"
    two_files(project, check, check, head="import os")
    assert project.run("test", ".", "--jobs", "1").code == 0


def test_what_an_import_makes_outlives_the_first_file(project):
    project.write("shared.py", "import atexit, tempfile\nFOLDER = tempfile.TemporaryDirectory()")
    check = "assert os.path.isdir(shared.FOLDER.name)"
    two_files(project, check, check, head="import os, shared")
    assert project.run("test", ".", "--jobs", "1").code == 0


def test_a_plugins_state_that_is_split_is_named(project):
    project.write("conftest.py", "seen = []\ndef pytest_runtest_setup(item): seen.append(item)")
    two_files(project)
    assert "so `seen` in conftest.py saw one file at a time. --span-files" in project.run("test", ".").output
    assert "warning" not in project.run("test", "test_a.py").output


def test_a_file_with_a_session_of_its_own_has_the_marks_of_the_whole(project):
    project.write(
        "other/conftest.py",
        """
        import pytest
        def pytest_collection_modifyitems(items): items[-1].add_marker(pytest.mark.skip)
        """,
    )
    project.write("other/test_c.py", "import sys\nsys.modules['made_up'] = sys\ndef test_c(): pass")
    project.write("test_a.py", "import subprocess, made_up\ndef test_a(): pass")
    project.write("test_b.py", "import subprocess\ndef test_b(): assert False")
    assert project.run("test", ".").outcomes == {"test_c": "passed", "test_a": "passed", "test_b": "skipped"}


def test_warnings_reach_the_console_and_junit(project):
    project.write(
        "test_a.py",
        """
        import warnings
        warnings.warn("on import")
        class Broken:
            def __del__(self): raise OSError("in a destructor " + self.when)
        def test_now():
            Broken().when = "at once"
            warnings.warn("<plain>")
        def test_cycle():
            broken = Broken()
            broken.when, broken.me = "much later", broken
        """,
    )
    project.write("test_b.py", "def test_b(): pass")
    ran = project.run("test", ".")
    assert ran.code == 0
    assert "in a destructor at once" in ran.cases["test_now"].text
    for text in ("on import", "<plain>", "in a destructor at once", "in a destructor much later"):
        assert text in ran.output
        assert text.strip("<>") in ran.junit.read_text()


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--collect-only", "-q"], "test_b.py::test_b"),
        (["--setup-plan"], "test_a.py::test_a"),
        (["--fixtures"], "monkeypatch"),
        (["--markers"], "ranks(*sizes"),
    ],
    ids=lambda value: value[0].strip("-"),
)
def test_listings_run_nothing_and_are_no_green_run(project, flags, phrase):
    two_files(project, "assert False")
    ran = project.run("test", ".", "--", *flags)
    assert (ran.code, ran.cases) == (0, {})
    assert phrase in ran.output
    assert project.run("report", "ci-results").code != 0


def test_a_listing_of_a_broken_file_fails(project):
    two_files(project, head="import absent_module")
    ran = project.run("test", ".", "--", "--collect-only")
    assert ran.code == 1
    assert "absent_module" in ran.output


def test_flags_that_we_overrule_are_reported(project):
    two_files(project)
    ran = project.run(
        "test", ".", "--", "-n2", "-xs", "--junitxml=out.xml", "--basetemp=base", "--durations=1"
    )
    assert ran.code == 0
    for phrase in (
        "xdist's workers are not",
        "--junit out.xml",
        "--basetemp is not",
        "slowest 1",
    ):
        assert phrase in ran.output


@pytest.mark.parametrize(
    "flags", [["--looponfail"], ["--dist=each", "--tx", "ssh=elsewhere"]], ids=["loop", "ssh"]
)
def test_flags_that_we_cannot_honour_are_refused(project, flags):
    two_files(project)
    ran = project.run("test", ".", "--", *flags)
    assert ran.code == 2
    assert "ci-lib cannot honour" in ran.output


@pytest.mark.parametrize("flags", [["--tx", "2*popen//python=python"], ["-n", "2"]], ids=["tx", "n"])
def test_xdists_workers_can_be_the_ranks(project, flags):
    project.write(
        "conftest.py", "def pytest_configure_node(node): node.workerinput['told'] = node.gateway.id"
    )
    project.write(
        "test_a.py",
        """
        import os, pytest, torch, torch.distributed as dist
        @pytest.fixture
        def total(worker_id, request):
            assert request.config.workerinput["told"] == worker_id == os.environ["PYTEST_XDIST_WORKER"]
            assert "RANK" not in os.environ
            size = int(os.environ["WORLD_SIZE"])
            dist.init_process_group("gloo", "tcp://127.0.0.1:29500", rank=int(worker_id[2:]), world_size=size)
            yield torch.ones(1)
            dist.destroy_process_group()
        def test_broken_sum(total, worker_id): assert worker_id == "gw0" or total == 2
        def test_sum(total):
            dist.all_reduce(total)
            assert total == 2
        """,
    )
    ran = project.run("test", ".", "--", "--dist=each", *flags, env={"WORLD_SIZE": "2"})
    assert ran.outcomes == {"test_broken_sum": "failure", "test_sum": "passed"}
    assert ran.cases["test_broken_sum"].message.startswith("rank 1")


def test_every_form_of_the_timeout_marker(project):
    project.write(
        "test_a.py",
        """
        import threading, time, pytest
        def hang(): threading.Event().wait()
        @pytest.fixture
        def slow(): time.sleep(1)
        @pytest.mark.timeout("0.5", "thread")
        def test_text(): hang()
        @pytest.mark.timeout(timeout=0.5, method="signal")
        def test_keyword(): hang()
        @pytest.mark.timeout(0.5, func_only=True)
        def test_call_only(slow): hang()
        @pytest.mark.timeout(0.5, func_only=True)
        def test_slow_fixture(slow): pass
        @pytest.mark.timeout(None)
        def test_none(): pass
        """,
    )
    cases = project.run("test", ".").cases
    assert [case.message[:21] for case in cases.values()] == ["timed out after 0.5 s"] * 3 + ["", ""]
    assert "in hang" in cases["test_call_only"].text


@pytest.mark.parametrize(
    ("declared", "marker", "outcome"),
    [
        ("", "requires(gpu=True)", "passed"),
        ("", "requires('json', reason='x')", "passed"),
        ("requires: ours", "requires(device='cuda')", "passed"),
        ("requires: ours", "requires(cann='>=8')", "skipped"),
        ("requires: gates of ci-lib", "requires(torch='>=99')", "skipped"),
        ("ranks: ours", "ranks('first')", "passed"),
    ],
)
def test_a_projects_own_marker_is_left_alone(project, declared, marker, outcome):
    project.write("pytest.ini", f"[pytest]\nmarkers = {declared}")
    project.write("test_a.py", f"import pytest\n@pytest.mark.{marker}\ndef test_a(): pass")
    assert project.run("test", ".").outcomes == project.run_pytest().outcomes == {"test_a": outcome}


def test_the_suites_variables_and_folder_arrive(project):
    project.write("work/data", "")
    project.write(
        "work/test_a.py",
        """
        import os
        def test_a(): assert (os.environ["WORLD_SIZE"], os.environ["MASTER_PORT"]) == ("3", "1234") and open("data")
        """,
    )
    project.write(
        "pipelines/ci.yml", "version: 1\nsuites: {s: {tests: work, cwd: work, env: {WORLD_SIZE: '3'}}}"
    )
    assert project.run("run", "s", env={"MASTER_PORT": "1234"}).code == 0


def test_a_file_has_a_limit(project):
    project.write("test_a.py", "import threading\ndef test_1(): threading.Event().wait()\ndef test_2(): pass")
    project.write("test_b.py", "def test_3(): pass")
    ran = project.run("test", ".", "--file-timeout", "3")
    assert ran.outcomes == {"test_1": "error", "test_2": "error", "test_3": "passed"}
    assert "its file's limit, 3 s" in ran.cases["test_1"].text


def test_many_quick_tests_keep_their_own_output_and_children(project):
    project.write(
        "test_a.py",
        """
        import multiprocessing, os, pytest
        @pytest.mark.parametrize("n", range(400))
        def test_n(n):
            print(f"<{n}>")
            assert n != 150
            if n == 200: os.abort()
            if n == 350:
                child = multiprocessing.get_context("fork").Process(target=os.abort)
                child.start()
                child.join()
        """,
    )
    bad = {name: case for name, case in project.run("test", ".").cases.items() if case.outcome != "passed"}
    assert list(bad) == ["test_n[150]", "test_n[200]", "test_n[350]"]
    assert all(
        f"<{name[7:10]}>" in case.text and f"<{int(name[7:10]) - 1}>" not in case.text
        for name, case in bad.items()
    )


PLUGINS_THAT_FAIL = {
    "shouldfail": "def pytest_collection_finish(session): session.shouldfail = 'x'",
    "counter": "def pytest_collection_modifyitems(session): session.testsfailed += 1",
    "loop": "@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtestloop(session):\n yield; raise session.Failed('x')",
}


@pytest.mark.parametrize("flags", [[], ["--span-files"]], ids=["apart", "together"])
@pytest.mark.parametrize("hook", PLUGINS_THAT_FAIL)
def test_a_plugin_can_fail_a_session_whose_tests_pass(project, hook, flags):
    project.write("conftest.py", f"import pytest\n{PLUGINS_THAT_FAIL[hook]}")
    two_files(project)
    assert project.run("test", ".", *flags).code == 1


def test_a_loop_that_only_looks_on_is_called(project):
    project.write("conftest.py", "def pytest_runtestloop(session): session.config.count = len(session.items)")
    project.write("test_a.py", "def test_a(pytestconfig): assert pytestconfig.count == 1")
    assert project.run("test", ".").code == 0


@pytest.mark.parametrize(
    "body", ["return True", "session.ihook.pytest_runtest_protocol(item=session.items[0], nextitem=None)"]
)
def test_a_loop_that_cannot_be_honoured_is_refused(project, body):
    project.write("conftest.py", f"def pytest_runtestloop(session): {body}")
    two_files(project)
    ran = project.run("test", ".", "--", "-p", "no:capture")
    assert ran.code == 2
    assert "cannot honour `pytest_runtestloop` in" in ran.output


def test_an_installed_plugins_state_is_named_wherever_it_is_kept(project):
    plugins = {
        "in_a_global": "seen = set()\ndef pytest_runtest_setup(item): seen.add(item)",
        "in_a_class": "class Notes: seen = {1: []}\ndef pytest_runtest_setup(): Notes.seen[1].append(1)",
        "in_the_stash": "import pytest\nKEY = pytest.StashKey()\n"
        "def pytest_runtest_setup(item): item.config.stash[KEY] = [1]",
        "in_the_config": "def pytest_runtest_setup(item): item.config.done = [item]",
        "in_the_session": "class Notes: pass\ndef pytest_runtest_setup(item): item.session.notes = Notes()",
        "has_none": "NAMES = ['a']\ndef pytest_runtest_setup(item): assert item.name not in NAMES",
    }
    for name, source in plugins.items():
        project.write(f"site-packages/{name}.py", source)
    two_files(project)
    env = {"PYTHONPATH": str(project.folder / "site-packages"), "PYTEST_PLUGINS": ",".join(plugins)}
    [hint] = [
        line for line in project.run("test", ".", env=env).output.splitlines() if "--span-files" in line
    ]
    assert [name for name in plugins if name not in hint] == ["has_none"]
    assert hint.count("the plugin") == 5
    assert "more" not in hint


def test_properties_reach_junit_from_every_rank(project):
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.mark.ranks(2)
        def test_ranks(world, record_property, record_testsuite_property):
            record_testsuite_property("model", "r17")
            record_testsuite_property("shard", world.rank)
            record_property("size", world.size)
            record_property("loss", 10 + world.rank)
        def test_twice(record_property, record_testsuite_property):
            record_testsuite_property("model", "r17")
            record_property("step", 1)
            record_property("step", 2)
        """,
    )
    ran = project.run("test", ".")

    def properties(element):
        found = [(entry.get("name"), entry.get("value")) for entry in element.find("properties")]
        return [(name, value) for name, value in found if not name.startswith("peak_")]

    assert properties(ran.cases["test_ranks"].element) == [
        ("size", "2"),
        ("loss", "10"),
        ("loss (rank 1)", "11"),
    ]
    assert properties(ran.cases["test_twice"].element) == [("step", "1"), ("step (2)", "2")]
    of_suite = properties(ET.parse(ran.junit).find("testsuite"))
    assert sorted(of_suite[-3:]) == [("model", "r17"), ("shard", "0"), ("shard", "1")]
    under_pytest = project.run_pytest("-k", "test_ranks")
    assert sorted(properties(ET.parse(under_pytest.junit).find("testsuite"))) == sorted(of_suite[-3:])


def test_a_failing_teardown_does_not_excuse_a_strict_xfail(project):
    project.write(
        "test_a.py",
        """
        import pytest
        @pytest.fixture
        def bad(): yield; assert 0
        @pytest.mark.xfail(strict=True)
        def test_a(bad): pass
        """,
    )
    assert project.run("test", ".").outcomes == {"test_a": "failure"}


def test_a_conftests_working_folder_holds(project):
    project.write("cases/1.txt", "")
    project.write("conftest.py", "import os; os.chdir(os.path.dirname(__file__) + '/cases')")
    two_files(project, *["assert os.listdir() == ['1.txt']"] * 2, head="import os")
    assert project.run("test", ".").code == 0


def test_a_conftests_variables_and_open_files_hold(project):
    project.write(
        "conftest.py",
        """
        import os, tempfile
        os.environ["MASTER_PORT"] = "29611"
        tempfile.tempdir = os.environ["SCRATCH"]
        LOG = open(os.environ["SCRATCH"] + "/log", "w")
        LOG.write("header ")
        def pytest_runtest_call(item): LOG.write(item.name + " ")
        """,
    )
    body = "assert (os.environ['MASTER_PORT'], tempfile.gettempdir()) == ('29611', os.environ['SCRATCH'])"
    two_files(project, body, body, head="import os, tempfile")
    assert project.run("test", ".").code == 0
    assert sorted((project.scratch / "log").read_text().split()) == ["header", "test_a", "test_b"]


def test_xdists_controller_hears_from_its_workers(project):
    project.write(
        "conftest.py",
        """
        heard = []
        def pytest_testnodedown(node): heard.append(node.workeroutput["leak"])
        def pytest_sessionfinish(session):
            if hasattr(session.config, "workerinput"):
                session.config.workeroutput["leak"] = session.config.workerinput["workerid"]
            elif sorted(heard) == ["gw0", "gw1"]:
                session.exitstatus = 1
        """,
    )
    project.write("test_a.py", "def test_a(): pass")
    assert project.run("test", ".", "--", "-n2", "--dist=each").outcomes == {
        "test_a": "passed",
        "(session)": "error",
    }


def test_no_variable_is_added_once_the_group_has_started_its_threads(project):
    """Adding one may move libc's list of them, which crashes a native thread that is in `getenv`."""
    project.write(
        "test_a.py",
        """
        import os, pytest, torch.distributed as dist

        init, names = dist.init_process_group, set()
        def noted_init(*args, **kwargs):
            names.update(os.environ)
            init(*args, **kwargs)
        dist.init_process_group = noted_init

        @pytest.fixture
        def current(): return os.environ["PYTEST_CURRENT_TEST"]

        @pytest.mark.ranks(2)
        def test_a(current):
            assert set(os.environ) - names == set()
            assert current == "test_a.py::test_a (setup)"
        """,
    )
    assert project.run("test", "test_a.py").outcomes == {"test_a": "passed"}


@pytest.mark.parametrize("flags", [[], ["--reuse"]], ids=["fresh", "reused"])
def test_a_warning_that_is_an_error_counts_at_a_ranks_last_collection(project, flags):
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error")
    project.write(
        "test_a.py",
        """
        import gc, pytest
        @pytest.mark.ranks(2)
        def test_leaks(world):
            gc.disable()
            if world.rank == 1:
                cycle = [open(__file__)]
                cycle.append(cycle)
        @pytest.mark.ranks(2)
        def test_tidy(): pass
        """,
    )
    ran = project.run("test", ".", *flags)
    assert ran.outcomes == {"test_leaks": "error", "test_tidy": "passed"}
    assert ran.cases["test_leaks"].message.startswith("rank 1")
    assert "ResourceWarning: unclosed file" in ran.cases["test_leaks"].text
