"""A real Slurm: a login host that submits, and two nodes. They share no folder unless a test says so."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.nodes.hosts import Hosts
from tests.support import leaks, missing, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("slurm")]

CONFIGURATION = """
ClusterName=test
SlurmctldHost=host0(10.77.0.1)
AuthType=auth/none
CredType=cred/none
SlurmUser=root
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=100
MpiDefault=none
ReturnToService=2
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
NodeName=DEFAULT CPUs=2 RealMemory=1000
NodeName=npu1 NodeHostname=host1 NodeAddr=10.77.0.2
NodeName=npu2 NodeHostname=host2 NodeAddr=10.77.0.3
PartitionName=npu Nodes=npu[1-2] Default=YES
PartitionName=closed Nodes=npu[1-2] State=DOWN
"""
TESTS = """
    import os, pathlib, pytest, torch, torch.distributed as dist

    @pytest.mark.ranks
    def test_sum(world):
        names = [None] * world.size
        dist.all_gather_object(names, os.environ["SLURMD_NODENAME"])
        assert names == ["npu1", "npu1", "npu2", "npu2"]
        pathlib.Path("weights.txt").write_text("trained")

    @pytest.mark.ranks
    def test_fails(world):
        print("on", os.environ["SLURMD_NODENAME"], os.environ["FROM_SETUP"])
        assert world.rank != 3
