"""One launcher or test file after another uses the same warm parents, and neither the test nor the ranks can tell."""

import re

import pytest

from tests.warm.test_sharing import COUNTED, SLOW

pytestmark = pytest.mark.slow

RANK = """
    import counted, json, os, sys, time
    if sys.argv[1] == "leaves" and (orphan := os.fork()) == 0:
        os.execvp("sleep", ["sleep", "600"])
    with open(f"seen.{os.environ['RANK']}.new", "w") as file:
        json.dump([os.getppid(), hash("text"), orphan if sys.argv[1] == "leaves" else os.getpid()], file)
    os.rename(file.name, file.name.removesuffix(".new"))
    time.sleep(600 if sys.argv[1] == "hangs" else 0)
    while not (os.path.exists("seen.0") and os.path.exists("seen.1")):
        time.sleep(0.01)
    sys.exit(sys.argv[1] == "fails")
"""
TESTS = """
    import json, os, signal, subprocess, sys, time
    import pytest

    def launch(ending):
        words = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "rank.py", ending]
        return subprocess.Popen([sys.executable, "-m", "torch.distributed.run", *words])

    def ranks_of(launcher):
        seen = []
        for file in ("seen.0", "seen.1"):
            while not os.path.exists(file):
                time.sleep(0.01)
            with open(file) as text:
                seen.append(json.load(text))
        assert seen[0][0] == seen[1][0] == launcher.pid
        assert seen[0][1] != seen[1][1]
        return [rank[2] for rank in seen]

    def parent_of(pid):
        with open(f"/proc/{pid}/stat") as file:
            return int(file.read().rpartition(") ")[2].split()[1])

    @pytest.fixture(autouse=True)
    def clean():
        yield
        for file in ("seen.0", "seen.1"):
            os.remove(file)

    @pytest.mark.parametrize("turn", range(2))
    def test_passes(turn):
        launcher = launch("passes")
        assert launcher.wait() == 0
        ranks_of(launcher)

    def test_fails():
        launcher = launch("fails")
        assert launcher.wait() == 1
        ranks_of(launcher)

    def test_orphans_do_not_come_to_the_test():
        launcher = launch("leaves")
        assert launcher.wait() == 0
        for orphan in ranks_of(launcher):
            assert parent_of(orphan) != os.getpid()
            os.kill(orphan, signal.SIGKILL)

    def test_the_library_was_imported_once_for_each_hash_seed():
        test_passes(0)
        assert os.path.getsize(os.environ["SCRATCH"] + "/counted") == 2

    def test_a_killed_launcher_hands_nothing_over():
        launcher = launch("hangs")
        ranks = ranks_of(launcher)
        launcher.kill()
        assert launcher.wait() == -signal.SIGKILL
        for rank in ranks:
            assert parent_of(rank) != os.getpid()
            os.kill(rank, signal.SIGKILL)

    def test_no_standby_is_found_among_the_children():
        test_passes(0)
        assert open(f"/proc/self/task/{os.getpid()}/children").read() == ""
"""


def test_launchers_share_their_warm_parents(project):
    project.write("counted.py", SLOW + COUNTED.format("counted"))
    project.write("rank.py", RANK)
    project.write("test_a.py", TESTS)
    ran = project.run("test", "test_a.py")
    assert (ran.code, list(ran.outcomes.values())) == (0, ["passed"] * 7), ran.output
    assert "left" not in ran.output


def test_a_script_that_spawns_is_a_launcher_from_its_second_run(project):
    program = """
        import slow, multiprocessing, os, sys, torch

        def child():
            assert os.getppid() == multiprocessing.parent_process().pid

        if __name__ == "__main__":
            children = [multiprocessing.get_context("spawn").Process(target=child) for _ in range(2)]
            for process in children:
                process.start()
            for process in children:
                process.join()
            with open(f"/proc/self/task/{os.getpid()}/stat") as file:
                print(file.read().rpartition(") ")[2].split()[19])  # when this process was forked
            sys.exit(any(process.exitcode for process in children))
    """
    tests = """
        import os, subprocess, sys, time

        def was_forked_earlier():
            now = time.clock_gettime(time.CLOCK_BOOTTIME) * os.sysconf("SC_CLK_TCK")
            return int(subprocess.check_output([sys.executable, "program.py"])) < int(now) - 1

        def test_a():
            assert [was_forked_earlier() for _ in range(4)] == [False, False, True, True]
    """
    project.write("slow.py", SLOW)
    project.write("program.py", program)
    project.write("test_a.py", tests)
    ran = project.run("test", "test_a.py", env={"PYTHONHASHSEED": "1"})
    assert ran.code == 0, ran.output


