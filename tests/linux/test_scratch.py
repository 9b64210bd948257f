"""The temporary folders never take the only copy of a file with them."""

import os
import tempfile
from pathlib import Path

import pytest

from ci_lib.linux import scratch


@pytest.fixture
def gang(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "job/1").mkdir(parents=True)
    return str(tmp_path / "job/1")


@pytest.mark.parametrize("make", [Path.touch, lambda path: path.symlink_to("/")], ids=["file", "link"])
@pytest.mark.parametrize("is_orderly", [False, True])
def test_a_tmpdir_with_a_new_file_stays_if_its_gang_was_cut_short(gang, make, is_orderly):
    moved = Path(scratch.make_tmpdir(gang), "deep/moved")
    moved.parent.mkdir()
    make(moved)
    assert scratch.remove_gang(gang, is_orderly) == ("" if is_orderly else str(moved.parents[1]))
    assert os.path.lexists(moved) != is_orderly


def test_a_tmpdir_without_data_goes(gang, tmp_path):
    tmpdir = Path(scratch.make_tmpdir(gang))
    (tmpdir / "folder").mkdir()
    os.mkfifo(tmpdir / "folder/pipe")
    scratch.remove(str(tmp_path / "job"))
    assert not list(tmp_path.iterdir())


def test_a_work_folder_that_cannot_be_moved_stays_whole(gang, tmp_path):
    (tmp_path / "results").write_text("no folder")
    scratch.make_workdir(gang, str(tmp_path / "results/files/1"))
    Path(scratch.workdir_of(gang), "weights").write_text("trained")
    with pytest.raises(OSError, match="it stays in") as raised:
        scratch.keep_workdir(gang)
    scratch.make_workdir(gang, str(tmp_path / "next"))
    scratch.remove(str(tmp_path / "job"))
    [weights] = tmp_path.rglob("weights")
    assert weights.read_text() == "trained"
    assert str(weights.parent) in str(raised.value)
    assert not (tmp_path / "job").exists()


def test_a_pipe_does_not_stop_a_move_to_another_disk(gang, tmp_path):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as results:
        scratch.make_workdir(gang, f"{results}/files/1")
        os.mkfifo(f"{scratch.workdir_of(gang)}/pipe")
        Path(scratch.workdir_of(gang), "weights").write_text("trained")
        scratch.keep_workdir(gang)
        assert Path(results, "files/1/weights").read_text() == "trained"
    assert [path.name for path in tmp_path.iterdir()] == ["job"]
