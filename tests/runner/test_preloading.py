"""Which imports are done once, and that no test can tell. The libraries here are made up."""

import json
import textwrap
import types

import pytest

from ci_lib.worker.forking.side_effects import Bindings

SLOW = "import time\nend = time.process_time() + 0.12\nwhile time.process_time() < end: pass\n"
# An import is no side effect when it is counted through `os.open`, which nothing watches.
COUNTED = "import os\nfd = os.open(os.environ['SCRATCH'] + '/{0}', os.O_WRONLY | os.O_CREAT | os.O_APPEND)\nos.write(fd, b'x'); os.close(fd)\n"  # noqa: E501
SPAWNING = """
import multiprocessing, subprocess, sys, pytest

def in_child(function, method="spawn"):
    with multiprocessing.get_context(method).Pool(1) as pool:
        return pool.apply(function)

def in_program(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
"""


@pytest.fixture
def library(project):
    folder = project.scratch / "site-packages"
    folder.mkdir()
    project.env["PYTHONPATH"] = str(folder)

    def library(name, body=""):
        (folder / f"{name}.py").write_text(SLOW + COUNTED.format(name) + textwrap.dedent(body))

    return library


def imports_of(project, name):
    file = project.scratch / name
    count = file.stat().st_size if file.exists() else 0
    file.unlink(missing_ok=True)
    return count


def write_tests(project, body, name="test_a.py"):
    project.write(name, SPAWNING + textwrap.dedent(body))


def test_a_library_is_imported_once_for_tests_and_children(project, library):
    library("heavy")
    library("unused")
    for name in "ab":
        body = f"""
            import heavy
            def child(): return heavy.__name__
            @pytest.mark.parametrize("method", ["spawn", "forkserver"])
            def test_{name}(method):
                assert in_child(child, method) == "heavy"
                assert not in_program("import heavy").returncode
            def never(): import unused
        """
        write_tests(project, body, f"test_{name}.py")
    ran = project.run("test", ".")
    assert (ran.code, imports_of(project, "heavy"), imports_of(project, "unused")) == (0, 1, 0)
    assert "cold" not in ran.output


def test_a_late_import_is_learned_and_remembered_and_forgotten(project, library):
    library("late")
    body = """
        def child():
            import late
        @pytest.mark.parametrize("turn", range(5))
        def test_a(turn): in_child(child)
    """
    write_tests(project, body)
    assert (project.run("test", ".").code, imports_of(project, "late")) == (0, 2)
    assert (project.run("test", ".").code, imports_of(project, "late")) == (0, 1)
    write_tests(project, body.replace("import late", "pass"))
    assert project.run("test", ".").code == 0
    assert "late" not in json.dumps(json.loads((project.folder / "ci-results/imports.json").read_text()))


def test_files_that_start_no_process_are_imported_once(project):
    for name in "abc":
        project.write(f"test_{name}.py", COUNTED.format("files") + f"def test_{name}(): pass")
    assert (project.run("test", ".").code, imports_of(project, "files")) == (0, 3)


PROBE = "import tempfile\nwith tempfile.TemporaryDirectory() as folder: open(folder + '/a.c', 'w').close()\n"


def test_only_a_slow_module_of_the_project_is_preloaded(project):
    project.write("slow.py", SLOW + PROBE + COUNTED.format("slow"))
    project.write("quick.py", COUNTED.format("quick"))
    body = """
        import slow, quick
        def child(): pass
        @pytest.mark.parametrize("turn", range(4))
        def test_a(turn): in_child(child)
    """
    write_tests(project, body)
    assert project.run("test", ".").code == 0
    assert (imports_of(project, "slow"), imports_of(project, "quick")) == (2, 5)


@pytest.mark.parametrize(
    "line",
    [
        "VALUE = __import__('os').getpid()",
        "VALUE = __import__('random').random()",
        "VALUE = __import__('uuid').uuid4()",
        "with open('count', 'a+') as file: file.write('x'); VALUE = file.tell()",
        "VALUE = open('changing').read()",
    ],
    ids=["pid", "random", "uuid", "writes", "reads"],
)
def test_a_slow_module_that_differs_each_time_still_does(project, line):
    project.write("slow.py", SLOW + line)
    project.write("changing", "")
    body = """
        import slow
        def child(): return slow.VALUE
        def test_a():
            values = set()
            for turn in range(3):
                with open("changing", "w") as file: file.write(str(turn))
                values.add(in_child(child))
            assert len(values) == 3
    """
    write_tests(project, body)
    assert project.run("test", ".").code == 0


