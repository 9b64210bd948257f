import textwrap
from pathlib import Path

import pytest

from ci_lib.model.errors import UsageError
from ci_lib.pipeline import load


@pytest.fixture
def repo(tmp_path, monkeypatch):
    """A repository with a `tests` folder, as the current folder."""
    for folder in (".git", "tests"):
        (tmp_path / folder).mkdir()
    (tmp_path / "tests/test_sums.py").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def loaded(repo):
    def loaded(text):
        data = text if isinstance(text, bytes) else textwrap.dedent(text).lstrip("\n").encode()
        Path("ci.yml").write_bytes(data)
        return load(Path("ci.yml"))

    return loaded


@pytest.fixture
def errors(loaded):
    def errors(text):
        with pytest.raises(UsageError) as raised:
            loaded(text)
        return str(raised.value).splitlines()

    return errors
