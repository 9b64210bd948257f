"""Jobs in containers of a real engine. Most are commands in an image that has only Python, for speed."""

import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from ci_lib.containers import container
from ci_lib.devices import families
from ci_lib.devices.container_access import access_to
from ci_lib.linux import baselines
from ci_lib.model.hardware.devices import Device
from tests.containers.lab import OLD_STACK, Relay, said, write_pipeline
from tests.support import leaks, missing, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("containers")]

RUN = ("run", "s", "--matrix", "m")
FOR_EVER = "touch /tmp/started; sleep 600"


def started(project, lab, command=FOR_EVER, env=None, **suite):
    """A run that has passed one case, and the container in which the next has started."""
    write_pipeline(project, lab.base, command=["true", command], jobs=1, **suite)
    others = set(lab.containers())
    run = project.start(*RUN, env=env)
    said(run, "PASS")
    (mine,) = set(lab.containers()) - others
    inside(lab, mine, "until [ -e /tmp/started ]; do sleep 0.02; done")
    return run, mine


def inside(lab, name, command):
    return lab.api.exec_start(lab.api.exec_create(name, ["sh", "-c", command])).decode()


def test_test_runs_in_any_image_and_leaves_the_tree_alone(project, lab):
    project.write("helper.py", "VALUE = 1")
    path = project.write(
        "test_a.py",
        """
        import os, pathlib, pytest, torch, helper

        @pytest.mark.ranks(2)
        def test_old(world):
            (world.workdir / f"{torch.__version__[:5]}-{world.rank}").touch(exist_ok=False)

        def test_litter():
            pathlib.Path(helper.__file__).write_text("VALUE = 2")
            os.mkdir("d", 0o700)
            os.close(os.open("d/f", os.O_CREAT, 0o600))
            assert False
        """,
    )
    with Relay(lab) as relay:  # as with Docker-in-Docker
        ran = project.run("test", path, "--image", OLD_STACK, env=relay.env)
    assert (ran.code, ran.outcomes) == (1, {"test_old": "passed", "test_litter": "failure"})
    assert "\ntest_a.py:11: AssertionError" in ran.cases["test_litter"].text  # as pytest names it on the host
    assert f"--image {OLD_STACK}" in ran.output
    assert {entry.name for entry in project.folder.iterdir()} == {"helper.py", "test_a.py", "ci-results"}
    assert (project.folder / "helper.py").read_text() == "VALUE = 1"
    assert {path.name for path in project.folder.glob("ci-results/*/*/files/*test_old/*")} == {
        "2.3.1-0",
        "2.3.1-1",
    }
    (kept,) = project.folder.glob("ci-results/*/*/files/project/d/f")
    assert (kept.parent.parent / "helper.py").read_text() == "VALUE = 2"
    assert {entry.name for entry in kept.parent.parent.iterdir()} == {"d", "helper.py"}
    assert kept.stat().st_uid == os.getuid()


def test_baselines_reach_the_project_beside_those_of_other_jobs(project, lab):
    test = """
        import os, time, pytest

        @pytest.mark.ranks(1)
        def test_a(stopwatch):
            stopwatch("step", lambda: None, tolerance=1e6)
            while os.environ.get("WAIT") and not os.path.exists("/gate/go"):
                open("/gate/timed", "w").close()
                time.sleep(0.02)
        """
    project.write("tests/test_a.py", test)
    write_pipeline(project, OLD_STACK, tests="tests", pass_env="WAIT", mounts=f"{project.scratch}:/gate")
    file = project.folder / "lab/times.json"
    env = {"CI_LIB_BASELINES": str(file)}
    run = project.start(*RUN, env={**env, "CI_LIB_RECORD_BASELINES": "1", "WAIT": "1"})
    wait_until(lambda: (project.scratch / "timed").exists() or run.poll() is not None)
    baselines.record(file, baselines.Key("other", "test", "figure"), 1)
    (project.scratch / "go").touch()
    assert project.finish(run).code == 0
    cells = json.loads(file.read_text())["seconds"]
    assert {cell: list(tests) for cell, tests in cells.items()} == {
        "other": ["test"],
        "cpu": ["../tests/test_a.py::test_a (world size 1)"],
    }
    assert project.call(*RUN, env=env).code == 0  # it would fail without its baseline
    lost = project.call(*RUN, env={"CI_LIB_BASELINES": "/tmp/times.json", "CI_LIB_RECORD_BASELINES": "1"})
    assert (lost.code, "are lost with the container" in lost.output) == (2, True)


