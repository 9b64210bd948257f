"""From a stranger's repository to a green run, with a ci-lib that is installed outside this checkout."""

import os
import sys

import pytest

from tests.installing import build_wheel, call, commit, copy_source, offline
from tests.support import read_junit

TEST = """
    import pytest, torch

    @pytest.mark.ranks
    def test_sum(world):
        total = torch.ones(1)
        torch.distributed.all_reduce(total)
        assert total.item() == world.size == 2
"""


def from_wheel(folder):
    return str(build_wheel(folder))


def from_git(folder):
    commit(copy_source(folder))
    return f"git+{folder.as_uri()}"


@pytest.mark.parametrize("make_source", [from_wheel, from_git])
@pytest.mark.slow
def test_install_init_and_run(project, tmp_path, make_source):
    source, home = make_source(tmp_path / "source"), tmp_path / "environment"
    env = {**project.env, **offline(), "PATH": os.pathsep.join([str(home / "bin"), os.defpath])}
    call(sys.executable, "-m", "venv", "--without-pip", home)
    call(sys.executable, "-m", "pip", "--python", home / "bin/python", "install", source, "nox", env=env)
    project.write("tests/test_sum.py", TEST)
    commit(project.folder)

    def run(*words):
        return call(*words, cwd=project.folder, env=env)

    assert run("python", "-c", "import ci_lib; print(ci_lib.__file__)").startswith(str(home))
    run("ci-lib", "init")
    assert "gloo on CPU" in run("nox", "--", "--python", sys.executable)
    [junit] = project.folder.glob("ci-results/*/*/junit.xml")
    assert read_junit(junit)["test_sum"].outcome == "passed"

    run("ci-lib", "gitlab", "--check")
    run(sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.gitlab-ci", ".gitlab-ci.yml")
    assert source in (project.folder / ".gitlab-ci.yml").read_text()
    run("ci-lib", "report", "ci-results")  # whose templates must have been shipped
    assert "test_sum" in (project.folder / "ci-results/report.html").read_text()