def test_what_an_import_does_happens_when_the_program_imports(project, library):
    library(
        "loud",
        """
        import atexit, sys, warnings
        os.environ["SET_BY_LIBRARY"] = "yes"
        print("printed")
        warnings.warn("warned")
        atexit.register(print, "at exit")
        """,
    )
    body = """
        def test_a():
            done = in_program("import os; print(os.getenv('SET_BY_LIBRARY'))\\nimport loud; print(os.getenv('SET_BY_LIBRARY'))")
            assert done.stdout.split("\\n") == ["None", "printed", "yes", "at exit", ""]
            assert "UserWarning: warned" in done.stderr
        def test_again(): test_a()
        def test_another_program():
            assert in_child(__import__("os").getcwd) and not in_program("import json").stdout
    """  # noqa: E501
    write_tests(project, body)
    assert (project.run("test", ".").code, imports_of(project, "loud")) == (0, 1)


def test_a_variable_that_a_conftest_sets_gives_one_warm_parent(project, library):
    library("tuned", "MODE = os.environ.get('MODE')")
    project.write("conftest.py", "import os\ndef choose(): os.environ['MODE'] = 'fast'\nchoose()")
    for name in "abcd":
        body = f"""
            import tuned
            def child(): return tuned.MODE
            def test_{name}(): assert tuned.MODE == in_child(child) == "fast"
        """
        write_tests(project, body, f"test_{name}.py")
    ran = project.run("test", ".")
    assert (ran.code, imports_of(project, "tuned")) == (0, 3)  # the guess, the collection, the new parent
    assert "1 process started cold" in ran.output
    assert "MODE was changed, and importing tuned reads it" in ran.output
    assert (project.run("test", ".").code, imports_of(project, "tuned")) == (0, 2)


@pytest.mark.parametrize(
    "use",
    [
        "os.environ['FOLDER'] = FOLDER",  # as Inductor does with its cache's folder
        "os.environ['FOLDER'] = 'for a while'; os.environ['FOLDER'] = FOLDER",
    ],
)
def test_an_import_that_writes_back_what_it_read_does_not_undo_a_childs_value(project, library, use):
    library("caching", f"FOLDER = os.environ['FOLDER']\n{use}")
    body = """
        import os
        def child():
            os.environ["FOLDER"] = "its own"
            caching = __import__("cach" + "ing")
            return caching.FOLDER, os.environ["FOLDER"]
        @pytest.mark.parametrize("turn", range(3))
        def test_a(turn): assert in_child(child) == ("its own", "its own")
    """
    write_tests(project, body)
    assert project.run("test", ".", env={"FOLDER": "the caller's"}).code == 0


def test_a_library_may_import_from_a_folder_that_it_adds_to_the_path(project, library):
    (project.scratch / "generated.py").write_text("")
    library("generating", "import sys; sys.path.append(os.environ['SCRATCH']); import generated")
    body = """
        import generating
        def child(): return generating.generated.__name__
        def test_a(): assert in_child(child) == in_child(child) == "generated"
    """
    write_tests(project, body)
    ran = project.run("test", ".")
    assert (ran.code, imports_of(project, "generating"), "cold" in ran.output) == (0, 1, False)


def test_ignored_signals_are_passed_on_and_cost_no_import(project, library):
    """Under `nohup`, torchrun's own handlers change what its ranks inherit."""
    library("heavy")
    body = """
        import heavy, signal
        def test_a():
            code = "import heavy, signal as s; print(s.getsignal(1) == s.SIG_IGN, s.getsignal(2) == s.SIG_IGN)"
            assert in_program(code).stdout.split()[0] == "True"
            signal.signal(signal.SIGHUP, print)
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            assert in_program(code).stdout == "False True\\n"
    """
    write_tests(project, body)
    assert (project.run("test", ".", under=["nohup"]).code, imports_of(project, "heavy")) == (0, 1)


def test_a_variable_that_a_test_sets_gives_one_warm_parent(project, library):
    library("tuned", "MODE = os.environ.get('MODE')")
    body = """
        import tuned
        def child(): return tuned.MODE
        @pytest.mark.parametrize("mode", ["a", "a", None, "a"])
        def test_a(mode, monkeypatch):
            if mode: monkeypatch.setenv("MODE", mode)
            assert in_child(child) == mode
    """
    write_tests(project, body)
    assert (project.run("test", ".").code, imports_of(project, "tuned")) == (0, 2)