def test_selection_sees_the_ranks_of_every_launcher_and_ends_no_snapshot(project):
    tests = """
        import subprocess, sys, pytest

        @pytest.mark.parametrize("turn", range(2))
        def test_a(turn):
            words = ["--nproc-per-node=2", "--master-addr=127.0.0.1", "rank.py"]
            subprocess.check_call([sys.executable, "-m", "torch.distributed.run", *words])
    """
    project.write("counted.py", SLOW + COUNTED.format("counted"))
    project.write("lab.py", "def f(): return 1")
    project.write("rank.py", "import counted, lab\nassert lab.f() == 1")
    project.write("test_a.py", tests)
    assert project.run("test", "test_a.py", "--affected").code == 0
    assert (project.scratch / "counted").stat().st_size == 2
    project.write("lab.py", "def f(): return 2")
    assert list(project.run("test", "test_a.py", "--affected").outcomes.values()) == ["failure"] * 2


DRIVERS = """
    import counted, multiprocessing, os, sys
    import pytest

    def run_all(target, count):
        context = multiprocessing.get_context("spawn")
        results = context.SimpleQueue()
        children = [context.Process(target=target, args=(results,)) for _ in range(count)]
        for child in children:
            child.start()
        found = [results.get() for _ in children]
        for child in children:
            child.join()
        assert [child.exitcode for child in children] == [0] * count
        return found

    def rank(results):
        results.put((os.getppid(), hash("text"), os.environ["WHICH"]))

    def driver(results):
        assert not hasattr(counted, "mark")
        counted.mark = True
        results.put((os.getpid(), os.getppid(), os.environ["WHICH"], run_all(rank, 2)))

    @pytest.mark.parametrize("turn", "0123")
    def test_a(turn, monkeypatch):
        monkeypatch.setenv("WHICH", turn)
        [(pid, parent, its_turn, ranks)] = run_all(driver, 1)
        assert (parent, its_turn) == (os.getpid(), turn)
        assert [(rank[0], rank[2]) for rank in ranks] == [(pid, turn)] * 2
        assert ranks[0][1] != ranks[1][1]
"""


def test_the_children_of_spawn_children_share_their_warm_parents(project):
    """The first driver shows that there are any. With it, the library is imported for two seeds twice."""
    project.write("counted.py", SLOW + COUNTED.format("counted"))
    project.write("test_a.py", DRIVERS)
    ran = project.run("test", "test_a.py")
    assert (ran.code, list(ran.outcomes.values())) == (0, ["passed"] * 4), ran.output
    assert (project.scratch / "counted").stat().st_size == 1 + 1 + 2 + 2
    assert "6 new interpreters spent" in ran.output
    assert "4 new interpreters spent" in project.run("test", "test_a.py").output


def test_a_standby_whose_launcher_ends_during_a_start_is_not_found_among_the_children(project):
    """The test process adopts orphans while it asks for a child, which can take seconds."""
    tests = """
        import multiprocessing, os, time
        from ci_lib.linux.processes import adopting_orphans

        def driver(pipe):
            pipe.send(multiprocessing.get_context("spawn").Process.__name__)
            time.sleep(600)

        def test_a():
            ours, theirs = multiprocessing.Pipe()
            launcher = multiprocessing.get_context("spawn").Process(target=driver, args=(theirs,))
            launcher.start()
            ours.recv()
            with adopting_orphans():
                launcher.kill()
                launcher.join()
            tracker = multiprocessing.resource_tracker._resource_tracker._pid
            assert open(f"/proc/self/task/{os.getpid()}/children").read().split() == [str(tracker)]
    """
    project.write("test_a.py", tests)
    ran = project.run("test", "test_a.py", env={"PYTHONHASHSEED": "1"})
    assert ran.code == 0, ran.output


