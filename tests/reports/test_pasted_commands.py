"""The commands that the page and the summary give work in a shell, exactly as they are copied."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from tests.reports.nights import chromium
from tests.support import PATIENCE

pytestmark = pytest.mark.slow

PIPELINE = "version: 1\nmatrices: {m: {axes: {MODE: [a, b]}}}\nsuites: {unit: {tests: test_a.py}}"
TESTS = """
    import lab, pytest

    @pytest.mark.parametrize("text", ["it's  $HOME `x` <b>"])
    def test_a(text):
        assert lab.f() == 1

    def test_other():
        pass
"""
BROKEN = "import os\ndef f(): return 1 + (os.environ['MODE'] == 'b')"


def shell(project, command):
    env = {**project.env, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{project.env['PATH']}"}
    done = subprocess.run(
        ["sh", "-c", command], cwd=project.folder, env=env, capture_output=True, text=True, timeout=PATIENCE
    )
    print(done.stdout, done.stderr)
    return done


def commit(project, source):
    project.write("lab.py", source)
    git = "git -c user.name=ci -c user.email=ci@example.com"
    return shell(project, f"git add *.py && {git} commit -qm change && git rev-parse HEAD").stdout.strip()


def test_the_commands_reproduce_a_failure_and_find_its_commit(project):
    project.write("pipelines/ci.yml", PIPELINE)
    project.write("test_a.py", TESTS)
    night = "ci-lib run unit --matrix m; ci-lib report --out ci-report"
    shell(project, "git init -q")
    commit(project, "def f(): return 1")
    assert shell(project, night).returncode == 0
    first_bad = commit(project, BROKEN)
    commit(project, f"{BROKEN}\nUNRELATED = 1")
    assert shell(project, night).returncode == 1

    with chromium() as browser:
        page = browser.new_page(permissions=["clipboard-read"])
        page.goto((project.folder / "ci-report/report.html").as_uri())
        page.click("summary:has-text('Find the commit')")
        copied = []
        for button in page.locator(".command button").all():
            button.click()
            copied.append(page.evaluate("navigator.clipboard.readText()"))
    bisect, rerun, bisect_in_row = copied
    summary = MarkdownIt().parse((project.folder / "ci-report/report.md").read_text())
    assert [token.content for token in summary if token.type == "fence"] == [f"{bisect}\n"]
    assert bisect_in_row == bisect

    again = shell(project, rerun)
    assert again.returncode == 1
    assert "assert 2 == 1" in again.stdout
    assert "test_other" not in again.stdout
    assert f"first bad: {first_bad}" in shell(project, bisect).stdout
