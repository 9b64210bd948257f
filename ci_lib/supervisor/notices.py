"""Tells the user where a run differs from plain pytest, and which switch undoes that."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Sequence

from ci_lib.imports import sources
from ci_lib.model.batches import Batch, Style
from ci_lib.model.events import Note
from ci_lib.model.import_log import ColdStart, cold_summary
from ci_lib.supervisor.job import Job
from ci_lib.supervisor.launcher import Sessions

_MOST_NAMED = 5
_SLOW_SECONDS = 5
_GUARD = re.compile(r"^if\b.*__name__.*__main__|^if\b.*__main__.*__name__", re.MULTILINE)
_STARTS_TESTS = re.compile(r"main|run_tests?|test\w*")
_PASSES_ON = ("exit", "SystemExit")


def before_tests(job: Job) -> None:
    collection = job.collection
    for text in (*collection.notices, *collection.warnings):
        job.warn(text)
    if files := [file for file in collection.files if main_block_does_more(sources.read(file))]:
        names = _some([os.path.relpath(file, job.spec.root) for file in files])
        job.warn(
            f"the `__main__` block of {names} does more than start the tests, and pytest does not run it. "
            "--launch script runs each file as `python FILE`."
        )


def after_tests(job: Job, batches: Sequence[Batch], sessions: Sessions, seconds_lost_to_order: float) -> None:
    files = {case.file for batch in batches for case in batch if case.style in (Style.FILE, Style.TORCHRUN)}
    if len(files) > 1 and not job.suite.span_files:
        shared = job.collection.shared_state
        split = [what for what, users in shared.items() if len(files.intersection(users)) > 1]
        if split := [*split, *sorted(sessions.changed_state)]:
            job.warn(
                f"each file ran in a process of its own, so {_some(split)} saw one file at a time. "
                "--span-files runs them all in one session, as plain pytest does."
            )
    seconds = sessions.collection_seconds
    if sum(seconds) > _SLOW_SECONDS and (why := _why_own_sessions(job)):
        job.emit(
            Note(
                f"{len(seconds)} sessions spent {sum(seconds):.0f} s collecting "
                f"again, because {why}. --span-files runs all files in one session."
            )
        )
    if seconds_lost_to_order > _SLOW_SECONDS:
        job.emit(
            Note(
                f"--jobs auto would have saved about {seconds_lost_to_order:.0f} s, by running files side by "
                "side. Use it if no test depends on the files or ports of another."
            )
        )
    starts = job.import_history.cold_starts
    if why := job.why_children_start_cold:
        starts = [ColdStart(why, start.seconds) for start in starts]
    if not job.suite.commands and (summary := cold_summary(starts, job.import_history.repeated)):
        job.emit(Note(summary))


def _why_own_sessions(job: Job) -> str:
    effects = job.collection.effects
    if job.suite.span_files or job.why_cold:
        return ""
    if job.collection.coverage:
        return "coverage must see each file's imports"
    return f"importing the tests {effects.hazard}" if effects.hazard else effects.needs_own_process


def main_block_does_more(source: str) -> bool:
    if not _GUARD.search(source):
        return False
    try:
        blocks = [node for node in ast.parse(source).body if isinstance(node, ast.If)]
    except (SyntaxError, ValueError):
        return False
    return not all(_only_starts_tests(block) for block in blocks if "__main__" in ast.dump(block.test))


def _only_starts_tests(node: ast.AST | None) -> bool:
    if isinstance(node, ast.If):
        return all(map(_only_starts_tests, (*node.body, *node.orelse)))
    if isinstance(node, ast.Expr) or (isinstance(node, ast.Assign) and isinstance(node.value, ast.Call)):
        return _only_starts_tests(node.value)
    if isinstance(node, ast.Raise):
        return True  # such a file refuses to be run, or passes an exit code on
    if isinstance(node, ast.Call):
        name = ast.unparse(node.func).rpartition(".")[2]
        return name in _PASSES_ON or bool(_STARTS_TESTS.fullmatch(name))
    return isinstance(node, (ast.Import, ast.ImportFrom, ast.Pass, ast.Constant))


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more
