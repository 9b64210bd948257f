"""Plain pytest on ranks that a launcher has started. Each rank keeps a journal; `ci-lib report` merges them."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import pytest

from ci_lib.debugging import places
from ci_lib.debugging.plugin import Failures
from ci_lib.host import provenance, results
from ci_lib.judging.joint_verdict import joint_verdict
from ci_lib.model.errors import Exit
from ci_lib.model.events import FORMAT, Collected, Described, Fault, JobFinished, JobStarted, Started
from ci_lib.model.hardware.launchers import OutsideLauncher
from ci_lib.model.ipc.protocol import Discarded, Message, Task, Test
from ci_lib.model.results.records import RankResult
from ci_lib.model.slugs import digest, slug
from ci_lib.model.text import clip
from ci_lib.peak_memory import meter
from ci_lib.pytest_plugin.gating import Gates
from ci_lib.worker.plugins import markers, properties, recorder

_PATIENCE = timedelta(minutes=5)
_NO_REFERENCE = (
    "`trains_like` starts the reference itself, so it does not work under torchrun. "
    "Use `ci-lib test`, or pytest with no launcher."
)


class Launched:
    def __init__(self, tests: Mapping[pytest.Item, Test], launcher: OutsideLauncher, gates: Gates) -> None:
        self._tests, self._launcher, self._machine = tests, launcher, gates.machine
        self._family = gates.family
        self._started = time.monotonic()
        self._recorder = recorder.Recorder(self._note_rerun)
        self._reruns: list[RankResult] = []  # the failures of the present test that a plugin has retried
        self._membership: Any = None
        self._store = _meet(launcher)
        if launcher.rank == 0:
            self._store.set("run", results.new_run_name())
            self._store.set("workdirs", f"ci-lib-{secrets.token_hex(8)}")
        self._run = self._store.get("run").decode()
        # One name on every node, so the ranks that share a temporary folder share these too.
        self._workdirs = Path(tempfile.gettempdir(), self._store.get("workdirs").decode())
        self._setups: Counter[str] = Counter()  # by test
        self._kept: Path | None = None

    def _note_rerun(self, message: Message) -> None:
        if isinstance(message, Discarded):
            self._reruns.append(message.result)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Iterator[None]:
        launcher, machine, config = self._launcher, self._machine, session.config
        config.pluginmanager.register(self._recorder)
        config.pluginmanager.register(Failures())
        places.start_from(str(config.invocation_params.dir))
        base = config.invocation_params.dir / results.DEFAULT_BASE
        folder = results.new_job_folder(base, self._run, f"pytest/rank{launcher.rank}")
        self._journal, self._kept = results.Journal(folder), folder / "files"
        header = JobStarted(
            FORMAT, self._run, "pytest", time.time(), rank=launcher.rank, world_size=launcher.size
        )
        self._journal.append(provenance.added_to(header, config.invocation_params.dir))
        device = machine.devices[0].name if machine.devices else ""
        self._journal.append(Described(machine.backend, device, len(machine.devices), machine.versions))
        self._journal.append(Collected(tuple(item.nodeid for item in self._tests)))
        if session.testsfailed:
            self._journal.append(Fault(f"rank {launcher.rank} could not collect every file", Exit.FAILED))
        yield
        self._journal.append(JobFinished(round(time.monotonic() - self._started, 3)))
        self._journal.close()

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Iterator[None]:
        started = time.monotonic()
        self._journal.append(Started(item.nodeid))
        self._reruns = []
        self._recorder.begin(item, self._launcher.rank)
        meter.begin()
        yield
        peaks, recorded = (meter.read(self._launcher.rank),), properties.by_name(item.user_properties)
        if self._membership:  # peers that still wait for this rank fail now, and all meet in a new group
            self._membership.close()
            self._membership = None
        output = clip("".join(text for _, kind, text in item._report_sections if kind != "log"), 12_000)
        for attempt, result in enumerate((*self._reruns, self._recorder.end()), 1):
            verdict = joint_verdict(item.nodeid, [result])
            # Hosts share no monotonic clock.
            at = time.time() - (time.monotonic() - result.at)
            ranks = (replace(result, at=at, output=output if verdict.outcome.is_bad else ""),)
            seconds = round(time.monotonic() - started, 3)
            verdict = replace(verdict, memory=peaks, properties=recorded)
            self._journal.append(replace(verdict, ranks=ranks, seconds=seconds, attempt=attempt))

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if self._tests[item].likeness:
            pytest.fail(_NO_REFERENCE, pytrace=False)
        if self._tests[item].ranks is None:
            return
        import torch.distributed as dist

        from ci_lib.worker.process_group import Membership

        launcher, family = self._launcher, self._family
        task = Task("", "", "", rank=launcher.rank, local_rank=launcher.local_rank, world_size=launcher.size)
        task = replace(
            task, backend=family.backend, device_type=family.device_type, backend_modules=family.plugins
        )
        self._setups[item.nodeid] += 1
        workdir = self._workdirs / f"{slug(item.name, 100)}-{digest(item.nodeid)}-{self._setups[item.nodeid]}"
        self._workdirs.mkdir(0o700, exist_ok=True)
        workdir.mkdir(exist_ok=True)
        task = replace(task, workdir=str(workdir))
        is_ours = not dist.is_initialized()  # a group that the suite has made is not ours to end
        membership = Membership(task, dist.PrefixStore(item.nodeid, self._store))
        self._membership = membership if is_ours else None
        item.stash[markers.WORLD] = membership.join()
        meter.begin()

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_call(self) -> None:
        if self._membership:
            self._membership.synchronize()

    def pytest_unconfigure(self) -> None:
        """A launcher kills every rank once one exits badly, and rank 0 may hold the store."""
        rank, others = self._launcher.rank, range(1, self._launcher.size)
        with contextlib.suppress(RuntimeError):
            self._store.set(f"done{rank}", "")
            self._store.wait([f"done{other}" for other in (0, *others)], _PATIENCE)
            self._keep_files()
            self._store.set(f"gone{rank}", "")
            if rank == 0:
                self._store.wait([f"gone{other}" for other in others], timedelta(seconds=10))

    def _keep_files(self) -> None:
        """Move what the tests have left in their work folders to the results. The first rank to try does."""
        taken = self._workdirs.with_name(f"{self._workdirs.name}.{self._launcher.rank}")
        with contextlib.suppress(FileNotFoundError):
            self._workdirs.rename(taken)
            for folder in (*taken.iterdir(), taken):
                with contextlib.suppress(OSError):
                    folder.rmdir()
            if self._kept and taken.exists():
                shutil.move(taken, self._kept)


def _meet(launcher: OutsideLauncher) -> Any:
    import torch.distributed as dist

    is_hosted = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    store = dist.TCPStore(
        launcher.address,
        launcher.port,
        is_master=launcher.rank == 0 and not is_hosted,
        timeout=_PATIENCE,
        wait_for_workers=False,
        multi_tenant=True,  # so that the tests' own `env://` can share the port
    )
    return dist.PrefixStore(f"ci-lib{os.environ.get('TORCHELASTIC_RESTART_COUNT', '')}", store)
