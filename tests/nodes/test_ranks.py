"""Real ranks on hosts that share no network, clock or folder."""

import contextlib
import json
import os
import re
import subprocess
import sys

import pytest

from tests.nodes.hosts import Hosts
from tests.support import missing, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("nodes")]

MARKED = """
    import ctypes, multiprocessing, os, socket, subprocess, time, pytest, torch, torch.distributed as dist

    @pytest.mark.ranks(1, 2, 3, 4)
    def test_sum(world):
        total, seen = torch.ones(1), [None] * world.size
        dist.all_reduce(total)
        dist.all_gather_object(seen, socket.gethostname())
        assert total.item() == world.size
        assert seen == ["host0"] * ((world.size + 1) // 2) + ["host1"] * (world.size // 2)
        world.assert_same(torch.tensor(world.ports))

    @pytest.mark.ranks(4)
    def test_crash(world):
        print("last words of", world.rank)
        if world.rank == 3: ctypes.string_at(0)
        dist.barrier()

    @pytest.mark.ranks(2)
    @pytest.mark.timeout(8)
    def test_hang(world):
        if world.rank == 1: time.sleep(9999)
        dist.barrier()

    @pytest.mark.ranks(4)
    def test_mismatch(world):
        dist.all_reduce(torch.ones(4), op=dist.ReduceOp.MAX if world.rank == 2 else dist.ReduceOp.SUM)

    @pytest.mark.ranks(2)
    def test_deadlock(world):
        dist.recv(torch.ones(1), 1 - world.rank)

    @pytest.mark.ranks(2)
    def test_far_rank_leaves(world):
        if world.rank == 0: dist.barrier()

    @pytest.fixture
    def fail_in_turn(world):
        store = dist.distributed_c10d._get_default_store()

        def fail(first):
            if world.rank != first: store.wait(["torn down"])
            raise ValueError("first" if world.rank == first else "second")

        yield fail
        store.set("torn down", "")

    @pytest.mark.ranks(2)
    def test_far_rank_is_first(fail_in_turn): fail_in_turn(1)

    @pytest.mark.ranks(2)
    def test_near_rank_is_first(fail_in_turn): fail_in_turn(0)

    @pytest.mark.ranks(2)
    def test_far_child_dies_unseen(world):
        if world.rank == 1:
            child = multiprocessing.get_context("fork").Process(target=lambda: 1 / 0)
            child.start()
            child.join()

    @pytest.mark.ranks(2)
    def test_leak(world):
        if world.rank == 1: subprocess.Popen(["sleep", "9999"], start_new_session=True)

    @pytest.mark.ranks(2, reuse=True)
    @pytest.mark.parametrize("turn", range(3))
    def test_reused(world, turn):
        print("turn", turn)
        dist.barrier()
        assert (turn, world.rank) != (1, 1)

    def test_unmarked():
        assert socket.gethostname() == "host0"
"""
HOLDING = """
    import os, pathlib, time, pytest, torch.distributed as dist

    def test_fails(): assert False

    @pytest.mark.ranks(4)
    def test_holds(world):
        dist.barrier()
        pathlib.Path(os.environ["SCRATCH"], "began").touch()
        while True:
            dist.barrier()
            time.sleep(0.01)

    @pytest.mark.ranks(2)
    def test_later(world): pass
"""


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        hosts = Hosts(tmp_path_factory.mktemp("marked"), 2, stack).isolate()
        hosts.write("test_marked.py", MARKED)
        yield hosts, hosts.run("test", "test_marked.py")


@pytest.mark.parametrize(
    ("test", "outcome", "message"),
    [
        *((f"test_sum[ranks{size}]", "passed", "") for size in (1, 2, 3, 4)),
        ("test_crash", "error", r"rank 3: killed by SIGSEGV in test_crash \(test_marked.py:15\)"),
        ("test_hang", "error", r"rank 1: timed out after 8 s in test_hang .*rank 0 waits for it in barrier"),
        ("test_mismatch", "failure", r"rank 2 differs in the reduce op of all_reduce"),
        ("test_deadlock", "failure", r".*recv.*recv"),
        ("test_far_rank_leaves", "failure", r"rank 1 finished and left rank 0 waiting"),
        ("test_far_rank_is_first", "failure", r"rank 1: ValueError: first"),
        ("test_near_rank_is_first", "failure", r"rank 0: ValueError: first"),
        ("test_far_child_dies_unseen", "failure", r".*\(pid \d+ on node 1\): ZeroDivisionError"),
        ("test_leak", "passed", ""),
        ("test_reused[0]", "passed", ""),
        ("test_reused[1]", "failure", r"rank 1: assert"),
        ("test_reused[2]", "passed", ""),
        ("test_unmarked", "passed", ""),
    ],
)
def test_verdicts(marked, test, outcome, message):
    cases = marked[1].cases
    assert cases[test].outcome == outcome
    assert re.match(message, cases[test].message)


