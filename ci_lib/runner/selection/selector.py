"""One job's use of the record of passes: which batches must run, and what to record when they have."""

from __future__ import annotations

import functools
import os
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath

from ci_lib.decisions.selection import checking, keys
from ci_lib.decisions.selection.blobs import Blobs
from ci_lib.decisions.selection.checking import Checker
from ci_lib.imports import kinds
from ci_lib.model.ipc import input_log
from ci_lib.model.passes import Pass, Passes
from ci_lib.model.results.records import Verdict
from ci_lib.model.scheduling.batches import Batch, Style
from ci_lib.runner.context import JobContext
from ci_lib.runner.selection import settings
from ci_lib.runner.selection.dependencies import NAMED, OWN_FILE, USE, Dependencies, Deriver, named_inputs
from ci_lib.runner.selection.present import Present, content_of, digest
from ci_lib.runner.selection.traces import Ancestry, Entry, Trace, Traces

_WHOLE_JOB = "job"
_BESIDE_TESTS = ("__init__.py", "conftest.py", "pytest.ini")  # pytest looks for these in every folder above


@dataclass(frozen=True)
class Choice:
    why: str = ""  # the batch must run
    earlier: Pass | None = None  # that holds, so it need not


def key_of(batch: Batch) -> str:
    return digest([case.id for case in batch])


def _is_collected(entry: Entry) -> bool:
    """A test file that fails or skips itself on import is tried by every collection too."""
    is_tried = entry.kind == input_log.IMPORTED and kinds.is_test(PurePath(entry.subject).stem)
    return is_tried or entry.kind == input_log.COLLECTED


