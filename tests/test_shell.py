"""A failure before a pipe counts, also where there is no bash."""

import subprocess

import pytest

from ci_lib.linux.shell import strict_shell


@pytest.mark.parametrize(
    ("script", "passes"), [("/bin/false | /bin/cat", False), ("false; true", False), ("false || true", True)]
)
def test_without_bash(script, passes, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda _: None)
    assert (subprocess.run(strict_shell(script), check=False).returncode == 0) == passes
