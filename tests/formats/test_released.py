"""What users stored must open whole in every later release. The files in the numbered folders never change."""

import json
import shutil
from pathlib import Path

import pytest

from ci_lib.host.results import read_durations
from ci_lib.linux import baselines
from ci_lib.model.events import EVENTS
from ci_lib.model.gates import Gate
from ci_lib.model.mounts import Mount
from ci_lib.model.suite import Override
from ci_lib.pipeline import load, plan
from ci_lib.reports import journals
from ci_lib.reports.nightly import stored
from ci_lib.selection import store
from ci_lib.selection.blobs import Blobs

FIRST = Path(__file__).with_name("1")


@pytest.mark.parametrize("name", ["journal.jsonl", "headers.jsonl"])
def test_no_field_of_a_journal_is_lost(name):
    for line in (FIRST / name).read_bytes().splitlines():
        assert json.loads(EVENTS.encode(EVENTS.decode(line))) == json.loads(line)


def test_journal_gives_its_verdicts():
    job = journals.read(FIRST / "journal.jsonl")
    assert job.summary() == "1 passed, 1 skipped, 1 xfailed, 1 failed, 2 errors, 1 flaky"
    assert job.exit_code() == 1


def test_pipeline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Lab.Dockerfile").touch()
    pipeline = load(Path(shutil.copy(FIRST / "ci.yml", tmp_path)))
    hosted = pipeline.suites["unit"]
    assert hosted.suite.overrides == (
        Override(
            "*::test_cache", Gate(versions={"cann": ">=8.6.0"}), 1200, 4, True, "hangs on restart", True, 2
        ),
    )
    assert (hosted.suite.pytest_args, hosted.suite.device_wait) == (("-k", "not slow"), 5400)
    assert (hosted.mounts, hosted.shm_size) == ((Mount("~/models", "/models", True),), 8 << 30)
    # Cell ids are keys in baselines and reports, so they are stored too.
    assert [(job.suite, job.cell_id, job.runs) for job in plan(pipeline, "nightly").jobs] == [
        ("unit", "A2-cann8.5.0-torch2.9.0-py3.11-NPU_ASD_ENABLE.0", False),
        ("unit", "A2-cann9.0.0-torch2.9.0-py3.11-NPU_ASD_ENABLE.0", True),
        ("unit", "A2-cann9.0.0-torch2.9.0-py3.11-NPU_ASD_ENABLE.2", True),
        ("unit", "A2-cann9.0.0-torch2.10.0-npu2.10.0", True),
        ("paddle", "", True),
    ]


def test_durations():
    assert read_durations(FIRST / "durations.json") == {"unit": {"test_a.py::test_flaky": 0.25}}


def test_baselines():
    key = baselines.Key("gloo-cpu", "test_a.py::test_flaky (world size 2)", "sum")
    assert baselines.look_up(FIRST / "baselines.json", key) == 0.001


def test_passes(tmp_path):
    record = store.read(Path(shutil.copy(FIRST / "passes.sqlite", tmp_path)), ("test", ""))
    [one], blobs = record.passes, Blobs(record.blobs)
    assert [(verdict.test, verdict.outcome.value) for verdict in one.verdicts] == [
        ("test_a.py::test_a", "passed")
    ]
    assert "file data.txt" in blobs.get(one.inputs[-1])
    assert "test_a.py:test_a()" in blobs.get(one.uses[-1])
    assert len(record.failures) == 1


def test_report():
    [job] = stored.parse((FIRST / "report.json").read_bytes())
    assert (job.suite, job.cell.id) == ("unit", "A2-cann9.0.0")
    marks = [
        job.marks[f"test_a.py::test_{name}"] for name in ("flaky", "skipped", "known", "failed", "error")
    ]
    assert marks == list("~sxF?")
