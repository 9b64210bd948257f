"""Write GitHub's annotations, which mark each cause of a failure at its line in the repository."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator

from ci_lib.model.text import counted, headline
from ci_lib.reports.failure_text import printable
from ci_lib.reports.nightly.analysis import Report
from ci_lib.reports.nightly.results import Failure

MOST = 9  # a step shows ten errors, and the runner adds one for its exit code
_PLACE = re.compile(r'File "([^"\n]+)", line (\d+)|^(\S[^:\n]*\.py):(\d+):', re.MULTILINE)


def commands(report: Report, is_file: Callable[[str], bool]) -> Iterator[str]:
    """`is_file` takes a path from the repository's root."""
    for cause in report.causes[:MOST]:
        first = cause.tests[0]
        job = next(job for job in report.suites[first.suite] if job.cell.id == first.cells[0])
        more = f" and {counted(len(cause.tests) - 1, 'more test')}" if len(cause.tests) > 1 else ""
        properties = {
            **_place(job.failures[first.test], first.test, is_file),
            "title": headline(first.test, 200) + more,
        }
        listed = ",".join(f"{name}={_escaped(value, ':,')}" for name, value in properties.items())
        message = "\n".join(filter(None, (job.failures[first.test].message, str(cause.blame), job.name)))
        yield f"::{'warning' if job.may_fail else 'error'} {listed}::{_escaped(message)}"


def _place(failure: Failure, test: str, is_file: Callable[[str], bool]) -> dict[str, str]:
    """Find the innermost frame that is in the repository, which the job may have had in another folder."""
    detail = failure.ranks[0].detail if failure.ranks else ""
    places = [(found[1] or found[3], found[2] or found[4]) for found in _PLACE.finditer(detail)]
    for path, line in places if "most recent call first" in detail else reversed(places):
        parts = path.split("/") if "-packages/" not in path and "/lib/python" not in path else []
        endings = ("/".join(parts[start:]) for start in range(len(parts)) if parts[start] not in ("", ".."))
        if file := next(filter(is_file, endings), ""):
            return {"file": file, "line": line}
    file = test.partition("::")[0]
    return {"file": file} if is_file(file) else {}


def _escaped(text: str, more: str = "") -> str:
    return re.sub(f"[%\n{more}]", lambda found: f"%{ord(found[0]):02X}", printable(text))