def test_secrets_do_not_leave_a_container(project, lab):
    suite = {"setup": "echo $A $B; export MADE=zq7$((6 * 7))made", "keep_exports": True, "pass_env": "B"}
    env = {"A": "{env:MINE}", "C": "{env:MADE}"}
    write_pipeline(project, lab.base, command="echo $A $B $C; false", env=env, **suite)
    ran = project.run(*RUN, env={"MINE": "zq7mine", "B": "zq7passed"})
    assert "{env:MINE} {env:B} {env:MADE}" in ran.output
    assert leaks(project, "zq7mine", "zq7passed", "zq742") == []


def test_a_container_is_unprivileged_and_shares_no_file_with_the_caller(project, lab):
    run, name = started(project, lab, pass_env="TOKEN", env={"TOKEN": "hunter2"})
    record = lab.api.inspect_container(name)
    assert not record["HostConfig"]["Privileged"]
    assert not record["HostConfig"]["Devices"]
    assert not record["Mounts"]
    assert "hunter2" not in json.dumps(record)
    assert inside(lab, name, "cat /proc/1/comm") in ("docker-init\n", "podman-init\n")
    assert "16G" in inside(lab, name, "df -h /dev/shm")
    run.terminate()
    ran = project.finish(run)
    assert (ran.code, ran.outcomes["true"]) == (128 + signal.SIGTERM, "passed")


def test_setup_variables_and_mounts_are_as_the_pipeline_names_them(project, lab):
    project.write("models/weights", "1")
    project.write(".venv/pyvenv.cfg", "")
    (project.scratch / "cache").mkdir()
    checks = [
        'test "$(installed)" = yes',
        'test "$NAMED,$OTHER,$OWN" = a,,c',
        "test -f /models/weights -a -f models/weights && ! touch /models/new",
        "touch /cache/new",
        "test ! -e .venv",
        "df -h /dev/shm | grep 64M",
    ]
    write_pipeline(
        project,
        lab.base,
        {"OWN": "c"},
        command=checks,
        setup=["echo 'echo yes' > /usr/bin/installed", "chmod +x /usr/bin/installed"],
        pass_env="NAMED",
        mounts=["models:/models:ro", f"{project.scratch}/cache:/cache"],
        shm_size="64m",
    )
    ran = project.call(*RUN, env={"NAMED": "a", "OTHER": "b"})
    assert (ran.code, list(ran.outcomes.values())) == (0, ["passed"] * len(checks))
    assert (project.scratch / "cache/new").exists()


def test_what_setup_makes_as_root_is_handed_to_the_user(project, lab):
    (project.scratch / "cache").mkdir()
    setup = "mkdir -m 700 built /cache/d && touch built/f /cache/d/f"
    write_pipeline(
        project,
        lab.base,
        command=["rm built/f", "grep 'CapEff:.0*$' /proc/self/status"],
        setup=setup,
        mounts=f"{project.scratch}/cache:/cache",
    )
    user, ran = lab.run_as_ordinary_user(project, *RUN)
    assert ran.returncode == 0
    assert {path.stat().st_uid for path in (project.scratch / "cache").rglob("*")} == {user}


def test_a_failure_for_want_of_shared_memory_names_the_setting(project, lab):
    command = "head -c 70M /dev/zero > /dev/shm/x || ! echo Error while creating shared memory segment"
    write_pipeline(project, lab.base, command=command, shm_size="64m")
    ran = project.call(*RUN)
    assert ran.code == 1
    assert "`shm_size`" in ran.output
    assert "ci-lib shell s --matrix m --cell cpu" in ran.output


@pytest.mark.parametrize(
    ("suite", "code", "cause"),
    [
        ({"setup": "echo https://me:hunter2@index; exit 7"}, 1, "exited with code 7"),
        ({"mounts": "/no/such/folder"}, 2, "/no/such/folder"),
    ],
)
def test_a_job_that_cannot_start_says_why(project, lab, suite, code, cause):
    write_pipeline(project, lab.base, command="true", **suite)
    ran = project.call(*RUN)
    assert (ran.code, ran.outcomes) == (code, {"(job)": "error"})
    assert cause in ran.cases["(job)"].message
    assert not [p for p in project.folder.glob("ci-results/*/*/*") if "hunter2" in p.read_text()]


def test_an_image_without_the_interpreter_is_a_usage_error(project, lab):
    write_pipeline(project, lab.base, command="true")
    ran = project.call(*RUN, "--python", "python2")
    assert ran.code == 2
    assert "python2 could not start ci-lib" in ran.output


