"""Which imports are done once, and that no test can tell. The libraries here are made up."""

import ast
import textwrap
import time
from datetime import datetime

import pytest

from ci_lib.warm import watching

SLOW = "import os, time\ntime.sleep(0.06)\nsum(range(2_000_000))\n"
# Native code is not watched, so counting an import this way does not keep it from being shared.
COUNTED = """\
import ctypes, os
libc = ctypes.CDLL(None)
fd = libc.open(os.environb[b"SCRATCH"] + b"/{0}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
libc.write(fd, b"x", 1), libc.close(fd)
"""
SPAWNING = """
import multiprocessing, subprocess, sys, pytest

def send_result(function, pipe):
    pipe.send(function())

def in_child(function):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("spawn").Process(target=send_result, args=(function, theirs))
    child.start()
    child.join()
    assert child.exitcode == 0
    return ours.recv()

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


def test_a_library_is_imported_once_for_the_tests_and_once_for_each_hash_seed(project, library):
    library("heavy")
    library("unused")
    body = """
        import heavy
        def child(): return heavy.__name__
        @pytest.mark.parametrize("turn", range(3))
        def test_a(turn): assert in_child(child) == in_child(child) == in_child(child) == "heavy"
        def never(): import unused
    """
    write_tests(project, body)
    ran = project.run("test", ".")
    assert (ran.code, imports_of(project, "heavy"), imports_of(project, "unused")) == (0, 3, 0)
    assert "started cold" not in ran.output


def test_files_that_start_no_process_are_imported_once(project):
    for name in "abc":
        project.write(f"test_{name}.py", COUNTED.format("files") + f"def test_{name}(): pass")
    assert (project.run("test", ".").code, imports_of(project, "files")) == (0, 3)


def test_what_comes_before_an_import_that_cannot_be_shared_still_is(project, library):
    library("heavy")
    project.write("own.py", "import os, heavy\nPID = os.getpid()\n" + SLOW + COUNTED.format("own"))
    body = """
        @pytest.mark.parametrize("turn", range(3))
        def test_a(turn): assert not in_program("import os, own; assert own.PID == os.getpid()").returncode
    """
    write_tests(project, body)
    ran = project.run("test", ".")
    # One recorder finds out how far it may go, and a second one goes that far.
    assert (ran.code, imports_of(project, "heavy"), imports_of(project, "own")) == (0, 2, 3)
    assert "3 processes could not share all first imports" in ran.output
    assert "s): the import of own reads the process's id" in ran.output


def test_an_import_may_wait_for_the_test(project, library):
    library("waiting", "while not os.path.exists('go'): time.sleep(0.1)")
    body = """
        def test_a():
            with subprocess.Popen([sys.executable, "-c", "import waiting"]) as child:
                open("go", "w").close()
            assert child.returncode == 0
    """
    write_tests(project, body)
    assert project.run("test", ".").code == 0


@pytest.mark.parametrize(
    "line",
    [
        "VALUE = __import__('os').getpid()",
        "VALUE = __import__('random').random()",
        "VALUE = __import__('uuid').uuid4()",
        "VALUE = __import__('datetime').datetime.now().microsecond",
        "with open('count', 'a+') as file: file.write('x'); VALUE = file.tell()",
        "VALUE = open('changing').read()",
    ],
    ids=["pid", "random", "uuid", "clock", "writes", "reads"],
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


@pytest.mark.parametrize(
    ("use", "why"),
    [
        ("with socket.socket() as own: own.bind(('127.0.0.1', 0))", ""),
        (
            "with socket.create_server(('127.0.0.1', 0)) as own: PORT = own.getsockname()",
            "reads a socket's port",
        ),
        ("socket.socket(socket.AF_UNIX).bind('address'), os.remove('address')", "calls socket.bind"),
    ],
    ids=["any port", "a free port", "a file"],
)
def test_an_import_may_bind_a_socket_if_it_learns_and_leaves_nothing(project, library, use, why):
    library("probing", f"import socket\n{use}\n{SLOW}{COUNTED.format('after')}")
    write_tests(
        project, "def test_a(): assert not any(in_program('import probing').returncode for _ in 'abc')"
    )
    ran = project.run("test", ".", env={"PYTHONHASHSEED": "1"})
    assert (ran.code, imports_of(project, "after")) == (0, 3 if why else 1)
    assert (f"the import of probing {why}" in ran.output) == bool(why)


@pytest.mark.parametrize(
    ("read", "is_date"),
    [
        (lambda: time.strftime("%Y-%m-%d"), True),
        (lambda: time.localtime().tm_year, True),
        (lambda: datetime.now().year, True),
        (lambda: time.strftime("%Y %S"), False),
        (lambda: time.strftime("%-S"), False),
        (lambda: time.localtime().tm_sec, False),
        (lambda: [now := datetime.now(), now.year], False),
        (lambda: time.time(), False),
        (lambda: time.gmtime(None), False),
        (lambda: time.gmtime(0), None),
        (lambda: time.strftime("%S", (2000, 1, 1, 0, 0, 0, 0, 1, 0)), None),
    ],
)
def test_a_read_of_the_date_alone_is_told_from_a_read_of_the_time(read, is_date):
    noted = []
    with watching.on_clock(lambda: noted.append(False), lambda: noted.append(True)):
        read()
    assert noted == ([] if is_date is None else [is_date])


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
            done = in_program("import os, loud; print(os.getenv('SET_BY_LIBRARY'))")
            assert done.stdout.split("\\n") == ["printed", "yes", "at exit", ""]
            assert "UserWarning: warned" in done.stderr
        def test_again(): test_a()
        def test_another_program():
            assert in_child(__import__("os").getcwd) and not in_program("import json").stdout
    """
    write_tests(project, body)
    assert (project.run("test", ".").code, imports_of(project, "loud")) == (0, 1)


