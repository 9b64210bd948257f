"""A cell made ready in a container: its image, its devices, the project, and the suite's `setup`."""

from __future__ import annotations

import asyncio
import contextlib
import os
import tempfile
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from ci_lib.containers import container, engine, images
from ci_lib.containers.archives import Archive
from ci_lib.containers.container import DEFAULT_SHM, PROJECT, RESULTS, TOP, Container, RunOptions
from ci_lib.devices import families, gates, probe
from ci_lib.devices.container_access import access_to
from ci_lib.devices.family import Family
from ci_lib.devices.holders import user_name
from ci_lib.execution import copied_project, setup_commands
from ci_lib.execution.cancellation import Cancellation
from ci_lib.linux import boot, locks
from ci_lib.model import references
from ci_lib.model.errors import InfrastructureError
from ci_lib.model.events import JOURNAL, Note
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.mounts import Mount
from ci_lib.model.options import AUTO
from ci_lib.model.pipeline import HostedSuite, Image
from ci_lib.model.suite import Suite
from ci_lib.supervisor import environment
from ci_lib.supervisor.device_pool import DevicePool, HeldDevices

_NEVER_COPIED = frozenset(("ci-results", ".nox", ".tox", ".cache", "__pycache__"))
# By these a folder shows that it is an environment, a cache or a job's results.
_SIGNS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG", JOURNAL)


@dataclass(frozen=True)
class ContainerJob:
    """What the host arranges for a job in a container."""

    image: Image
    hosted: HostedSuite
    registry: str = ""
    python: str = "python3"
    takes_devices: bool = True


def prepare(
    contained: ContainerJob, spec: JobSpec, stack: contextlib.ExitStack
) -> Generator[Note, None, tuple[Container, HeldDevices]]:
    """Start the job's container. Closing `stack` removes the container, and then frees its devices."""
    root, hosted = Path(spec.root), contained.hosted
    api = stack.enter_context(engine.connect())
    family = _family(contained, spec) if contained.takes_devices else families.CPU
    if contained.takes_devices:
        _check_devices(family, spec)  # before a build of many gigabytes
    axes = spec.cell.axes if spec.cell else {}
    image = images.image_for_cell(root, contained.image, axes, engine.architecture(api), contained.registry)
    yield from map(Note, images.provide(api, image))
    held = yield from _lease(family, spec.suite, stack)
    devices = held.devices
    numbers = ", ".join(str(device.id) for device in devices)
    yield Note(f"in {image.name}, with the host's devices {numbers}" if devices else f"in {image.name}")

    access = access_to(family, devices, engine.runtimes(api))
    mounts = tuple(
        replace(mount, source=str((root / os.path.expanduser(mount.source)).resolve()))
        for mount in hosted.mounts
    )
    options = RunOptions(access, mounts, hosted.shm_size or DEFAULT_SHM, contained.python)
    inside = stack.enter_context(container.running(api, image.name, options))
    _copy_project(inside, root.resolve(), mounts, with_git=bool(hosted.setup))
    inside.add_user(user_name())
    return inside, held


def set_up(
    inside: Container, contained: ContainerJob, spec: JobSpec, stop: Cancellation, is_strict: bool = False
) -> Generator[Note, None, dict[str, str]]:
    """Run `setup` as root, like a CI job, so that it can install into any image. Return the exports to keep."""

    def start(words: Sequence[str], added: Mapping[str, str]) -> setup_commands.Command:
        # git distrusts a checkout that is another user's, unless that user is the one behind sudo.
        env = {**variables(contained, spec), **added, "SUDO_UID": str(os.getuid())}
        process = inside.start(words, env, as_root=True)
        lines = (line for _, line in process.stream.lines())
        return setup_commands.Command(lines, lambda: inside.exit_code(process), process.stream.cut)

    try:
        return (
            yield from setup_commands.set_up(contained.hosted, contained.python, start, spec, stop, is_strict)
        )
    finally:
        if contained.hosted.setup and os.getuid():
            writable = [mount.target for mount in contained.hosted.mounts if not mount.read_only]
            ids = map(str, (os.getuid(), os.getgid()))
            command = [*boot.command(contained.python, "ci_lib.linux.ownership"), *ids, TOP, *writable]
            list(inside.start(command, {}, as_root=True).stream.frames())