def test_setup_can_be_interrupted(project, lab):
    write_pipeline(project, lab.base, command="true", setup="sleep 600")
    run = project.start(*RUN)
    said(run, "setup: sleep")
    run.send_signal(signal.SIGINT)
    assert project.finish(run).code == 128 + signal.SIGINT


def test_sigkill_ends_the_container_of_that_run_alone(project, lab):
    killed, _ = started(project, lab)
    other, survivor = started(project, lab, "touch /tmp/started; until [ -e /tmp/go ]; do sleep 0.02; done")
    killed.kill()
    wait_until(lambda: lab.containers() == [survivor], "the killed run's container to go")
    inside(lab, survivor, "touch /tmp/go")
    assert project.finish(other).code == 0


def test_the_next_run_removes_a_dead_run_s_container_and_no_other(project, lab):
    gone = subprocess.Popen(["true"])
    gone.wait()
    space = container._pid_namespace()
    owners = [f"{space} {gone.pid}", f"{space} {os.getpid()}", f"another-host {gone.pid}"]
    made = [
        lab.api.create_container(lab.base, "true", labels={container.OWNER_LABEL: o})["Id"] for o in owners
    ]
    write_pipeline(project, lab.base, command="true")
    code, left = project.call(*RUN).code, lab.containers()
    for name in left:
        lab.api.remove_container(name)
    assert (code, set(left)) == (0, set(made[1:]))


def test_a_container_whose_id_never_came_is_removed_by_name(project, lab):
    write_pipeline(project, lab.base, command="true")
    with Relay(lab, swallow="/containers/create") as relay:
        ran = project.call(*RUN, env=relay.env)
    assert (ran.code, ran.outcomes, lab.containers()) == (3, {"(job)": "error"}, [])


def test_an_engine_that_goes_away_keeps_the_finished_results(project, lab):
    with Relay(lab) as relay:
        run, _ = started(project, lab, env=relay.env)
    ran = project.finish(run)
    assert (ran.code, ran.outcomes) == (3, {"true": "passed", FOR_EVER: "error"})
    assert "the Docker engine stopped answering" in ran.cases[FOR_EVER].message


def test_a_frozen_engine_is_a_fault(project, lab):
    with Relay(lab) as relay:
        run, _ = started(project, lab, env={**relay.env, "CI_LIB_ANSWER_TIMEOUT": "8"})
        relay.freeze()
        ran = project.finish(run)
    assert (ran.code, "the Docker engine stopped answering" in ran.output) == (3, True)


def test_a_paused_container_is_a_fault(project, lab):
    run, name = started(project, lab, env={"CI_LIB_ANSWER_TIMEOUT": "8"})
    lab.api.pause(name)
    ran = project.finish(run)
    assert (ran.code, "no sign of life" in ran.output, name in lab.containers()) == (3, True, False)


def test_a_container_that_someone_removes_is_a_fault(project, lab):
    run, name = started(project, lab)
    lab.api.kill(name)
    ran = project.finish(run)
    assert (ran.code, ran.outcomes["true"]) == (3, "passed")
    assert "stopped from outside" in ran.output


def test_an_out_of_memory_kill_is_named_and_is_infrastructure(project, lab):
    greedy = "touch /tmp/started; until [ -e /tmp/go ]; do sleep 0.02; done; exec python3 -c 'b\"x\" * 2**30'"
    run, name = started(project, lab, greedy)
    lab.api.update_container(name, mem_limit="256m", memswap_limit="256m")
    inside(lab, name, "touch /tmp/go")
    ran = project.finish(run)
    assert (ran.code, ran.outcomes["true"]) == (3, "passed")
    assert "ran out of memory" in ran.cases["(job)"].message


def test_plain_nodes_give_exactly_the_leased_chips_and_the_driver(lab, tmp_path):
    if os.getuid():
        missing("making device nodes needs root")
    (tmp_path / "dev").mkdir()
    for name in ("davinci4", "davinci5", "davinci6", "davinci_manager", "hisi_hdc"):
        os.mknod(tmp_path / "dev" / name, 0o20660, os.makedev(1, 3))
        os.chown(tmp_path / "dev" / name, 0, 4321)
    (tmp_path / "usr/local/Ascend/driver/lib64").mkdir(parents=True)
    leased = [Device(1, "Ascend910B3", physical_id=5), Device(2, "Ascend910B3", physical_id=6)]
    options = container.RunOptions(access_to(families.choose("hccl"), leased, ["runc"], host=tmp_path))
    with container.running(lab.api, lab.base, options) as box:
        script = "echo /dev/davinci* /dev/hisi*; id -G; echo ${LD_LIBRARY_PATH%%:*}; touch ${LD_LIBRARY_PATH%%:*}/x"
        lines = [line.decode() for _, line in box.start(["sh", "-c", f"({script}) 2>&1"], {}).stream.lines()]
    assert lines[:3] == [
        "/dev/davinci5 /dev/davinci6 /dev/davinci_manager /dev/hisi_hdc",
        f"{os.getgid()} 4321",
        "/usr/local/Ascend/driver/lib64",
    ]
    assert "Read-only" in lines[3]