def test_a_test_runs_again_cold_when_its_child_sets_a_variable_too_late(project, library):
    library("tuned", "MODE = os.environ.get('MODE')")
    body = """
        import os
        order = []
        def plain():
            import tuned
            return tuned.MODE
        def tuning():
            os.environ["MODE"] = "fast"
            return plain()
        def test_first():
            order.append(1)
            assert in_child(plain) is None
        def test_second(): assert order == [1] and in_child(tuning) == "fast"
        def test_must_fail(): assert in_child(tuning) is None
    """
    write_tests(project, body)
    expected = {"test_first": "passed", "test_second": "passed", "test_must_fail": "failure"}
    first, second = project.run("test", "."), project.run("test", ".")
    assert (first.outcomes, second.outcomes) == (expected, expected)
    assert "test_second runs again, cold" in first.output
    assert "runs again" not in second.output


def test_a_library_that_patches_another_stays_away_from_other_programs(project, library):
    library("base", "def answer(): return 'plain'")
    library("patcher", "import base\nbase.answer = lambda: 'patched'")
    body = """
        import base, patcher
        def test_a():
            assert base.answer() == "patched"
            assert in_program("import base; print(base.answer())").stdout == "plain\\n"
            assert in_program("import patcher, base; print(base.answer())").stdout == "patched\\n"
    """
    write_tests(project, body)
    assert project.run("test", ".").code == 0


def test_stand_ins_and_source_folders_take_a_librarys_place(project, library):
    library("dependent", "try:\n    import absent\nexcept ImportError:\n    absent = None")
    library("installed", "WHERE = 'library'")
    project.write("src/installed.py", "WHERE = 'source'")
    project.write(
        "conftest.py",
        """
        import sys
        from unittest import mock
        def prepare():
            sys.modules["absent"] = mock.Mock()
            sys.path.insert(0, "src")
        prepare()
        """,
    )
    project.write(
        "test_a.py",
        "import dependent, installed\ndef test_a(): assert dependent.absent and installed.WHERE == 'source'",
    )
    assert project.run("test", ".").code == 0


def test_a_library_that_starts_a_thread_is_imported_by_each_process(project, library):
    library(
        "threaded",
        "import threading\nthread = threading.Thread(target=time.sleep, args=[600], daemon=True)\nthread.start()",
    )
    body = """
        import threaded
        def child(): return threaded.thread.is_alive()
        def test_a(): assert child() and in_child(child)
    """
    write_tests(project, body)
    ran = project.run("test", ".")
    assert ran.code == 0
    assert "each process imports threaded itself, which is slower: the import started threads" in ran.output


def test_the_end_says_what_started_cold(project, library):
    library("heavy")
    body = """
        def test_a():
            for _ in range(2):
                subprocess.run(f"true; {sys.executable} -c 'import heavy'; true", shell=True, check=True)
            subprocess.run([sys.executable, "-O", "-c", "import heavy"], check=True)
    """
    write_tests(project, body)
    output = project.run("test", ".").output
    assert "3 processes started cold, and spent 0." in output
    assert "s): started by a shell" in output
    assert "s): the interpreter is given the option -O" in output


@pytest.mark.parametrize("content", ["{", '{"suites": {"test": {"programs": 3}}}', "[" * 100_000])
def test_a_damaged_record_costs_only_time(project, content):
    project.write("test_a.py", "def test_a(): pass")
    project.write("ci-results/imports.json", content)
    assert project.run("test", ".").code == 0


@pytest.mark.parametrize(("by", "counts"), [("setuptools.monkey", False), ("other", True)])
def test_setuptools_may_change_the_distutils_that_it_ships(by, counts):
    module, bindings = types.ModuleType("distutils.core"), Bindings()
    module.Command = type("Command", (), {})
    bindings.note(module.__name__, module)
    module.Command = type("Command", (), {"__module__": by})
    assert bool(list(bindings.replaced({by}, default=""))) == counts


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "is_cold"),
    [
        ("SEEN = 'ours'", False),
        ("import torch\nSEEN = torch.compile.__name__", True),
        ("import helper\nSEEN = helper.seen()", True),
        ("import importlib\nSEEN = importlib.import_module('torch').compile.__name__", True),
        ("import sys\nSEEN = sys.modules['torch'].compile.__name__ if 'torch' in sys.modules else ''", True),
        ("import sys\nSEEN = (torch := sys.modules.get('torch')) and torch.compile.__name__", True),
    ],
)
def test_a_change_to_torch_matters_only_to_a_library_that_can_see_it(project, library, source, is_cold):
    library("helper", "import torch\ndef seen(): return torch.compile.__name__")
    library("late", source)
    script = "import torch, helper\ndef ours(): pass\ntorch.compile = ours\nimport late\n"
    project.write("program.py", script + "assert late.SEEN == 'ours'")
    write_tests(project, "import late\ndef test_a(): subprocess.check_call([sys.executable, 'program.py'])")
    ran = project.run("test", "test_a.py")
    assert (ran.code, "before it imported late" in ran.output) == (0, is_cold)
