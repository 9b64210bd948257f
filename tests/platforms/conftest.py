import contextlib

import pytest

from ci_lib.platforms import storage
from ci_lib.reports.nightly import page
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


@pytest.fixture
def new_service(tmp_path, monkeypatch):
    """Return a function that makes a stand-in for a service, whose project has the files generated from a pipeline."""
    monkeypatch.setattr(storage, "RETRY_DELAYS", (0,))
    monkeypatch.setattr(page, "render", lambda *_: b"")  # it takes most of a small report's time
    with contextlib.ExitStack() as services:

        def new_service(kind, pipeline):
            service = services.enter_context(contextlib.closing(kind(tmp_path / "service", pipeline)))
            service.generate()
            return service

        yield new_service