def test_two_runs_never_share_a_chip(project, lab, standin):
    image = f"{lab.registry}/ascendai/cann:9.0.0-910b-ubuntu22.04-py3.11"
    write_pipeline(project, image, {"device": "A2"}, command="sleep 600", ranks=2)
    runs = []
    for expected in ("devices 0, 1", "devices 2, 3", "waiting for 2 devices"):
        runs.append(project.start(*RUN, env=standin.environment(4)))
        said(runs[-1], expected)
    runs[1].terminate()
    said(runs[2], "devices 2, 3")
    for run in (runs[0], runs[2]):
        said(run, "1 test collected")


def test_a_shell_has_the_cell_as_the_job_had_it(project, lab):
    write_pipeline(project, lab.base, {"OWN": "c"}, command="false", setup="echo b > made", env={"A": "a"})
    script = project.write("script", "echo $A$(cat made)$OWN; exit 7")
    with script.open() as commands:
        ran = project.run("shell", *RUN[1:], stdin=commands)
    assert (ran.code, ran.output.splitlines()[-1]) == (7, "abc")


def test_a_shell_gets_a_terminal(project, lab):
    write_pipeline(project, lab.base, command="false")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ci_lib", "shell", *RUN[1:]]
    shell = subprocess.Popen(command, cwd=project.folder, env=project.env, stdin=theirs, stdout=theirs)
    os.write(ours, b"test -t 0 && exit 9\n")
    assert shell.wait(240) == 9


def test_each_cell_builds_in_its_image_and_its_suite_gets_that_build(project, lab):
    build = (
        "mkdir -p dist && echo 'echo' $OWN $(id -u) > dist/run && chmod +x dist/run && touch dist/only-$OWN"
    )
    stages = {
        "a": {"name": "build", "matrix": "m", "run": build, "artifacts": "dist"},
        "b": {"suite": "s", "matrix": "m"},
    }
    write_pipeline(
        project,
        lab.base,
        {"OWN": ["a", "b"]},
        {"workflows": {"w": {"stages": stages}}},
        command='test "$(dist/run) $(echo dist/only-*) $BOTH" = "$OWN 0 dist/only-$OWN /x:$PATH caller exported" > out',
        setup="export KEPT=exported",
        keep_exports=True,
        env={"BOTH": "/x:{env:PATH} {env:MINE} {env:KEPT}"},
        artifacts="out",
    )
    assert project.call("run", "w", env={"MINE": "caller"}).code == 0
    assert (project.folder / "out").exists()
    assert not list(project.folder.glob("dist/*"))


def test_artifacts_that_cannot_be_packed_are_a_fault(project, lab):
    step = {
        "name": "build",
        "matrix": "m",
        "run": "touch made; mkdir ../results/artifacts.tar",
        "artifacts": "made",
    }
    write_pipeline(project, lab.base, top={"workflows": {"w": {"stages": {"a": step}}}}, command="true")
    ran = project.call("run", "w")
    assert (ran.code, "could not pack the artifacts" in ran.output) == (3, True)


def test_bisect_finds_a_version_in_the_cells_images(project, lab, monkeypatch):
    monkeypatch.setattr("ci_lib.host.bisect.rules.CONFIDENCE", 0.7)  # one trial for each version
    project.write("image/Dockerfile", f"FROM {lab.base}\nARG LIBRARY\nRUN echo $LIBRARY > /version")
    pipeline = {
        "version": 1,
        "images": {"own": {"context": "image"}},
        "matrices": {"m": {"image": "own", "axes": {"LIBRARY": ["1", "2", "3"]}}},
        "suites": {"s": {"command": "grep -qv 3 /version"}},
    }
    project.write("pipelines/ci.yml", json.dumps(pipeline))
    flags = ("--suite", "s", "--matrix", "m", "--axis", "LIBRARY", "--good", "1")
    ran = project.call("bisect", "grep -qv 3 /version", *flags)
    assert (ran.code, "first bad: 3\n" in ran.output) == (0, True)