class Selector:
    def __init__(self, job: JobContext, logs: str) -> None:
        spec, began = job.spec, os.stat(input_log.start_file(logs)).st_ctime_ns
        self._job, self._traces, self._blobs = job, Traces(logs), Blobs(spec.passes.blobs)
        self._present = Present(spec.root, dict(os.environ), began)
        self._recorded: dict[str, list[Pass]] = {}
        for one in spec.passes.passes:
            self._recorded.setdefault(one.batch, []).append(one)
        # Gangs' own folders have four hex digits. pytest's are named in a gang that has none.
        temporary = (
            f"{re.escape(tempfile.gettempdir())}(/([0-9a-f]{{4}}|pytest-of-[^/]*|ci-lib-[^/]*)(/.*)?)?"
        )
        self._temporary = re.compile(f"{temporary}|{re.escape(spec.results)}(/.*)?", re.DOTALL)
        self._deriver = Deriver(self._present, self._blobs, self._is_temporary)
        self._settings = settings.of_job(spec, job.machine, self._present)
        tests = self._present.without_root(repr((job.suite.tests, job.suite.excluded, job.suite.overrides)))
        self._settings_of_job = self._blobs.put({**self._settings, "the suite's tests": digest(tests)})
        self._collection: frozenset[Entry] = frozenset()
        self._shared = functools.lru_cache(maxsize=32)(self._shared_by)
        self._settings_id = functools.cache(self._put_settings)
        self._checker = functools.cache(functools.partial(Checker, self._blobs, self._present))

    def take_collection(self, gangs: Sequence[str]) -> None:
        """It has decided each test's marks and parameters, so every test depends on it."""
        present, entries = self._present, self._with_ancestors(self._traces.of_gangs(gangs, is_over=False))
        imported = (entry.subject for entry in entries if _is_collected(entry))
        present.collected = {present.relative(path) for path in imported if not self._is_temporary(path)}
        self._collection = entries.union(
            Entry(NAMED, path, checking.COLLECTED) for path in ("", *present.collected)
        )
        self._present.has_collected = True
        libraries = sorted(entry.subject for entry in entries if entry.kind == input_log.LIBRARY)
        self._settings["the set of libraries that the tests import"] = digest(libraries)
        self._settings["pytest's configuration"] = content_of(self._job.collection.inifile)

    def choose(self, batch: Batch, only_the_checkout: bool = False) -> Choice:
        if batch[0].style is Style.COMMAND:
            return Choice("a command may run any program")
        if self._job.spec.only or self._job.collection.coverage or self._job.spec.debug:
            return Choice("it was asked for by name" if self._job.spec.only else "it is measured or debugged")
        reasons = []
        for one in self._recorded.get(key_of(batch), ()):
            reasons.append(self._checker(only_the_checkout).why_stale(one, self._settings_of(batch)))
            if not reasons[-1]:
                return Choice(earlier=one)
        if key_of(batch) in self._job.spec.passes.failures and not reasons:
            return Choice("it failed, or was flaky, when it last ran")
        return Choice(
            reasons[0] if reasons else "it is new, or shares its process with other tests than before"
        )

    def record(
        self, batch: Batch, gangs: Sequence[str], verdicts: Sequence[Verdict], seconds: float
    ) -> Pass | None:
        if batch[0].style is Style.COMMAND or self._job.spec.debug or self._job.spec.only or not verdicts:
            return None
        trace = self._traces.of_gangs(gangs)
        own = self._deriver.extend(
            self._shared(trace.ancestors),
            {*trace.entries, *self._of_batch(batch), *self._possible_imports(trace)},
        )
        brief = tuple(Verdict(one.test, one.outcome, one.message, one.seconds) for one in verdicts)
        about = (key_of(batch), self._job.spec.run, time.time(), brief, round(seconds, 3))
        one = Pass(*about, self._settings_of(batch), own.inputs, own.uses, own.doubt)
        self._job.emit(Passes((one,), self._blobs.take_new()))
        return one

    def pass_of_job(self) -> Pass | None:
        """One that shows, before any collection, that all tests are as they were and that no batch must run."""
        checker = Checker(self._blobs, self._present)
        recorded = self._recorded.get(_WHOLE_JOB, ())
        return next((one for one in recorded if not checker.why_stale(one, self._settings_of_job)), None)

    def record_job(self, passes: Sequence[Pass], verdicts: Sequence[Verdict]) -> None:
        """With no collection to show that a changed file can be imported, all of its top level counts."""
        job, present = self._job, self._present
        folders = (os.path.join(job.spec.root, test.partition("::")[0]) for test in job.suite.tests)
        below = (folder for top in folders for folder, _, _ in os.walk(top) if "__pycache__" not in folder)
        entries = {
            Entry(USE, keys.TOP),
            Entry(NAMED, present.relative(job.collection.inifile) or "pytest.ini", checking.FILE),
            *(Entry(NAMED, present.relative(os.path.normpath(folder)), checking.LISTING) for folder in below),
        }
        own = self._deriver.extend(self._shared(frozenset()), entries)
        inputs = tuple(dict.fromkeys((*own.inputs, *(name for one in passes for name in one.inputs))))
        uses = tuple(dict.fromkeys((*own.uses, *(name for one in passes for name in one.uses))))
        doubt = max((own.doubt, *(one.doubt for one in passes)))
        whole = Pass(
            _WHOLE_JOB,
            job.spec.run,
            time.time(),
            tuple(verdicts),
            0,
            self._settings_of_job,
            inputs,
            uses,
            doubt,
        )
        job.emit(Passes((whole,), self._blobs.take_new()))

    def forget(self, batches: Sequence[Batch]) -> None:
        self._job.emit(Passes(failures=dict.fromkeys((_WHOLE_JOB, *map(key_of, batches)), time.time())))

    def _shared_by(self, ancestors: frozenset[Ancestry]) -> Dependencies:
        if not ancestors:
            return self._deriver.extend(
                Dependencies(), self._collection.union(named_inputs(self._job.suite.inputs))
            )
        return self._deriver.extend(
            self._shared(frozenset()), self._with_ancestors(Trace(frozenset(), ancestors))
        )

    def _possible_imports(self, trace: Trace) -> Iterator[Entry]:
        """The collection has imported modules that a session of a batch's own has not. A change could add them."""
        present, entries = self._present, self._with_ancestors(trace)
        imported = {present.relative(entry.subject) for entry in entries if entry.kind == input_log.IMPORTED}
        lacking = {path for path in present.collected - imported if not kinds.is_test(PurePath(path).stem)}
        if any(map(present.acts_on_import, lacking)):
            words = {PurePath(path.removesuffix("/__init__.py")).stem for path in lacking}
            yield from (Entry(USE, keys.import_of(word)) for word in words)

    def _of_batch(self, batch: Batch) -> Iterator[Entry]:
        yield from named_inputs(pattern for case in batch for pattern in case.inputs)
        for file in {case.file for case in batch}:
            yield Entry(OWN_FILE, file)
            for folder in PurePath(self._present.relative(file)).parents:
                yield from (Entry(NAMED, str(folder / name), checking.PATH) for name in _BESIDE_TESTS)

    def _with_ancestors(self, trace: Trace) -> frozenset[Entry]:
        return trace.entries.union(*map(self._traces.inherited, trace.ancestors))

    def _settings_of(self, batch: Batch) -> str:
        kinds = {
            (c.style.value, c.processes, c.devices, c.timeout, c.env, c.xfail, c.inputs, c.expect_deaths)
            for c in batch
        }
        return self._settings_id(repr((sorted(map(repr, kinds)), batch[0].ignore_collectives)))

    def _put_settings(self, own: str) -> str:
        return self._blobs.put(
            {**self._settings, "a mark or an override": digest(self._present.without_root(own))}
        )

    def _is_temporary(self, path: str) -> bool:
        """The project itself may be in such a folder."""
        is_projects = self._present.relative(path) != path and not path.startswith(self._job.spec.results)
        return not is_projects and bool(self._temporary.fullmatch(path))
