"""The baseline file."""

import json
import os
import subprocess
import sys

import pytest

from ci_lib.linux.baselines import BaselineError, Key, look_up, record
from tests.support import PATIENCE

KEY = Key("cell", "test", "figure")
WRITER = """
import os, sys
from pathlib import Path
from ci_lib.linux.baselines import Key, look_up, record

path, children = Path(sys.argv[1]), []
for job in range(4):
    if not (pid := os.fork()):
        for number in range(25):
            key = Key(f"cell{job}", "test", f"figure{number}")
            record(path, key, number + 1)
            assert look_up(path, key) == number + 1  # without the lock, while the others write
        os._exit(0)
    children.append(pid)
sys.exit(any([os.waitpid(pid, 0)[1] for pid in children]))
"""


def holding(value):
    return f'{{"format": 1, "seconds": {{"cell": {{"test": {{"figure": {value}}}}}}}}}'


def test_the_text_is_sorted_with_a_line_for_each_figure(tmp_path):
    path = tmp_path / "new" / "baselines.json"
    assert look_up(path, KEY) is None
    record(path, Key("cell", "test", "z"), 9)
    path.chmod(0o664)
    record(path, KEY, 0.00123456)
    assert path.read_text() == (
        '{\n  "format": 1,\n  "seconds": {\n    "cell": {\n      "test": {\n'
        '        "figure": 0.001235,\n        "z": 9.0\n      }\n    }\n  }\n}\n'
    )
    assert path.stat().st_mode & 0o777 == 0o664
    assert list(path.parent.iterdir()) == [path]
    assert look_up(path, Key("another cell", "test", "figure")) is None


def test_each_processor_has_figures_of_its_own(tmp_path):
    path = tmp_path / "baselines.json"
    fast, slow = (Key("cell", "test", "figure", processor) for processor in ("fast", "slow"))
    path.write_text(holding(5))  # it names no processor, so any may use it
    assert [look_up(path, key) for key in (fast, slow)] == [5, 5]
    record(path, slow, 9)
    assert [look_up(path, key) for key in (fast, slow)] == [None, 9]
    record(path, fast, 1)
    assert [look_up(path, key) for key in (fast, slow)] == [1, 9]
    assert list(json.loads(path.read_text())["seconds"]) == ["cell", "cell on fast"]


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "\xff",
        holding(1)[:-3],
        f"<<<<<<< HEAD\n{holding(1)}",
        holding(1).replace('"format": 1', '"format": 2'),
        '{"format": 1}',
        '{"format": 1, "seconds": {"cell": 3}}',
        *map(holding, ['"1"', "0", "NaN", "Infinity", "true", "{}", '1, "figure": 2']),
    ],
)
def test_a_damaged_file_is_refused_and_kept(tmp_path, text):
    path = tmp_path / "baselines.json"
    path.write_text(text, encoding="latin-1")
    for use in (lambda: look_up(path, KEY), lambda: record(path, KEY, 1)):
        with pytest.raises(BaselineError, match="refused, and left as they are"):
            use()
    assert path.read_text(encoding="latin-1") == text


def test_a_write_that_fails_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_is_full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "baselines.json"
    record(path, KEY, 1)
    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(BaselineError, match="No space left"):
        record(path, KEY, 2)
    assert look_up(path, KEY) == 1
    assert list(tmp_path.iterdir()) == [path]


def test_concurrent_jobs_lose_nothing(tmp_path):
    path = tmp_path / "baselines.json"
    subprocess.run([sys.executable, "-c", WRITER, path], check=True, timeout=PATIENCE)
    assert [len(cell["test"]) for cell in json.loads(path.read_text())["seconds"].values()] == [25] * 4
