"""pytest's record of failed tests, which `--lf` reads. No single session need have heard of all the tests."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterable
from pathlib import Path

from ci_lib.model.results.records import Outcome, Verdict


def update(file: str, verdicts: Iterable[Verdict]) -> None:
    """As under pytest, a cache that cannot be read or written costs only `--lf`."""
    path, before = Path(file), {}
    with contextlib.suppress(OSError, ValueError, TypeError, RecursionError):
        before = dict(json.loads(path.read_bytes()))
    failed = dict(before)
    for verdict in verdicts:
        if verdict.outcome.is_bad:
            failed[verdict.test] = True
        elif verdict.outcome is Outcome.PASSED:
            failed.pop(verdict.test, None)
    if file and failed != before:
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(failed, indent=2))
