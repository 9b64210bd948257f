"""One job as JUnit XML.

junit-xml builds the tree, and we mend it: that library writes an empty failure as a pass, lets
characters through that break every parser, and adds attributes that Jenkins's schema forbids.
"""

from __future__ import annotations

import xml.etree.ElementTree as ET
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timezone

import junit_xml

from ci_lib.model.job_record import JobRecord
from ci_lib.model.results import memory
from ci_lib.model.results.records import Outcome, Verdict
from ci_lib.model.text import clip
from ci_lib.reports.failure_text import account, headline, outputs, printable

# GitLab refuses a file of 30 MB, and an escaped character takes up to six bytes.
_TEXT_PER_FILE, _MOST_PER_TEXT, _LEAST_PER_TEXT = 4_000_000, 100_000, 200
_WARNINGS_PER_FILE = 800_000


def render(job: JobRecord, strict: bool = False, folder: str = "") -> bytes:
    """`strict` leaves out what Jenkins's schema forbids. `folder` is the job's, from the project's root."""
    verdicts = job.verdicts()
    failures = sum(v.outcome.is_bad for attempts in job.attempts.values() for v in attempts)
    failures += sum(event.attempt.outcome.is_bad for events in job.set_aside.values() for event in events)
    limit = max(_LEAST_PER_TEXT, min(_MOST_PER_TEXT, _TEXT_PER_FILE // (2 * failures or 1)))
    warned = sum(bool(verdict.warnings) for verdict in verdicts)
    names: Counter[tuple[str, str]] = Counter()
    cases = [_case(verdict, job, names, limit, folder) for verdict in verdicts]
    for case, verdict in zip(cases, verdicts):
        if history := _history(verdict.test, job):
            share = min(_MOST_PER_TEXT, max(_LEAST_PER_TEXT, _TEXT_PER_FILE // (2 * len(verdicts))))
            case.stdout = "\n".join(filter(None, (case.stdout, printable(clip(history, share)))))
        if verdict.warnings:
            case.stderr = printable(
                clip("\n".join(verdict.warnings), min(_MOST_PER_TEXT, _WARNINGS_PER_FILE // warned))
            )
    started = datetime.fromtimestamp(job.header.started, timezone.utc)
    suite = junit_xml.TestSuite(
        printable(f"{job.name}: {job.platform}" if job.platform else job.name),
        cases,
        timestamp=started.strftime("%Y-%m-%dT%H:%M:%S"),
        properties={printable(name): printable(value) for name, value in _properties(job).items()},
        stderr=printable(clip("\n".join(note.text for note in job.notes if note.warning), _MOST_PER_TEXT)),
    ).build_xml_doc()

    del suite.attrib["disabled"]
    attempts = (attempt for of_test in job.attempts.values() for attempt in of_test)
    for name, value in dict.fromkeys(pair for attempt in attempts for pair in attempt.suite_properties):
        _add_property(suite[0], name, value)
    suite.set("time", f"{job.seconds or sum(verdict.seconds for verdict in verdicts):.3f}")
    for element, verdict in zip(suite.iter("testcase"), verdicts):
        element.set("time", f"{verdict.seconds:.3f}")
        _add_earlier_attempts(element, verdict, job, limit)
        if strict:
            element.attrib.pop("file", None)
        elif verdict.properties or verdict.chips or verdict.memory:
            properties = ET.SubElement(element, "properties")
            chips = {"chips": ",".join(map(str, verdict.chips))} if verdict.chips else {}
            peaks = dict(memory.as_properties(verdict.memory))
            for name, value in {**chips, **verdict.properties, **peaks}.items():
                _add_property(properties, name, value)
    return _document([suite])


def _add_property(properties: ET.Element, name: str, value: str) -> None:
    ET.SubElement(properties, "property", name=printable(name), value=printable(clip(value, 1000)))


def merge(documents: Iterable[bytes]) -> bytes:
    return _document([suite for document in documents for suite in ET.fromstring(document)])


def _document(suites: Sequence[ET.Element]) -> bytes:
    totals = {key: str(sum(int(s.attrib[key]) for s in suites)) for key in ("tests", "failures", "errors")}
    root = ET.Element("testsuites", totals, time=f"{sum(float(s.attrib['time']) for s in suites):.3f}")
    root.extend(suites)
    ET.indent(root)
    return bytes(ET.tostring(root, encoding="utf-8", xml_declaration=True))


def names_of(test: str, suite: str) -> tuple[str, str, str | None]:
    """Return the classname, the name and the file, as pytest has them."""
    address, bracket, parameters = test.partition("[")
    file, *scopes = address.split("::")
    if not scopes and (" " in file or not file.endswith(".py")):  # a command, or a step of the job
        return suite, test, None
    *classes, name = [file.removesuffix(".py").replace("/", "."), *scopes]
    return ".".join(classes), name + bracket + parameters, file


def _case(
    verdict: Verdict, job: JobRecord, names: Counter[tuple[str, str]], limit: int, folder: str
) -> junit_xml.TestCase:
    classname, name, file = names_of(printable(verdict.test), printable(job.header.suite))
    names[classname, name] += 1
    if names[classname, name] > 1:  # GitLab would show only one of them
        name = f"{name} ({names[classname, name]})"
    case = junit_xml.TestCase(name, classname or name, file=file)
    message = printable(clip(headline(verdict), limit)) or verdict.outcome.value
    if verdict.outcome.is_bad:
        # GitLab shows the body and drops the message, so the body starts with it.
        body = printable(clip(account(verdict, job), limit)) or message
        add = case.add_failure_info if verdict.outcome is Outcome.FAILED else case.add_error_info
        add(message, body, "infrastructure" if verdict.infrastructure else None)
        log = next((result.log for result in verdict.ranks if result.log), "")
        attachment = f"[[ATTACHMENT|{folder}/{log}]]\n" if folder and log else ""
        case.stdout = printable(attachment + clip(outputs(verdict, folder), limit))
    elif verdict.outcome is not Outcome.PASSED:
        case.add_skipped_info(printable(message))
    return case


def _history(test: str, job: JobRecord) -> str:
    """Return a line for each attempt, if there were several."""
    attempts, set_aside = job.attempts.get(test, []), job.set_aside.get(test, [])
    if len(attempts) < 2 and not set_aside:
        return ""
    lines = [f"set aside, since {event.why}: {_in_brief(event.attempt)}" for event in set_aside]
    lines += (f"attempt {number}: {_in_brief(attempt)}" for number, attempt in enumerate(attempts, 1))
    return "\n".join(["--- attempts ---", *lines])


def _in_brief(attempt: Verdict) -> str:
    text = f"{attempt.outcome.value} in {attempt.seconds:.2f} s"
    if attempt.reason:
        text += f" ({attempt.reason})"
    return f"{text}: {attempt.message}" if attempt.message else text


def _add_earlier_attempts(element: ET.Element, last: Verdict, job: JobRecord, limit: int) -> None:
    """Add them in Surefire's elements, which Jenkins reads."""
    earlier = [
        ("rerun", replace(event.attempt, message=f"{event.attempt.message} (set aside, since {event.why})"))
        for event in job.set_aside.get(last.test, [])
        if event.attempt.outcome.is_bad
    ]
    earlier += (
        ("rerun" if last.outcome.is_bad else "flaky", attempt)
        for attempt in job.attempts.get(last.test, [])[:-1]
    )
    for tag, attempt in earlier:
        tag += "Failure" if attempt.outcome is Outcome.FAILED else "Error"
        child = ET.SubElement(element, tag, type=attempt.outcome.value, message=printable(headline(attempt)))
        ET.SubElement(child, "stackTrace").text = printable(clip(account(attempt, job), limit))
        ET.SubElement(child, "system-out").text = printable(clip(outputs(attempt), limit))
    if last.outcome is Outcome.XFAILED:
        element[0].set("type", "pytest.xfail")


def _properties(job: JobRecord) -> dict[str, str]:
    header, machine = job.header, job.machine
    properties = {
        "cell": header.cell,
        "seed": str(header.seed),
        "host": header.host,
        "commit": header.commit,
        "emulated": header.emulated,
        **header.axes,
    }
    if machine:
        properties.update(machine.versions, backend=machine.backend, device=machine.device or "cpu")
        properties.update(stands_in_for=machine.stands_in_for, nodes=", ".join(machine.hosts))
    return {name: value for name, value in properties.items() if value}
