"""Oversized input gets one message, within 1 GB of memory."""

import os
import resource

import pytest

from tests.reports.nights import passed, write_job


def capped(project, *words):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))

    ran = project.run(*words, preexec_fn=cap)
    assert "Traceback" not in ran.output
    return ran


def aliases(name, count):
    return (
        f"version: 1\n.s: &s {'x' * 100_000}\nsuites: {{{name}: {{command: [{','.join(['*s'] * count)}]}}}}"
    )


def test_a_pipeline_whose_aliases_repeat_a_long_text(project):
    project.write("pipelines/ci.yml", aliases("s", 20_000))
    ran = capped(project, "plan")
    assert (ran.code, "ci.yml:3: The file expands to over 8,000,000 characters" in ran.output) == (2, True)


def test_a_folder_of_files_that_each_keep_to_the_limits(project):
    for number in range(200):
        project.write(f"pipelines/{number:03}.yml", aliases(f"s{number}", 70))
    ran = capped(project, "plan")
    assert (ran.code, "004.yml:3: The folder's files hold" in ran.output) == (2, True)


def test_records_and_reports(project):
    write_job(project.folder / "ci-results", [passed("a")])
    project.write("test_a.py", "def test_a(): pass")
    os.truncate(project.write("big", ""), 3 << 30)
    ran = capped(project, "test", "test_a.py", "--durations", "big")
    assert (ran.code, "big is not a file of durations (it is over 128 MiB)" in ran.output) == (2, True)
    ran = capped(project, "report", "--previous", "big", "--history", "big")
    assert (ran.code, "it is over 128 MiB" in ran.output, "not a database" in ran.output) == (0, True, True)


@pytest.mark.parametrize("line", [b"", b"\n"], ids=["one long line", "many torn lines"])
def test_a_journal(project, line):
    journal = write_job(project.folder / "ci-results", [passed("a")]) / "journal.jsonl"
    with journal.open("ab") as file:
        file.write(line * 10_000_000)
        file.truncate(3 << 30)
    ran = capped(project, "report")
    assert (ran.code, "is torn" in ran.output) == (3, True)
