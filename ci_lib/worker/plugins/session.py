"""A pytest session that collects, and then runs the tests that the runner names, when it names them."""

from __future__ import annotations

import atexit
import contextlib
import functools
import os
import sys
from collections.abc import Generator, Iterator
from dataclasses import replace
from os import getpid  # by name: tests patch the module
from typing import Any

import pytest
from _pytest.config import create_terminal_writer

from ci_lib.linux.channel import Channel
from ci_lib.model.protocol import Collecting, Failing, Finished, Leave, Message, Run, Task
from ci_lib.model.results import RankResult
from ci_lib.worker import in_flight, process_setup
from ci_lib.worker.forking import fast_exit, fork_safety, keeper, warm_spawn
from ci_lib.worker.patches import child_processes, import_hook
from ci_lib.worker.plugins import coverage, markers
from ci_lib.worker.plugins.collector import Collector
from ci_lib.worker.plugins.recorder import Recorder
from ci_lib.worker.seeding import Seeder


def run(task: Task, channel: Channel) -> None:
    assert task.session
    # Output goes straight to the log, where it outlives a crash.
    args = [*task.session.args, "-p", "no:ci_lib", "--capture=no", "--color=no"]
    if task.session.coverage_parts:
        os.chdir(task.root)
        sys.exit(coverage.report(args, task.session.coverage_parts, _Options(task)))
    channel.send(Collecting())
    if task.warm_spawn:
        warm_spawn.start_parent()
    session = _Session(task, channel)
    # pytest reads its arguments and its configuration where the user would have started it.
    os.chdir(task.root)
    plugins = [markers, _Options(task), session, session.collector, session.recorder]
    sys.exit(int(pytest.main(args, plugins=plugins)))


class _Options:
    def __init__(self, task: Task) -> None:
        self._has_terminal = task.has_terminal

    @pytest.hookimpl(hookwrapper=True)
    def pytest_cmdline_main(self, config: pytest.Config) -> Iterator[None]:
        """Turns off what the runner does instead: xdist's processes, and pytest's own JUnit file."""
        option = config.option
        option.numprocesses, option.dist, option.tx, option.xmlpath = 0, "no", [], None
        # These are resolved at collection, by when we are in the work folder.
        for name in ("ignore", "ignore_glob"):
            setattr(option, name, [os.path.abspath(path) for path in getattr(option, name) or ()])
        option.basetemp = None  # every session would empty it; each gang has a TMPDIR of its own
        if self._has_terminal:
            option.no_header = option.no_summary = True  # the runner sums up
        else:
            option.usepdb = option.trace = False
        yield


class _Session:
    def __init__(self, task: Task, channel: Channel) -> None:
        assert task.session
        self._task, self._channel, self._pid = task, channel, getpid()
        self._environment = dict(os.environ)
        self._seeder = Seeder(task.session.seed)
        self._membership: Any = None
        self._imports = fork_safety.ImportWatch(task.session.late_variables) if task.keeper else None
        self.collector = Collector(task, channel)
        self.recorder = Recorder(self._on_failure)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        import_hook.record_stacks()  # pytest has just pointed the fault handler elsewhere
        os.chdir(self._task.workdir)
        coverage.only_measure(session.config)
        reporter: Any = session.config.pluginmanager.get_plugin("terminalreporter")
        if reporter and not self._task.has_terminal:
            reporter._tw = create_terminal_writer(session.config, open(os.devnull, "w"))  # noqa: SIM115

    @pytest.hookimpl(hookwrapper=True, tryfirst=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, Any, None]:
        outcome = yield
        error = outcome.excinfo[1] if outcome.excinfo else None
        if error is not None and not isinstance(error, pytest.UsageError):
            return
        if fork_safety.is_outdated(self._environment, os.environ):
            # The tests set a variable for torch to read on import, and came too late for that.
            process_setup.start_afresh(
                replace(self._task, preload=(), warm_spawn=False), self._channel, self._environment
            )
        if self._task.keeper:
            fork_safety.anticipate({item.path for item in session.items})
        self._seeder.spare_what_the_tests_seeded()
        collection = self.collector.collection(session, error)
        self._channel.send(replace(collection, fork_hazard=self._imports.hazard() if self._imports else ""))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if not self._task.keeper:
            self._obey()
        elif child := keeper.serve(self._channel):
            fast_exit.run_then_exit(functools.partial(self._become_rank, *child))
        session.testsfailed = 0  # the runner knows; the exit code is for what goes wrong from here on
        return True

    def pytest_internalerror(self, excrepr: object) -> None:
        print(excrepr, file=sys.stderr)

    def pytest_keyboard_interrupt(self, excinfo: pytest.ExceptionInfo[BaseException]) -> None:
        print(excinfo.exconly(), file=sys.stderr)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        """After skip markers have had their say, and before any fixture."""
        if self._membership:
            item.stash[markers.WORLD] = self._membership.join()
            self._seeder.seed_device(self._task.device_type, self._task.rank or 0)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> Iterator[None]:
        with contextlib.nullcontext() if fixturedef.scope == "function" else child_processes.shared_fixture():
            yield

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        if self._membership:
            self._membership.synchronize()

    def _become_rank(self, task: Task, channel: Channel) -> None:
        self._task, self._channel, self._pid = task, channel, getpid()
        process_setup.take_up(task)
        # What the keeper registered is about things that its next ranks still need.
        atexit._clear()
        atexit.register(child_processes.end_children)
        self._obey()

    def _obey(self) -> None:
        child_processes.answer_about_waits()
        if self._task.rank is not None:
            in_flight.answer_when_asked()
        if self._task.world_size:
            from ci_lib.worker.process_group import Membership

            self._membership = Membership(self._task)
        elif self._task.rank:
            self._seeder.seed_rank(self._task.rank)
        while message := self._channel.receive():
            if isinstance(message, Run):
                self._run(message)
            elif isinstance(message, Leave):
                if not self._membership:
                    os._exit(0)  # a session fixture's teardown would pair up with the peers' collectives
                self._membership.close()
                if self._task.rank != 0:  # rank 0 stays, since the others may need its store
                    break
        # A forked rank's exit closes gloo's sockets sooner than gloo would.
        if self._membership and not (self._task.backend == "gloo" and fast_exit.is_forked()):
            self._membership.close()

    def _run(self, order: Run) -> None:
        items = self.collector.items
        item = items[order.test]
        if self._membership:
            self._seeder.seed_rank(self._task.rank or 0)
        result = self.recorder.run(item, items.get(order.following), self._task.rank)
        child_processes.poll_children()
        properties = {str(name): str(value) for name, value in item.user_properties}
        self._send(Finished(result, properties, _operations() if order.following else 0))

    def _on_failure(self, result: RankResult) -> None:
        self._send(Failing(result))

    def _send(self, message: Message) -> None:
        if getpid() != self._pid:  # a test's own fork, which has strayed back into pytest
            os._exit(1)
        self._channel.send(message)


def _operations() -> int:
    with contextlib.suppress(Exception):  # there is no group, or its backend does not count
        return int(sys.modules["torch.distributed"].group.WORLD._get_sequence_number_for_group())
    return 0
