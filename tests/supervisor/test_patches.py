"""When Python, torch or pytest lacks something that we patch or rely on."""

import json
import os
from types import SimpleNamespace

from ci_lib.children.entries import ENTRIES, Waiting
from ci_lib.children.patches import child_processes
from ci_lib.linux import gang_env
from ci_lib.model.ipc.gang_files import GANG_VARIABLE


def remove_at_start(project, statement):
    """The environment's own `sitecustomize` runs in every interpreter, just after ours."""
    project.env["PYTHONPATH"] = str(project.write("site/sitecustomize.py", statement).parent)


def test_a_missing_name_that_verdicts_depend_on_is_a_fault(project):
    remove_at_start(project, "import atexit; del atexit._clear")
    project.write("test_a.py", "def test_a(): pass")
    ran = project.run("test", ".")
    assert ran.code == 2
    assert "_clear is missing" in ran.output


def test_a_changed_torch_still_imports_and_the_run_is_not_green(project):
    for file in ("__init__", "multiprocessing/__init__", "multiprocessing/spawn"):
        project.write(f"other/torch/{file}.py", "")
    project.write("other/torch/version.py", "__version__ = '9.0'")
    project.env["PYTHONPATH"] = str(project.folder / "other")
    project.write("test_a.py", "def test_a(): import torch.multiprocessing.spawn")
    ran = project.run("test", "test_a.py")
    assert (ran.code, ran.outcomes) == (2, {"test_a": "passed", "(job)": "error"})
    problems = json.loads(project.run("doctor", "--json").output)["problems"]
    assert any("ProcessContext.join, ProcessException is missing" in problem for problem in problems)


def test_another_missing_name_is_a_warning(project):
    project.write("conftest.py", "import _pytest.config; del _pytest.config.default_plugins")
    project.write("test_a.py", "def test_a(): pass")
    ran = project.run("test", ".")
    assert (ran.code, "warning: ci-lib cannot work with this version of _pytest.config" in ran.output) == (
        0,
        True,
    )


def test_a_question_about_waits_may_come_between_two_lines(tmp_path, monkeypatch):
    """Python gives some instructions no line, such as the jump at the end of a loop."""
    monkeypatch.setitem(gang_env.variables, GANG_VARIABLE, str(tmp_path))
    frame = SimpleNamespace(f_globals={}, f_code=remove_at_start.__code__, f_lineno=None, f_back=None)
    child_processes._tell_wait(0, frame)
    assert ENTRIES.decode((tmp_path / "ledger").read_bytes()) == Waiting(os.getpid())