@pytest.mark.parametrize("test", ["test_far_rank_is_first", "test_near_rank_is_first"])
def test_the_later_failure_was_seen_too(marked, test):
    assert "ValueError: second" in marked[1].cases[test].text


def test_node_0_has_every_ranks_fate_log_and_node(marked):
    hosts, ran = marked
    text = ran.cases["test_crash"].text
    for rank in range(4):
        assert re.search(rf"^rank {rank}: .* \[node {rank // 2} \(host{rank // 2}\)\]$", text, re.MULTILINE)
        [log] = hosts[0].folder.glob(f"ci-results/*/test/logs/*test_crash.rank{rank}.log")
        assert f"last words of {rank}" in log.read_text()
    assert "if world.rank == 3: ctypes.string_at(0)" in text
    assert re.search(r"leak: .*sleep 9999 \(pid \d+\) on node 1", ran.output)
    assert "node 0 runs 1 unmarked test alone" in ran.output


def test_the_report_blames_the_host_of_the_first_rank(marked):
    first = marked[0][0]
    first.run("report")
    [job] = json.loads((first.folder / "ci-results/report.json").read_text())["suites"][0]["jobs"]
    assert job["failed_on"]["test_marked.py::test_crash"]["host"] == "host1"


def test_files_for_torchrun_meet_on_import_at_a_fixed_port(apart):
    apart.write(
        "test_launched.py",
        """
        import os, pytest, torch, torch.distributed as dist

        RANK = int(os.environ["RANK"])
        dist.init_process_group("gloo", f"tcp://{os.environ['MASTER_ADDR']}:29500", rank=RANK, world_size=4)

        @pytest.mark.parametrize("file", [__file__])
        def test_place(file):
            assert (os.environ["LOCAL_RANK"], os.environ["GROUP_RANK"]) == (str(RANK % 2), str(RANK // 2))
            dist.barrier()

        def test_dtype():
            dist.all_reduce(torch.ones(2, dtype=torch.int32 if RANK == 3 else torch.float32))

        def test_after():
            dist.barrier()
        """,
    )
    place, dtype, after = apart.run(
        "test", "test_launched.py", "--launch", "torchrun", "--ranks", 4
    ).cases.values()
    assert (place.outcome, after.outcome) == ("passed", "passed")
    assert dtype.message.startswith("rank 3 differs in the dtype")


def test_commands_that_start_their_own_ranks(apart):
    apart.write(
        "train.py",
        """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(2), op=dist.ReduceOp.MAX if dist.get_rank() == 3 else dist.ReduceOp.SUM)
        dist.destroy_process_group()
        """,
    )
    start = f"{sys.executable} -m torch.distributed.run --nproc-per-node 2"
    across = f"{start} --nnodes $WORLD_SIZE --node-rank $RANK --master-addr $MASTER_ADDR --master-port $MASTER_PORT"
    commands = [f"{across} train.py", f"{start} --master-addr 127.0.0.1 --master-port 29500 train.py"]
    apart.write("pipelines/ci.yml", json.dumps({"version": 1, "suites": {"s": {"command": commands}}}))
    spanning, each_alone = apart.run("run", "s").cases.values()
    assert spanning.message.startswith("rank 3 differs in the reduce op")
    assert each_alone.outcome == "passed"


def hold(hosts, **env):
    hosts.write("test_holding.py", HOLDING)
    started = hosts.start("test", "test_holding.py", env=env)
    wait_until(lambda: all((host.scratch / "began").exists() for host in hosts), "the test to begin")
    return started