def test_a_child_that_has_only_just_started_is_not_taken_for_a_standby(project):
    tests = """
        import multiprocessing, os

        def driver():
            return multiprocessing.Process

        def test_a():
            for _ in range(10):
                launcher = multiprocessing.get_context("spawn").Process(target=driver)
                launcher.start()
                with open(f"/proc/{launcher.pid}/comm") as name:
                    assert "ci-lib" not in name.read()
                os.listdir("/proc")
                launcher.join()
                assert launcher.exitcode == 0
    """
    project.write("test_a.py", tests)
    assert project.run("test", "test_a.py").code == 0


FILE = """
    import multiprocessing, os, subprocess, sys
    import lab

    def child(results):
        results.put((os.getppid(), hash("text"), os.environ["CI_LIB_GANG"]))
        assert lab.value() == 1

    def test_{name}():
        assert not hasattr(lab, "mark") and "ci-lib" not in open("/proc/self/comm").read()
        lab.mark = True
        context = multiprocessing.get_context("spawn")
        results = context.SimpleQueue()
        children = [context.Process(target=child, args=(results,)) for _ in range(2)]
        for process in children:
            process.start()
        first, second = results.get(), results.get()
        for process in children:
            process.join()
        assert first[0] == second[0] == os.getpid() and first[1] != second[1]
        assert first[2] == second[2] == os.environ["CI_LIB_GANG"]
        {end}
"""
SEED = "s): a warm parent for another hash seed"


def test_files_share_the_warm_parent_of_the_second_hash_seed(project):
    project.write("lab.py", "def value(): return 1")
    leak = "open('leak', 'w').write(str(subprocess.Popen([sys.executable, 'sleeps.py']).pid))"
    project.write("sleeps.py", "import time\ntime.sleep(600)")
    is_gone = "assert not os.path.exists('/proc/' + open('leak').read())"
    for name, end in {"a": leak, "b": is_gone, "c": ""}.items():
        project.write(f"test_{name}.py", FILE.format(name=name, end=end))
    ran = project.run("test", ".", "--affected")
    assert (ran.code, list(ran.outcomes.values())) == (0, ["passed"] * 3), ran.output
    assert re.search(rf"  1 \(\S+ {re.escape(SEED)}", ran.output)
    assert ran.output.count("leak:") == 1
    assert not project.processes()

    # Only the children call the function.
    project.write("lab.py", "def value(): return 2")
    ran = project.run("test", ".", "--affected")
    assert list(ran.outcomes.values()) == ["failure"] * 3


def test_files_keep_their_warm_parents_though_they_import_more(project):
    """Two files show that a module is worth preloading. The third makes the parents that it inherits import it."""
    project.write("lab.py", "def value(): return 1")
    for name in "ab":
        project.write(f"test_{name}.py", FILE.format(name=name, end="import numpy.f2py"))
    fixture = "\n    def setup_module(): import numpy.f2py\n"
    project.write("test_c.py", FILE.format(name="c", end="") + fixture)
    ran = project.run("test", ".")
    assert ran.code == 0, ran.output
    assert re.search(rf"  1 \(\S+ {re.escape(SEED)}", ran.output)
    assert "started cold" not in ran.output


def test_a_file_that_crashes_or_lists_its_children_passes_nothing_on(project):
    project.write("lab.py", "def value(): return 1")
    tracker = "str(multiprocessing.resource_tracker._resource_tracker._pid)"
    listing = f"assert open(f'/proc/self/task/{{os.getpid()}}/children').read().split() == [{tracker}]"
    for name, end in {"a": "os._exit(1)", "b": "", "c": listing, "d": ""}.items():
        project.write(f"test_{name}.py", FILE.format(name=name, end=end))
    ran = project.run("test", ".")
    assert [outcome == "passed" for outcome in ran.outcomes.values()] == [False, True, True, True]
    assert re.search(rf"  3 \(\S+ {re.escape(SEED)}", ran.output)
    assert "leak:" not in ran.output
