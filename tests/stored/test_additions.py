"""Stored files and fields that came after those in tests/formats. The samples here never change either."""

import json
from pathlib import Path

from ci_lib.host.results import read_imports
from ci_lib.model.events import EVENTS, JobStarted
from ci_lib.model.workflows import is_step

SAMPLES = Path(__file__).with_name("samples")


def test_imports():
    learned = read_imports(SAMPLES)["unit"]
    assert "torch" in learned.programs["test_a.py (children)"]
    assert learned.cold == {"test_b.py": "OMP_NUM_THREADS was changed"}


def test_no_added_field_of_a_journal_is_lost():
    for line in b"".join(map(Path.read_bytes, SAMPLES.glob("*.jsonl"))).splitlines():
        assert json.loads(EVENTS.encode(EVENTS.decode(line))) == json.loads(line)


def test_only_an_old_journal_is_a_steps_by_its_name():
    assert not is_step(EVENTS.decode((SAMPLES / "journal.jsonl").read_bytes().splitlines()[0]))
    assert is_step(JobStarted(1, "r", "step one", 1.0))