def test_ignored_signals_are_passed_on(project, library):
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
    assert project.run("test", ".", under=["nohup"]).code == 0


def test_a_variable_that_a_test_sets_gives_one_more_snapshot(project, library):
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
    assert (project.run("test", ".").code, imports_of(project, "tuned")) == (0, 3)


@pytest.mark.slow
def test_an_attempt_is_void_if_torch_was_preloaded_too_early(project):
    program = """
        import os, sys
        if sys.argv[1:]:
            os.environ["PYTORCH_JIT"] = "0"
        import torch
        assert torch.jit._state._enabled
    """
    project.write("program.py", program)
    body = """
        order = []
        def test_first():
            order.append(1)
            subprocess.check_call([sys.executable, "program.py"])
        def test_must_fail():
            assert order == [1]
            subprocess.check_call([sys.executable, "program.py", "without"])
    """
    write_tests(project, body)
    first, second = project.run("test", "."), project.run("test", ".")
    assert first.outcomes == second.outcomes == {"test_first": "passed", "test_must_fail": "failure"}
    assert "test_must_fail runs again, cold" in first.output
    assert "a warm start did not hold: PYTORCH_JIT was changed" in first.cases["test_must_fail"].text
    assert "runs again" not in second.output


@pytest.mark.slow
@pytest.mark.parametrize(("first", "is_warm"), [("numpy", True), ("json", False)])
def test_a_variable_for_openmp_matters_only_before_the_runtime_is_loaded(project, library, first, is_warm):
    """scikit-learn sets this one, and then imports more of NumPy."""
    library("learning", "os.environ['KMP_DUPLICATE_LIB_OK'] = 'True'\nimport numpy.random")
    body = f"""
        def test_a():
            assert not in_program("import numpy").returncode and not in_program("import numpy.random").returncode
            assert not in_program("import {first}, learning").returncode
    """
    write_tests(project, body)
    ran = project.run("test", "test_a.py", env={"PYTHONHASHSEED": "1"})
    assert (ran.code, "KMP_DUPLICATE_LIB_OK was changed" not in ran.output) == (0, is_warm)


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
    assert project.run("test", ".").code == 0


