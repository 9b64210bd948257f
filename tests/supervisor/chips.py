"""Runs that use the stand-in's chips."""

import shutil

from tests.support import REPOSITORY, wait_until

HOLDER = """
    import os, pathlib, time, pytest
    @pytest.mark.ranks
    def test_hold(world):
        scratch = pathlib.Path(os.environ["SCRATCH"])
        name = os.environ["NAME"]
        if world.rank == 0:
            (scratch / f"{name}.draft").write_text(os.environ["ASCEND_RT_VISIBLE_DEVICES"])
            (scratch / f"{name}.draft").rename(scratch / f"{name}.holds")
        while not (scratch / f"{name}.go").exists(): time.sleep(0.02)
"""


def hold(project, name, ranks, *args):
    project.write("test_hold.py", HOLDER)
    return project.start("test", "test_hold.py", "--ranks", ranks, *args, env={"NAME": name})


def chips_of(project, name):
    wait_until((project.scratch / f"{name}.holds").exists, f"{name} to get its chips")
    return (project.scratch / f"{name}.holds").read_text()


def release(project, name):
    (project.scratch / f"{name}.go").touch()


def run_shipped(project, suite, *args):
    for folder in ("pipelines", "tests/suites"):
        shutil.copytree(REPOSITORY / folder, project.folder / folder, dirs_exist_ok=True)
    process = project.start("run", suite, "--here", "--results", "out", *args)
    return project.finish(process, patience=1200)  # cold, every rank of every test imports torch_npu


def run_collectives(project, *args):
    return run_shipped(project, "hccl-2rank", *args)