"""


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    unpacked = os.environ.get("CI_LIB_TEST_SLURM", "")
    if not os.path.isdir(unpacked):
        missing("CI_LIB_TEST_SLURM, which `source .ci/tools` sets")
    folder = tmp_path_factory.mktemp("slurm")
    (folder / "slurm.conf").write_text(CONFIGURATION.format(folder=folder))
    for name in ("shared", "links/sbin"):
        (folder / name).mkdir(parents=True)
    (folder / "links/sbin/slurmstepd").symlink_to("slurmstepd-wlm")
    with contextlib.ExitStack() as stack:
        hosts = Hosts(folder, 3, stack).isolate()
        hosts.shared = folder / "shared"
        for host, daemon in zip(hosts, ("slurmctld-wlm -i", "slurmd-wlm -N npu1", "slurmd-wlm -N npu2")):
            host.shell(f"mount -t overlay -o lowerdir={folder}/links:{unpacked}/usr:/usr none /usr")
            host.env.update(SLURM_CONF=str(folder / "slurm.conf"))
            host.env = {
                name: value
                for name, value in host.env.items()
                if name not in ("TMPDIR", "CI_LIB_LOCKS", "CI_LIB_NODE_TOKEN")
            }
            log = stack.enter_context((folder / f"{host.name}.log").open("w"))
            command = [*host.enter, *f"/usr/sbin/{daemon} -D".split()]
            process = stack.enter_context(
                subprocess.Popen(command, env={**host.env, "SCRATCH": ""}, stderr=log)
            )
            stack.callback(process.terminate)
        wait_until(
            lambda: hosts[0].shell("sinfo -h -p npu -o %t/%D || true").strip() == "idle/2", "Slurm to start"
        )
        yield hosts


@pytest.fixture
def login(slurm):
    yield slurm[0]
    wait_until(
        lambda: not queue(slurm[0]) and not slurm[0].processes(), "the job to end, with all its processes"
    )


def queue(login):
    return login.shell("squeue -h -o %t").split()


def pipeline(login, suite, **cluster):
    cluster = {
        "srun": "--partition=npu --comment={devices}",
        "copy_project": True,
        "python": sys.executable,
        **cluster,
    }
    document = {"version": 1, "clusters": {"lab": cluster}, "suites": {"s": {"nodes": 2, **suite}}}
    login.write("pipelines/ci.yml", json.dumps(document))


def test_a_suite_with_two_nodes(login):
    login.write("test_nodes.py", TESTS)
    setup = {"setup": "export FROM_SETUP=ready", "keep_exports": True, "artifacts": "weights.txt"}
    pipeline(login, {"tests": "test_nodes.py", "ranks": 4, **setup})
    ran = login.run("run", "s")
    assert (ran.code, ran.outcomes) == (1, {"test_sum": "passed", "test_fails": "failure"})
    assert "rank 3: failed: assert 3 != 3 (test_nodes.py:13) [node 1 (npu2)]" in ran.cases["test_fails"].text
    [log] = login.folder.glob("ci-results/*/s/logs/*test_fails.rank3.log")
    assert log.read_text() == "on npu2 ready\n"
    assert (login.folder / "weights.txt").read_text() == "trained"


def test_what_is_written_on_any_node_comes_back_and_no_secret_does(login):
    test = """
        import os, pathlib, pytest

        @pytest.mark.ranks(2)
        def test_a(world, stopwatch):
            stopwatch("step", lambda: None)
            print(os.environ["KEY"])
            pathlib.Path("output").write_text(f"rank {world.rank}")
            (world.workdir / "left").write_text(f"rank {world.rank}")
            assert world.rank == 0, os.environ["KEY"]
        """
    login.write("test_kept.py", test)
    # Each node has a value that the others do not know.
    setup = {"setup": "export OWN=zq7-$SLURMD_NODENAME; touch built", "keep_exports": True}
    pipeline(login, {"tests": "test_kept.py", "env": {"KEY": "{env:OWN}"}, **setup})
    ran = login.run("run", "s", env={"CI_LIB_RECORD_BASELINES": "1"})
    assert (ran.code, "{env:OWN}" in ran.cases["test_a"].message) == (1, True)
    assert leaks(login, "zq7-npu") == []
    assert "test_kept.py::test_a (world size 2)" in (login.folder / "baselines.json").read_text()
    [job] = {log.parent.parent for log in login.folder.glob("ci-results/*/s/logs/*test_kept*")}
    for rank, folder in enumerate([job, job / "node1"]):
        kept = {
            path.name: path.read_text() for path in folder.glob("files/*/*") if path.name != "baselines.json"
        }
        assert kept == dict.fromkeys(("output", "left"), f"rank {rank}")


@pytest.mark.parametrize(
    ("srun", "ranks", "cpus", "memory"),
    [
        ("", 2, 1, "200M"),
        ("", 4, 2, "400M"),
        ("--exclusive", 2, 2, "400M"),
        ("--cpus-per-task=2 --mem=300", 2, 2, "600M"),
    ],
)
def test_ranks_are_bound_to_all_the_cpus_that_the_job_has(login, srun, ranks, cpus, memory):
    """The caller's variables for srun's output must not disturb the run either."""
    if len(os.sched_getaffinity(0)) < 2:
        missing("two cores, to bind ranks to")
    count = f"{sys.executable} -S -c 'import os; print(len(os.sched_getaffinity(0)))'"
    step = "scontrol show step $SLURM_JOB_ID.0 | grep -o 'mem=[0-9]*M'"
    pipeline(login, {"command": f"{count}; {step}", "ranks": ranks}, srun=f"--partition=npu {srun}")
    outputs = dict.fromkeys(("SRUN_OUTPUT", "SLURM_STDOUTMODE"), str(login.scratch / "diverted"))
    ran = login.run("run", "s", "--results", "bound", env={"SLURM_LABELIO": "1", **outputs})
    assert ran.code == 0
    logs = [log.read_text().split() for log in login.folder.glob("bound/*/s/logs/*.rank*.log")]
    shutil.rmtree(login.folder / "bound")
    assert logs == [[str(cpus), f"mem={memory}"]] * ranks


def test_under_srun_no_flag_is_needed(slurm, login):
    (slurm.shared / "ci.yml").write_text("version: 1\nsuites: {s: {command: 'touch $SLURMD_NODENAME-$RANK'}}")
    under = ("env", f"--chdir={slurm.shared}", "srun", "--nodes=2")
    ran = login.run(
        "run", "s", "-f", "ci.yml", "--junit", "junit.xml", under=under, env={"CI_LIB_NODE_TOKEN": "t"}
    )
    assert ran.code == 0
    assert sorted(file.name for file in slurm.shared.glob("npu*")) == ["npu1-0", "npu2-1"]
    assert len(list(slurm.shared.glob("ci-results/*/*/journal.jsonl"))) == 1


def test_a_folder_that_the_nodes_lack_is_named(login):
    pipeline(login, {"command": "true"}, copy_project=False)
    ran = login.run("run", "s")
    assert (ran.code, "`copy_project: true`" in ran.output) == (2, True)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize("partition", ["npu", "closed"])
def test_cancelling_the_run_cancels_the_job(slurm, login, partition, number):
    mark = slurm.shared / f"began{number}"
    pipeline(login, {"command": f"touch {mark}; sleep 9999"}, srun=f"--partition={partition}")
    process = login.start("run", "s")
    wait_until(mark.exists if partition == "npu" else lambda: "queued" in process.log.read_text())
    assert queue(login) == ["R" if partition == "npu" else "PD"]
    process.send_signal(number)
    assert login.finish(process).code == (130 if number == signal.SIGINT else -number)


def test_a_job_that_the_cluster_ends_is_no_failed_test(slurm, login):
    mark = slurm.shared / "running"
    pipeline(login, {"command": f"touch {mark}; sleep 9999"})
    process = login.start("run", "s")
    wait_until(mark.exists)
    login.shell("scancel --name=ci-lib-s")
    assert login.finish(process).code == 3


@pytest.mark.parametrize(
    ("srun", "said"),
    [("--partition=closed", "gave no nodes within 2 s"), ("--partition=typo", "Invalid partition")],
)
def test_a_job_that_never_starts_says_why(login, srun, said):
    pipeline(login, {"command": "true"}, srun=srun, wait=2)
    ran = login.run("run", "s")
    assert (ran.code, said in ran.output) == (3, True)
