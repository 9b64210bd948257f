"""One launcher after another uses the same warm parents, and neither the test nor the ranks can tell."""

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