def check_loss(ran, what):
    cases = ran.cases
    assert ran.code == 3  # although a test has failed
    assert cases["test_holds"].message.startswith(f"rank 2: node 1 (host1) {what}")
    assert cases["test_later"].message.startswith(f"did not run: node 1 (host1) {what}")


def test_a_killed_node(apart):
    first, other = hold(apart)
    other.kill()
    check_loss(apart[0].finish(first), "has died")
    assert not apart[0].processes()
    wait_until(lambda: not apart[1].processes(), "the killed node's ranks to end")


def test_a_cut_link(apart):
    started = hold(apart, CI_LIB_ANSWER_TIMEOUT="12")
    apart[0].shell("ip link set host1 down")
    check_loss(apart.finish(started), "is cut off or frozen")
    assert "node 0 (10.77.0.1) is cut off or frozen" in apart.outputs[1]


def test_other_tests_are_an_error(pair):
    for name, added in {"a": "def test_new(): pass", "b": "import absent", "c": "LIMIT = 2"}.items():
        pair[0].write(f"test_{name}.py", "def test_old(): pass\n")
        pair[1].write(f"test_{name}.py", f"def test_old(): pass\n{added}")
    assert pair.run("test", ".").code == 2
    for output in pair.outputs:
        assert "only node 1 has the test test_a.py::test_new" in output
        assert "only node 1 has a problem with importing test_b.py (error: ModuleNotFoundError" in output
        assert "the file test_c.py is checksum" in output


def test_other_versions_are_an_error(pair):
    if not os.path.exists(old := os.environ.get("CI_LIB_OLD_PYTHON", "")):
        missing("CI_LIB_OLD_PYTHON")
    pair.write("test_a.py", "def test_a(): pass\n")
    assert (
        pair.finish([pair.start_one(0, "test", "."), pair.start_one(1, "test", ".", "--python", old)]).code
        == 2
    )
    assert all(
        re.search(r"torch is 2.13.0\S* on node 0, and 2.3.1\S* on node 1", output) for output in pair.outputs
    )


def test_each_node_leases_its_own_chips(pair, standin):
    """The stand-in's HCCL does not leave its network namespace."""
    for host, mask in zip(pair, ("0,1", "2,3")):
        host.env.update(standin.environment(chips=4, log=host.scratch / "chips.log"))
        host.env.update(CI_LIB_LOCKS=str(host.scratch / "locks"), ASCEND_RT_VISIBLE_DEVICES=mask)
    pair.write(
        "test_chips.py",
        """
        import os, pytest, torch

        @pytest.mark.ranks(4, 6)
        def test_sum(world):
            total = torch.ones(1).to(world.device)
            torch.distributed.all_reduce(total)
            assert (total.item(), world.device.index) == (4, world.rank % 2)

        @pytest.mark.ranks(2)
        def test_fails(world):
            assert world.rank == 0
        """,
    )
    cases = pair.run("test", "test_chips.py").cases
    assert [case.outcome for case in cases.values()] == ["passed", "skipped", "failure"]
    assert "It failed on chip 2 of host1" in cases["test_fails"].text


def test_a_rank_of_a_spanning_gang_tells_its_backend_which_gpu_it_has():
    """NCCL would guess it for an early barrier. The group is gloo's, with a stand-in for the GPU's backend."""
    program = """if True:
        import types, torch, torch.distributed as dist
        from ci_lib.linux import gang_env
        from ci_lib.model.ipc.gang_files import FIRST_NODE_VARIABLE
        from ci_lib.model.ipc.protocol import Task
        from ci_lib.worker.process_group import Membership

        nccl, real = types.SimpleNamespace(bound_device_id=None), dist.ProcessGroup._get_backend
        dist.ProcessGroup._get_backend = lambda group, device: nccl if device.index else real(group, device)
        torch.cuda.set_device = lambda index: None
        task = Task("", "", "", rank=0, local_rank=1, world_size=1, backend="gloo", device_type="cuda")
        for first_node in ("", "10.0.0.1:20000"):
            gang_env.variables[FIRST_NODE_VARIABLE] = first_node
            Membership(task, dist.HashStore()).join()
            print(nccl.bound_device_id)
            dist.destroy_process_group()
        """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["None", "cuda:1"]
