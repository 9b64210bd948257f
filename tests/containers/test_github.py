"""act runs a generated workflow. Its jobs run in containers with no Docker and no network, and install ci-lib."""

import json
import shutil

import pytest

from ci_lib.cli import main
from tests.containers.lab import IS_PODMAN, OLD_STACK
from tests.installing import build_wheel, call, commit, offline
from tests.reports.nights import passed, write_job
from tests.support import REPOSITORY, missing

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("containers"),
    pytest.mark.skipif(IS_PODMAN, reason="it is not about the engine"),
]

PIPELINE = """
    version: 1
    github: {install: ./%s, tags: lab}
    .volumes: &volumes {container: {options: "%s"}}
    images: {old: {image: "%s"}}
    matrices:
      checks: {image: old, axes: {NPU_ASD_ENABLE: [0, 2]}}
    suites:
      "it's ${{ 1 }}": {tests: tests, ranks: 2, shards: 2}
    workflows:
      nightly:
        when: schedule
        stages:
          build:
            name: wheel
            matrix: checks
            run: mkdir dist && echo $NPU_ASD_ENABLE > dist/a:b
            artifacts: dist
            github: *volumes
          test: {suite: "it's ${{ 1 }}", matrix: checks, github: *volumes}
"""
TESTS = """
    import os, pathlib, pytest, torch

    @pytest.mark.ranks
    def test_seeded(world):
        torch.distributed.barrier()
        if world.rank == 1 and os.environ["NPU_ASD_ENABLE"] == "2":
            print("::error::from a test")
            raise RuntimeError("seeded fault")

    def test_artifact():
        assert pathlib.Path("dist/a:b").read_text().strip() == os.environ["NPU_ASD_ENABLE"]
"""
ACTIONS = {
    "upload-artifact@v7": {"": "upload"},
    "download-artifact@v8": {"": "download"},
    "cache@v5": {"save": "save", "restore": "restore"},
}


def stand_ins(folder):
    """The flags that put tests/platforms/github/actions.py in the place of these actions."""
    names = "name path pattern key restore-keys overwrite merge-multiple if-no-files-found"
    inputs = {name: {} for name in names.split()}
    for repository, actions in ACTIONS.items():
        for path, function in actions.items():
            step = {
                "shell": "sh",
                "env": {"INPUTS": "${{ toJSON(inputs) }}"},
                "run": f'python3 /store/actions.py {function} "$INPUTS"',
            }
            (folder / repository / path).mkdir(parents=True, exist_ok=True)
            action = {"name": function, "inputs": inputs, "runs": {"using": "composite", "steps": [step]}}
            (folder / repository / path / "action.yml").write_text(json.dumps(action))
        yield from ("--local-repository", f"actions/{repository}={folder / repository}")


def test_two_cells_of_two_shards_give_a_report_that_names_the_axis(project):
    act = shutil.which("act") or missing("act, which `. .ci/tools` installs")
    wheels, store = offline(), project.scratch / "store"
    volumes = f"-v {store}:/store -v {wheels['PIP_FIND_LINKS']}:/wheels:ro"
    project.write("pipelines/ci.yml", PIPELINE % (build_wheel(project.folder).name, volumes, OLD_STACK))
    project.write("tests/test_it.py", TESTS)
    assert project.run("github").code == 0
    commit(project.folder)
    for value in ("0", "2"):
        verdicts = [passed("tests/test_it.py::test_seeded")]
        write_job(project.scratch / "earlier", verdicts, {"NPU_ASD_ENABLE": value}, "0", "it's ${{ 1 }}")
    main(
        [
            "report",
            str(project.scratch / "earlier"),
            "--out",
            str(store / "caches/ci-lib-nightly-run0-1/ci-report"),
        ]
    )
    shutil.copy(REPOSITORY / "tests/platforms/github/actions.py", store)

    variables = {**wheels, "PIP_FIND_LINKS": "/wheels", "CI_LIB_PYTHON": "/usr/bin/python3"}
    flags = [
        *("--platform", f"lab={OLD_STACK}", "--pull=false", "--rm", "--network", "none"),
        *(
            "--container-daemon-socket",
            "-",
            "--no-cache-server",
            "--action-cache-path",
            project.scratch / "actions",
        ),
        *("--container-options", volumes),
        *(word for name, value in variables.items() for word in ("--env", f"{name}={value}")),
        *stand_ins(project.scratch / "stand-ins"),
    ]
    alone = ("unshare", "--net", "--map-current-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")
    env = {**project.env, "HOME": str(project.scratch), "ACT_DISABLE_VERSION_CHECK": "1"}
    output = call(*alone, act, "schedule", *flags, cwd=project.folder, env=env, code=1)
    print(output)

    report = json.loads((store / "artifacts/report/report.json").read_text())
    [suite], [cause] = report["suites"], report["causes"]
    assert suite["tests"] == {"tests/test_it.py::test_seeded": ".F", "tests/test_it.py::test_artifact": ".."}
    assert [(job["state"], job["problems"]) for job in suite["jobs"]] == [("passed", []), ("failed", [])]
    assert (cause["blame"], cause["new"]) == (
        "fails in the one cell with NPU_ASD_ENABLE 2, passes in the other",
        True,
    )
    assert len(list(store.glob("artifacts/*-results"))) == 4
    assert cause["blame"] in (store / "artifacts/report/report.html").read_text()
    assert "::error file=tests/test_it.py,line=8,title=tests/test_it.py%3A%3Atest_seeded::" in output
    assert "## What broke" in output
    assert len(list(store.glob("caches/*/ci-report/history.sqlite"))) == 2
    assert len(list(store.glob("artifacts/ci-lib-history-*/history.sqlite"))) == 1
