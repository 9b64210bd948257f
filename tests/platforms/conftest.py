import pytest

from tests.platforms.pipelines import LAB_FILES


@pytest.fixture
def repository(tmp_path, monkeypatch):
    for folder in (".git", "pipelines"):
        (tmp_path / folder).mkdir()
    for name in LAB_FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "tests/nightly.txt").write_text("tests/models")
    monkeypatch.chdir(tmp_path)
