import re
import subprocess

import pytest
from ruamel.yaml import YAML

from ci_lib.host.init import find_tests, pipeline_text
from ci_lib.model.errors import UsageError
from ci_lib.pipeline import load, plan


@pytest.fixture
def repository(project):
    (project.folder / ".git").mkdir()
    project.write("tests/test_a.py", "")
    return project


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_tests_are_found_but_not_other_peoples(project):
    ours = ["tests/a/test_a.py", "src/p/test/b_test.py", "test_c.py", "ops/test_d.py", "ops/tests/test_e.py"]
    others = [
        "env/pyvenv.cfg",
        "env/lib/test_x.py",
        ".nox/test_x.py",
        "sub/.git",
        "sub/test_x.py",
        "docs/x.py",
    ]
    for name in ours + others:
        project.write(name, "")
    assert find_tests(project.folder) == ["ops", "src/p/test", "test_c.py", "tests"]


def test_the_pipeline_holds_awkward_paths_and_the_projects_packages(repository):
    repository.write('my "模型": [v2]/test_b.py', "")
    repository.write("requirements.txt", "")
    repository.write("pyproject.toml", "[project]")
    assert repository.call("init").code == 0
    [hosted] = load(repository.folder / "pipelines").suites.values()
    assert hosted.suite.tests == ('my "模型": [v2]', "tests")
    assert hosted.fallback_packages[-2:] == ("--requirement=requirements.txt", ".")


def test_the_commented_nightly_works_once_uncommented(repository):
    repository.call("init")
    path = repository.folder / "pipelines/ci.yml"
    path.write_text(re.sub(r"(?m)^( *)# (?= *\w+:)", r"\1", path.read_text()))
    nightly = plan(load(path), "nightly")
    assert (len(nightly.jobs), nightly.warnings) == (4, ())
    assert nightly.jobs[0].hosted.suite.backend == "hccl"


def test_nothing_is_overwritten(repository):
    repository.write("noxfile.py", "mine = 1")
    repository.write(".gitlab-ci.yml", "mine: {script: make}")
    before = contents(repository.folder)
    ran = repository.call("init")
    assert ran.code == 0
    assert "add_sessions()" in ran.output
    assert "include: .gitlab/ci-lib.yml" in ran.output
    assert "ci-lib/prepare, merge-request/test, ci-lib/report" in ran.output
    after = contents(repository.folder)
    assert before.items() < after.items()

    repository.write("other/test_b.py", "")
    after = contents(repository.folder)
    assert repository.call("init").code == 0
    assert contents(repository.folder) == after


def test_another_tools_pipelines_folder_gets_a_remedy_that_works(repository):
    repository.write("pipelines/azure.yml", "trigger: [main]")
    ran = repository.call("init")
    assert (ran.code, "ci-lib init -f ci-lib.yml" in ran.output) == (2, True)
    assert repository.call("init", "-f", "ci-lib.yml").code == 0
    assert 'add_sessions("ci-lib.yml")' in (repository.folder / "noxfile.py").read_text()
    assert repository.call("gitlab", "--check", "-f", "ci-lib.yml").code == 0


def test_without_tests_nothing_is_written(project):
    ran = project.call("init")
    assert (ran.code, "Write a first test" in ran.output, contents(project.folder)) == (2, True, {})


def test_tool_scripts_are_no_tests(project):
    project.write("tools/test_runner.py", "def test_all(): pass")
    project.write("run_test.py", "import subprocess")
    project.write("test_a.py", "class TestA: pass")
    assert find_tests(project.folder) == ["test_a.py"]


@pytest.mark.parametrize("sign", ["folder", "origin"])
def test_a_repository_on_github_gets_workflows(repository, sign):
    subprocess.run(["git", "init", "-q", repository.folder], check=True)
    if sign == "folder":
        repository.write(".github/CODEOWNERS", "")
    else:
        subprocess.run(
            ["git", "-C", repository.folder, "remote", "add", "origin", "git@github.example:a/b"], check=True
        )
    assert repository.call("init").code == 0
    assert not (repository.folder / ".gitlab-ci.yml").exists()
    assert repository.call("github", "--check").code == 0


@pytest.mark.parametrize(
    ("files", "packages"),
    [
        ({"dev-requirements.txt": "", "setup.py": ""}, ["--requirement=dev-requirements.txt", "."]),
        ({"requirements-dev.txt": "", "requirements/test.txt": ""}, ["--requirement=requirements/test.txt"]),
        ({"pyproject.toml": "\ufeff[project]\r\n[tool.other]\r\ntest = 1\r\n"}, ["."]),
        ({"pyproject.toml": "project.optional-dependencies.test = []"}, [".[test]"]),
        ({"pyproject.toml": "[project]\noptional-dependencies = {dev = []}"}, [".[dev]"]),
        (
            {
                "pyproject.toml": "[project]\n[project.optional-dependencies]\ndev = []\ntests = []\n",
                "requirements-dev.txt": "",
            },
            [".[tests]"],
        ),
    ],
)
def test_the_cpu_job_installs_what_the_tests_need(tmp_path, files, packages):
    (tmp_path / "requirements").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text, "utf-8")
    [suite] = YAML(typ="safe").load(pipeline_text(tmp_path, ["tests"], "", "gitlab"))["suites"].values()
    assert suite["fallback_packages"] == ["torch", "numpy", "pytest", *packages]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b"[project]\nname = lab", "not valid TOML: .*line 2"), ("# 测试".encode("gbk"), "Save it as UTF-8")],
)
def test_a_pyproject_that_pip_cannot_read_is_named(tmp_path, content, complaint):
    (tmp_path / "pyproject.toml").write_bytes(content)
    with pytest.raises(UsageError, match=f"pyproject.toml is .*{complaint}"):
        pipeline_text(tmp_path, ["tests"], "", "gitlab")
