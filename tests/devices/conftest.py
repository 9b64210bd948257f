import os
import sys

import pytest


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """A folder at the head of PATH, on a machine with no masks and no CANN. Stand-in tools go there."""
    folder = tmp_path / "bin"
    folder.mkdir()
    (folder / "python3").symlink_to(sys.executable)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.defpath}")
    for name in list(os.environ):
        if name.startswith(("ASCEND_", "CUDA_", "HCCL_", "STANDIN_")):
            monkeypatch.delenv(name)
    return folder


@pytest.fixture
def script(tools):
    def write(name, body):
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)

    return write
