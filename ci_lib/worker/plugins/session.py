"""A pytest session that collects, and then does as the supervisor says: it runs tests, or forks processes that do."""

from __future__ import annotations

import atexit
import contextlib
import functools
import importlib
import os
import sys
import tempfile
import traceback
from collections.abc import Generator, Iterator, Sequence
from dataclasses import replace
from typing import Any

import pytest

from ci_lib.children import ledger
from ci_lib.children.patches import child_processes
from ci_lib.collectives import threads
from ci_lib.debugging.plugin import Failures
from ci_lib.imports import patch_table
from ci_lib.linux import gang_env
from ci_lib.linux.channel import Channel
from ci_lib.model.errors import UsageError
from ci_lib.model.hardware import emulation
from ci_lib.model.import_log import COLLECTION
from ci_lib.model.ipc.protocol import (
    BecomeKeeper,
    Collecting,
    Collection,
    Finish,
    Finished,
    Leave,
    Message,
    RunTest,
    Session,
    SessionEnded,
    Task,
)
from ci_lib.peak_memory import meter
from ci_lib.training import recording
from ci_lib.warm import warm_start
from ci_lib.warm.import_watch import ImportWatch
from ci_lib.worker import in_flight, keeper, process_setup
from ci_lib.worker.orders import OrderReader
from ci_lib.worker.patches import device_masks
from ci_lib.worker.plugins import (
    coverage,
    markers,
    properties,
    session_end,
    shared_state,
    timeouts,
    xdist_each,
)
from ci_lib.worker.plugins.collector import Collector
from ci_lib.worker.plugins.left_out import LeftOut
from ci_lib.worker.plugins.offer import offer
from ci_lib.worker.plugins.options import OUR_ARGS, Options
from ci_lib.worker.plugins.recorder import Recorder
from ci_lib.worker.seeding import Seeder


def run(task: Task, channel: Channel) -> int:
    """Return the process's exit code, which after an orderly end is 0: the supervisor knows the rest."""
    assert task.session
    if task.session.coverage_parts:
        return coverage.report([*task.session.args, *OUR_ARGS], task.session.coverage_parts, Options(task))
    channel.send(Collecting())
    session = _Session(task, task.session, channel)
    status = session.main(pytest.main)
    return 0 if session.is_over else status


def run_within_script(task: Task, channel: Channel, args: Sequence[str], main: Any) -> int:
    """Run the session of a script's own call of `pytest.main`."""
    assert task.script
    return _Session(task, Session(tuple(args), task.script.seed, is_first=True), channel).main(main)