def test_the_end_says_what_started_cold(project, library):
    library("heavy")
    body = """
        def test_a():
            for _ in range(2):
                subprocess.run(f"true; {sys.executable} -c 'import heavy'; true", shell=True, check=True)
            subprocess.run([sys.executable, "-O", "-c", "import heavy"], check=True)
            in_program("pass"), in_program("import heavy")
    """
    write_tests(project, body)
    output = project.run("test", ".").output
    assert "3 processes started cold, and spent 0." in output
    assert "s): started by a shell" in output
    assert "s): the interpreter is given the option -O" in output
    assert "2 other new interpreters spent" in output
    assert "1 (0.0 s): it was not known to import anything slow" in output
    assert "s): a new warm parent, since a test started a program that is not this Python" in output


@pytest.mark.parametrize("content", ["{", '{"suites": {"test": {"programs": 3}}}', "[" * 100_000])
def test_a_damaged_record_costs_only_time(project, content):
    project.write("test_a.py", "def test_a(): pass")
    project.write("ci-results/imports.json", content)
    assert project.run("test", ".").code == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "preparation",
    [
        "import builtins\nreal = __import__\ndef guard(name, *args, **more):\n"
        "    if name == 'numpy': print('seen'); builtins.__import__ = real\n"
        "    return real(name, *args, **more)\nbuiltins.__import__ = guard",
        "import platform\nplatform.system = lambda real=platform.system: print('seen') or real()",
    ],
    ids=["import", "patch"],
)
def test_what_a_program_replaces_reaches_the_import_of_torch(project, preparation):
    project.write("program.py", f"{preparation}\nimport torch")
    write_tests(
        project, "def test_a(): assert b'seen' in subprocess.check_output([sys.executable, 'program.py'])"
    )
    assert project.run("test", "test_a.py").code == 0


@pytest.mark.slow
def test_ranks_share_nothing_that_a_library_drew(project, library):
    library("named", "import uuid\nNAME = uuid.uuid4().hex")
    library("drawing", "import random\ndraw = random.Random().random")
    body = """
        import pytest, torch._dynamo, torch.distributed as dist, {0}
        @pytest.mark.ranks(2)
        def test_{0}():
            values = [None, None]
            dist.all_gather_object(values, {1})
            assert values[0] != values[1]
    """
    for name, value in (
        ("named", "named.NAME"),
        ("drawing", "drawing.draw()"),
        ("sympy", "sympy.randprime(2, 2**40)"),
    ):
        project.write(f"test_{name}.py", body.format(name, value))
    ran = project.run("test", ".")
    assert (ran.code, ran.output.count("each rank imports")) == (0, 1)
    assert "test_named.py itself, which is slower: the import of named read random bytes" in ran.output


@pytest.mark.slow
def test_torch_may_be_imported_where_sys_modules_is_restored(project):
    body = """
        import sys, pytest
        from unittest import mock
        with mock.patch.dict(sys.modules, {"vendor": mock.Mock()}):
            import torch
        def test_plain(): assert torch.ones(1).item() == 1
        @pytest.mark.ranks(2)
        def test_marked(world): torch.distributed.barrier()
    """
    project.write("test_a.py", body)
    assert project.run("test", ".").outcomes == {"test_plain": "passed", "test_marked": "passed"}


def test_a_test_finds_no_warm_parent_among_its_children(project, library):
    library("heavy")
    project.write(
        "lister", '#!/bin/sh\ngrep -l "^PPid:.$1$" /proc/[0-9]*/status | xargs grep -h ^Name: >names\n'
    )
    (project.folder / "lister").chmod(0o755)
    body = """
        import contextlib, os
        def parent_of(pid):
            with contextlib.suppress(OSError):
                return int(open(f"/proc/{pid}/stat").read().rpartition(") ")[2].split()[1])
        def by_scan():
            return [pid for pid in os.listdir("/proc") if pid.isdecimal() and parent_of(pid) == os.getpid()]
        def by_children_file():
            return open(f"/proc/self/task/{os.getpid()}/children").read().split()
        def listed_besides_the_lister():
            names = open("names").read().split()[1::2]
            names.remove("lister")
            return names
        def by_subprocess():
            subprocess.run(["./lister", str(os.getpid())])
            return listed_besides_the_lister()
        def by_shell():
            os.system(f"exec ./lister {os.getpid()}")
            return listed_besides_the_lister()
        def by_posix_spawn():
            os.waitpid(os.posix_spawn("./lister", ["lister", str(os.getpid())], os.environ), 0)
            return listed_besides_the_lister()
        @pytest.mark.parametrize("look", [by_scan, by_children_file, by_subprocess, by_shell, by_posix_spawn])
        def test_a(look):
            assert not in_program("import heavy").returncode and not in_program("import heavy").returncode
            assert look() == []
    """
    write_tests(project, body)
    assert project.run("test", ".").code == 0


