import os
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
import xmlschema
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.model.events import FORMAT, Collected, Described, JobFinished, JobStarted, Note
from ci_lib.model.job_record import JobRecord
from ci_lib.model.results.records import Fate, Outcome, RankResult, Verdict
from ci_lib.reports import junit

anything = st.text(st.characters() | st.sampled_from("\x00\x1b\r\ufffe\uffff\udc80<>&]"), max_size=20)


def job_of(*verdicts, suite="suite"):
    job = JobRecord(JobStarted(FORMAT, "run", suite, 0.0))
    tests = Collected(tuple(verdict.test for verdict in verdicts))
    for event in (Described("gloo"), tests, *verdicts, Note(suite, warning=True), JobFinished(0.1 + 0.2)):
        job.record(event)
    return job


def cases_of(job, **options):
    return list(ET.fromstring(junit.render(job, **options)).iter("testcase"))


@given(st.lists(anything, unique=True, max_size=4), st.sampled_from(Outcome), anything)
def test_any_text_gives_a_file_that_says_the_same(names, outcome, text):
    rank = RankResult(0, Fate.FAILED, text, text, text)
    verdicts = [
        Verdict(f"a.py::{name}", outcome, text, ranks=(rank,), properties={text: text}) for name in names
    ]
    root = ET.fromstring(junit.render(job_of(*verdicts, suite=text)))
    cases = list(root.iter("testcase"))
    assert len({(case.get("classname"), case.get("name")) for case in cases}) == len(names)
    tag = {"failed": "failure", "xfailed": "skipped"}.get(outcome.value, outcome.value)
    assert len(list(root.iter(tag))) == (0 if outcome is Outcome.PASSED else len(names))
    assert int(root.get("failures")) + int(root.get("errors")) == outcome.is_bad * len(names)
    assert not root.text.strip()


@pytest.mark.parametrize(
    ("test", "classname", "name"),
    [
        ("a/test_b.py::C::D::test_e[x::y/z.py]", "a.test_b.C.D", "test_e[x::y/z.py]"),
        ("a/test_b.py", "a.test_b", "a.test_b"),
        ("python train.py", "suite", "python train.py"),
    ],
)
def test_names_are_pytests(test, classname, name):
    [case] = cases_of(job_of(Verdict(test, Outcome.PASSED)))
    assert (case.get("classname"), case.get("name")) == (classname, name)


def test_gitlab_finds_the_reason_every_rank_and_the_log():
    ranks = [RankResult(n, Fate.FAILED, f"reason {n}", output="said", log=f"logs/{n}.log") for n in (1, 0)]
    [case] = cases_of(
        job_of(Verdict("a.py::t", Outcome.FAILED, "headline", ranks=tuple(ranks))), folder="out"
    )
    assert case.find("failure").text == "headline\n\nrank 0: failed: reason 0\nrank 1: failed: reason 1"
    [output] = case.findall("system-out")
    assert output.text.startswith("[[ATTACHMENT|out/logs/1.log]]")


def test_many_loud_failures_fit_gitlabs_limit():
    loud = (RankResult(0, Fate.FAILED, "m", "&" * 16_000, "\x00" * 12_000),)
    job = job_of(*(Verdict(f"a.py::t{n}", Outcome.FAILED, "m", ranks=loud) for n in range(1500)))
    assert len(junit.render(job)) < 30_000_000


@pytest.fixture(params=["ours", "Jenkins's"])
def schema(request):
    if request.param == "ours":
        return xmlschema.XMLSchema(Path(__file__).with_name("strict_junit.xsd"))
    if "CI_LIB_SHARED" not in os.environ:
        pytest.skip(
            "JUnit was not checked against Jenkins's schema: there is no $CI_LIB_SHARED/data/junit-10.xsd"
        )
    return xmlschema.XMLSchema(Path(os.environ["CI_LIB_SHARED"], "data", "junit-10.xsd"))


def test_strict_file_is_valid_under_the_schema(schema):
    rank = (RankResult(0, Fate.FAILED, "m", "d", "o"),)
    verdicts = [Verdict(f"a.py::{o.name}", o, "m", 0.12345, rank, properties={"a": "b"}) for o in Outcome]
    retried = [Verdict(verdict.test, Outcome.PASSED, attempt=2) for verdict in verdicts[3:4]]
    job = job_of(*verdicts, *retried, Verdict(verdicts[4].test, Outcome.ERROR, attempt=2))
    schema.validate(junit.render(job, strict=True).decode())
    assert not schema.is_valid(junit.render(job).decode())