def fetch_results(inside: Container, contained: ContainerJob, spec: JobSpec) -> None:
    if patterns := contained.hosted.artifacts:
        command = [*boot.command(contained.python, "ci_lib.linux.artifacts"), PROJECT, RESULTS, *patterns]
        packing = inside.start(command, {})
        complaints = [line for _, line in packing.stream.lines()]
        if inside.exit_code(packing):
            cause = b"".join(complaints[-1:]).decode(errors="replace")
            raise InfrastructureError(f"could not pack the artifacts in the container: {cause}")
    inside.fetch(RESULTS, Path(spec.results))


def variables(contained: ContainerJob, spec: JobSpec) -> dict[str, str]:
    passed = callers_variables(contained.hosted, spec)
    # The host holds the locks of these chips, so the gangs share them out through others.
    return {"USER": user_name(), **passed, **environment.literal(spec), locks.FOLDER_VARIABLE: f"{TOP}/locks"}


def devices_wanted(suite: Suite, usable: int) -> int:
    """Return enough devices for the widest gang that the suite describes, or for `jobs` gangs if there are so many."""
    widest = max(
        [
            suite.requires.devices,
            *(max(override.devices or 0, override.requires.devices) for override in suite.overrides),
        ]
    )
    if not suite.ranks:
        return max(usable, suite.requires.devices, 1)
    gangs = usable if suite.jobs == AUTO else suite.jobs or 1
    return max(suite.ranks, suite.requires.devices, min(usable, max(widest, suite.ranks * gangs)))


def is_left_out(path: Path, with_git: bool) -> bool:
    """Say whether the path is left out of a copy of the project."""
    if path.name in _NEVER_COPIED or (path.name == ".git" and not with_git):
        return True
    return os.path.isdir(path) and any(os.path.exists(path / sign) for sign in _SIGNS)


def callers_variables(hosted: HostedSuite, spec: JobSpec) -> dict[str, str]:
    """Return the caller's variables that a job needs, where it does not inherit them."""
    passed = {name: os.environ[name] for name in hosted.pass_env if name in os.environ}
    for name in references.names_in(spec.suite.values_of_env):
        passed[references.CALLERS_PREFIX + name] = os.environ.get(name, "")
    return {**passed, **copied_project.baseline_variables(spec)}


def _family(contained: ContainerJob, spec: JobSpec) -> Family:
    device = spec.cell.axes.get("device") if spec.cell else None
    is_cpu_image = not device and contained.image.name == families.CPU.image
    return families.choose(spec.suite.backend, families.CPU.name if is_cpu_image else device)


def _check_devices(family: Family, spec: JobSpec) -> None:
    if why := gates.unfitness(spec.suite, spec.cell, probe.describe(family, {}), in_image=True):
        raise InfrastructureError(f"{why}. `ci-lib doctor` describes this machine.")


def _lease(family: Family, suite: Suite, stack: contextlib.ExitStack) -> Generator[Note, None, HeldDevices]:
    notes: list[Note] = []
    pool = DevicePool(family, family.devices(), suite, notes.append)
    stack.callback(pool.chips.leave_queue)
    asyncio.run(pool.wait_for_busy_chips())
    count = min(devices_wanted(suite, pool.chips.widest), len(pool.chips.installed))
    while (held := asyncio.run(pool.attempt(count, ""))) is None:
        yield from notes
        notes.clear()
    held.is_abandoned = True  # only the supervisor inside knows how its gangs ended
    stack.callback(held.release)
    return held


def _copy_project(inside: Container, root: Path, mounts: Sequence[Mount], with_git: bool) -> None:
    """A mounted part of the project is a link to its mount. Only a `setup` is likely to ask git."""
    mounted = {Path(mount.source): mount.target for mount in mounts}
    # Unpacking there would write to the host.
    targets = {root / os.path.relpath(mount.target, PROJECT) for mount in mounts}
    with tempfile.TemporaryFile() as file:
        archive = Archive(file)

        def leave_out(path: Path) -> bool:
            if path in targets:
                return True
            if path in mounted:
                archive.add_link(f"{PROJECT}/{path.relative_to(root)}", mounted[path])
                return True
            return is_left_out(path, with_git)

        archive.add(PROJECT, root, leave_out)
        inside.put(archive)