def test_a_program_that_a_librarys_import_starts_leaves_the_warm_parents(project, library):
    library("heavy")
    library("probing", "import subprocess\nsubprocess.run(['true'])")
    body = """
        def test_a():
            assert not in_program("import heavy").returncode and not in_program("import heavy").returncode
            import probing
            assert not in_program("import heavy").returncode
    """
    write_tests(project, body)
    assert (project.run("test", ".").code, imports_of(project, "heavy")) == (0, 2)


HASHES = """
    import heavy, os
    def child(): return hash("text")
    def by_subprocess(): return in_program("import heavy; print(hash('text'))").stdout
    def test_a():
        shell = f"for turn in 1 2; do {sys.executable} -c 'print(hash(chr(65)))'; done"
        pairs = [(in_child(child), in_child(child)), (by_subprocess(), by_subprocess()), os.popen(shell).read().split()]
        print([[str(value).strip() for value in pair] for pair in pairs], file=open("hashes", "a"))
"""


def test_children_have_different_hash_seeds_and_the_runs_seed_repeats_them(project, library):
    library("heavy")
    write_tests(project, HASHES)
    for flags in (["--seed", "1"], ["--seed", "1", "--cold"], ["--seed", "2"]):
        assert project.run("test", ".", *flags).code == 0
    assert project.run("test", ".", "--seed", "1", env={"PYTHONHASHSEED": "1"}).code == 0
    warm, cold, other, fixed = map(ast.literal_eval, (project.folder / "hashes").read_text().splitlines())
    assert warm == cold != other
    assert all(first != second for first, second in warm)
    assert all(first == second for first, second in fixed)


def test_a_module_that_an_import_generates_may_be_found_in_a_copy(project, library):
    """An older torch does this, and a `spawn` child has its parent's folder on its path."""
    library(
        "generating",
        """
        import importlib, sys, tempfile
        sys.path.append(folder := tempfile.mkdtemp(dir=os.environ["SCRATCH"]))
        import colorsys
        with open(f"{folder}/generated.py", "w") as file: file.write("VALUE = 1")
        importlib.invalidate_caches()
        import generated
        """,
    )
    project.write("copy/generated.py", "VALUE = 1")
    project.write(
        "test_a.py", "import sys\nsys.path.insert(0, 'copy')\nimport generating\ndef test_a(): pass"
    )
    assert project.run("test", "test_a.py", "--preload", "generating").code == 0
    assert imports_of(project, "generating") == 1


def test_an_import_that_asks_for_the_processors_name_is_shared(project, library):
    """torch's test harness does, and `platform` then runs `uname`."""
    library(
        "asking", "import platform\nNAME = platform.platform()\ntime.sleep(0.06)\n" + COUNTED.format("after")
    )
    write_tests(
        project, "def test_a(): assert not any(in_program('import asking').returncode for _ in 'abc')"
    )
    assert project.run("test", ".", env={"PYTHONHASHSEED": "1"}).code == 0
    assert imports_of(project, "after") == 1


def test_a_file_that_has_never_started_children_gets_no_warm_parent_in_advance(project, library):
    library("heavy")
    write_tests(project, "def test_a(): pass")
    assert project.run("test", "test_a.py").code == 0
    write_tests(project, "def test_a(): assert not in_program('import heavy').returncode")
    runs = [project.run("test", "test_a.py", env={"PYTHONHASHSEED": "1"}) for _ in range(2)]
    assert [(ran.code, "new interpreter" in ran.output) for ran in runs] == [(0, True), (0, False)]