class _Session:
    def __init__(self, task: Task, settings: Session, channel: Channel) -> None:
        self._task, self._settings, self._channel = task, settings, channel
        self._orders = OrderReader(task, channel)
        self._environment = dict(os.environ)
        self._seeder = Seeder(settings.seed)
        self._torch = warm_start.KeptModules("torch")
        self._membership: Any = None
        self._watch = ImportWatch() if settings.may_be_forked else None
        self._collector = Collector(settings, task.rank, channel)
        self._recorder = Recorder(lambda message: self._orders.send(message))
        self._end = session_end.SessionEnd(task.has_terminal)
        call_only = timeouts.CallOnly(lambda clock: self._orders.send(clock))
        self._left_out = LeftOut()
        plugins = [self._collector, self, self._recorder, self._end, call_only, Failures()]
        self._options = Options(task, [*plugins, self._left_out] if settings.is_first else plugins)
        self._state: dict[str, object] = {}
        self._changed_state: tuple[str, ...] = ()
        self._own_variables: set[str] = set()
        self._config: pytest.Config | None = None
        self.is_over = False

    def main(self, main: Any) -> int:
        if not self._task.script:
            warm_start.on_conflict(self._restart_cold)
        plugins = [markers, self._options, _Conftests(self._task), *filter(None, [self._watch])]
        if emulation.VARIABLE in self._environment:
            plugins.append(importlib.import_module("ci_lib.emulator.gaps.plugin").SharedGaps())
        try:
            status, error = int(main([*self._settings.args, *OUR_ARGS], plugins=plugins)), ""
        except Exception:  # from a hook at the very end
            status, error = pytest.ExitCode.INTERNAL_ERROR, traceback.format_exc()
            print(error, file=sys.stderr)
        self._report_end(status, error)
        return status

    def _restart_cold(self, why: str) -> None:
        task = replace(self._task, private_network=False)  # it has one already
        process_setup.restart_cold(task, self._channel, self._environment, why)

    # Collecting

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        gang_env.record_stacks()  # pytest has just pointed the fault handler elsewhere
        for complaint in patch_table.check_imported() if self._settings.is_first else ():
            gang_env.complain(*complaint)
        coverage.only_measure(session.config)
        warm_start.note_plugin_threads()
        threads.note_plugin_threads()
        self._config = session.config

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, None]:
        outcome = yield
        error = outcome.excinfo[1] if outcome.excinfo else None
        if error is not None and not isinstance(error, pytest.UsageError):
            return
        warm_start.on_conflict(ledger.report_conflict)
        if self._task.required:
            self._torch.restore()
        for module in self._task.required:
            importlib.import_module(module)
        self._seeder.spare_what_the_tests_seeded()
        if gang_env.recorder:
            gang_env.recorder.end_collection(not self._settings.files and not self._task.script)
        self._channel.send(self._collection(session, error))
        if not self._settings.owns_cache:
            session_end.leave_the_cache_alone(session.config)

    def _collection(self, session: pytest.Session, error: BaseException | None) -> Collection:
        config, options = session.config, self._options
        collection = self._collector.collection(session, error)
        if self._watch:
            effects = self._watch.effects(session, shared_state.end_hook(config))
            effects = replace(
                effects, is_seeded=self._seeder.is_seeded_by_tests, why_cold=self._task.why_cold
            )
            collection = replace(collection, effects=effects)
        warnings = self._warnings(config)
        if not self._settings.is_first:
            return collection
        if self._settings.makes_offer:
            collection = replace(collection, offered=offer(collection, self._collector.items, config))
        try:
            workers = xdist_each.workers(config, options.xdist_specs)
        except UsageError as misuse:
            return replace(collection, misuse=str(misuse))
        return replace(
            collection,
            notices=tuple(options.notices),
            warnings=warnings,
            left_out=self._left_out.names(session),
            last_failed_file=session_end.last_failed_file(config),
            shared_state=shared_state.between_files(config, session.items),
            xdist_workers=workers,
            maxfail=options.maxfail,
            showing=options.showing(config),
        )

    def _warnings(self, config: pytest.Config) -> tuple[str, ...]:
        taken = self._recorder.take_warnings()
        return () if config.getoption("disable_warnings", False) else taken

    # Forking

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        order = self._obey(session)
        if isinstance(order, BecomeKeeper):
            self._own_variables = warm_start.changed_variables(self._environment)
            warm_start.prepare_to_fork_tests()
            process_setup.preload_for_ranks()
            order = self._keep(session)
        self.is_over = True
        if isinstance(order, Finish):
            session_end.replay(order.verdicts, self._collector.items)
            xdist_each.report_workers_finished(session.config, order.worker_outputs)
        session_end.raise_late_warnings(session.config)
        if session.shouldfail:
            raise session.Failed(session.shouldfail)
        if session.shouldstop:
            raise session.Interrupted(session.shouldstop)
        return True

    def _keep(self, session: pytest.Session) -> Finish | None:
        served = keeper.serve(self._channel)
        if isinstance(served, tuple):
            warm_start.run_then_exit(functools.partial(self._as_fork, session, *served))
        return served

    def _as_fork(self, session: pytest.Session, task: Task, channel: Channel) -> None:
        self._task, self._channel, self._orders = task, channel, OrderReader(task, channel)
        noted, tempfile.tempdir = tempfile.tempdir, None
        own_tempdir = noted if noted and noted != tempfile.gettempdir() else None  # that an import has chosen
        process_setup.apply_task(task, self._own_variables)
        tempfile.tempdir = own_tempdir
        if task.keeper:
            session_end.leave_the_cache_alone(session.config)
            session.config._tmp_path_factory._basetemp = None  # type: ignore[attr-defined]
            warm_start.forget_inherited_handlers()
            ready = process_setup.prepare_keeper(task)
            channel.send(ready)
            self._keep(session)
            os._exit(0)
        warm_start.register_exit_handlers_again()
        atexit.register(child_processes.end_children)
        session.testsfailed = 0
        if isinstance(self._obey(session), Finish):
            self._finish_fork(session)

    def _finish_fork(self, session: pytest.Session) -> None:
        """The session that it was forked from is still in use, so this one is not unconfigured."""
        has_failed = session.testsfailed or session.shouldfail or session.shouldstop
        session.exitstatus = status = pytest.ExitCode(bool(has_failed))
        try:
            session_end.raise_late_warnings(session.config)
            os.chdir(session.startpath)
            session.config.hook.pytest_sessionfinish(session=session, exitstatus=status)
        except Exception:
            self._report_end(pytest.ExitCode.INTERNAL_ERROR, traceback.format_exc())
        else:
            self._report_end(session.exitstatus, "")

    def _report_end(self, status: int, error: str) -> None:
        is_news = not self._end.is_explained(status) or not self.is_over
        said = "\n".join(filter(None, (self._end.said, error)))
        warnings = self._recorder.take_warnings()
        ended = SessionEnded(
            int(status) if is_news else 0,
            said,
            warnings,
            self._changed_state,
            self._options.is_listing,
            xdist_each.output(self._config),
        )
        self._orders.send(ended)

    # Running

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """This runs after the skip markers have been read, and before any fixture."""
        if self._membership:
            item.stash[markers.WORLD] = self._membership.join()
            self._seeder.seed_device(self._task.device_type, self._task.rank or 0)
            meter.begin()  # again, since only the first test on these ranks has opened the device and the group

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Iterator[None]:
        with contextlib.nullcontext() if fixturedef.scope == "function" else ledger.shared_fixture():
            yield

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        if self._membership:
            self._membership.synchronize()

    def _obey(self, session: pytest.Session) -> Message | None:
        """Return the order that ends it, if there is one."""
        last, has_begun = None, False
        for message in self._orders:
            if isinstance(message, RunTest):
                if not has_begun:
                    self._begin_tests(session)
                    has_begun = True
                self._run(message)
            elif isinstance(message, Leave):
                if not self._membership:
                    os._exit(0)  # a session fixture's teardown would pair up with the peers' collectives
                self._membership.close()
                if self._task.rank != 0:  # rank 0 stays, since the others may need its store
                    break
            else:
                last = message
                break
        self.is_over = not isinstance(last, BecomeKeeper)
        if self._state:
            now = shared_state.plugin_state(session.config)
            self._changed_state = tuple(name for name, value in self._state.items() if now.get(name) != value)
        # A forked rank's exit closes its sockets sooner than the CPU's backend would.
        if self._membership and not (self._task.device_type == "cpu" and warm_start.is_forked()):
            self._membership.close()
        return last

    def _begin_tests(self, session: pytest.Session) -> None:
        child_processes.answer_about_waits()
        if self._task.rank is not None:
            in_flight.answer_when_asked()
        if self._task.world_size:
            self._torch.restore()
            from ci_lib.worker.process_group import Membership

            self._membership = Membership(self._task)
            return
        self._state = shared_state.plugin_state(session.config)
        if self._task.rank:
            self._seeder.seed_rank(self._task.rank)

    def _run(self, order: RunTest) -> None:
        items = self._collector.items
        item = items[order.test]
        warm_start.begin_test(item.path, self._task)
        device_masks.apply_again()
        if self._membership:
            self._seeder.seed_rank(self._task.rank or 0)
        if self._task.rank is not None:
            meter.begin()
        if order.recording and order.recording.seed is not None:
            self._seeder.use(order.recording.seed, self._task.rank or 0)
        with recording.of_test(order.recording, self._task, self._orders.send):
            result = self._recorder.run(item, items.get(order.following), self._task.rank)
        child_processes.poll_children()
        rank = self._task.rank
        finished = Finished(
            result,
            properties.by_name(item.user_properties),
            _operations() if order.following and rank is not None else 0,
            self._warnings(item.config),
            self._recorder.stop,
            reruns=self._recorder.reruns,
            memory=None if rank is None else meter.read(rank),
            suite_properties=properties.take_those_of_suite(),
        )
        self._orders.finish(finished)


class _Conftests:
    """Its hook comes before pytest knows whether it is to run tests."""

    def __init__(self, task: Task) -> None:
        self._task = task

    @pytest.hookimpl(tryfirst=True)
    def pytest_load_initial_conftests(self) -> None:
        if not self._task.script:
            warm_start.begin_program(COLLECTION, why_cold=self._task.why_cold)


def _operations() -> int:
    with contextlib.suppress(Exception):  # there is no group, or its backend does not count
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    return 0
