"""A container that lives only as long as this process keeps talking to it.

Its first process does nothing but listen. When our connection closes, as it does however we die,
that process ends, and the engine kills and removes the rest. The work is done by further processes.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from ci_lib.containers import archives
from ci_lib.containers.archives import Archive
from ci_lib.containers.engine import (
    Api,
    call_with_timeout,
    confirm_alive,
    failing_to,
    is_podman,
    stream_with_timeout,
)
from ci_lib.containers.streams import Stream
from ci_lib.devices.family import Access
from ci_lib.model.errors import InfrastructureError, UsageError
from ci_lib.model.mounts import Mount

OWNER_LABEL = "ci-lib.owner"
TOP = "/ci-lib-job"
PROJECT, RESULTS, HOME = f"{TOP}/project", f"{TOP}/results", f"{TOP}/home"
DEFAULT_SHM = 16 << 30  # a limit, not a reservation

_PACKAGE = Path(__file__).resolve().parent.parent
# Silence ends it too: a dead engine or a cut network closes nothing. The shell alone cannot tell the time.
_LISTEN = """
"$0" -c 'import os, select
while select.select([0], [], [], 120)[0] and os.read(0, 99): pass' 2>/dev/null || while read -r _; do :; done
"""
_MOUNTS_MUST_EXIST = "The sources in the suite's `mounts` must exist on the engine's host."
_ADD_LINE = """
add() {
    while IFS=: read -r _ _ id _; do [ "$id" = "$2" ] && return; done <"$1"
    echo "$3" >>"$1"
}
add /etc/passwd "$1" "$0:x:$1:$2::$3:/bin/sh"
add /etc/group "$2" "$0:x:$2:"
"""
_OOM_KILLS = """
exec 2>/dev/null
for file in memory.events memory/memory.oom_control; do
    while read -r key n; do [ "$key" = oom_kill ] && [ "$n" != 0 ] && echo "$n"; done <"/sys/fs/cgroup/$file"
done
"""
_HEARTBEAT_SECONDS = 10


@dataclass(frozen=True)
class RunOptions:
    access: Access = field(default_factory=Access)
    mounts: tuple[Mount, ...] = ()
    shm_size: int = DEFAULT_SHM
    python: str = "python3"


@dataclass(frozen=True)
class Exec:
    id: str
    stream: Stream


class Container:
    def __init__(self, api: Api, name: str) -> None:
        self._api, self._name = api, name

    def put(self, archive: Archive) -> None:
        with failing_to("copy files into the container"):
            self._api.put_archive(self._name, "/", archive.sealed())

    def put_stamp(self, path: str) -> None:
        """Make an empty folder, whose time of change is the present on the engine's own clock."""
        with tempfile.TemporaryFile() as file:
            archive = Archive(file)
            archive.add_folder(path)
            self.put(archive)

    def fetch(self, path: str, folder: Path) -> None:
        with tempfile.TemporaryFile() as file:
            with failing_to("copy the logs out of the container"):
                api = self._api
                file.writelines(
                    stream_with_timeout(api, lambda: api.get_archive(self._name, path)[0], api.timeout)
                )
            file.seek(0)
            archives.unpack(file, folder)

    def start(
        self, command: Sequence[str], env: Mapping[str, str], as_root: bool = False, terminal: bool = False
    ) -> Exec:
        """`env` goes to the process, not the container, so `docker inspect` does not show it."""
        with failing_to("start a process in the container"):
            process = self._api.exec_create(
                self._name,
                ["sh", f"{TOP}/ci_lib/containers/enter.sh", *command],
                stdin=True,
                tty=terminal,
                environment={"HOME": HOME, **env},
                workdir=PROJECT,
                user="0:0" if as_root else f"{os.getuid()}:{os.getgid()}",
            )["Id"]
            stream = Stream(self._api.exec_start(process, tty=terminal, socket=True), self.confirm_alive)
        stream.send(b"\n")
        return Exec(process, stream)

    def add_user(self, name: str) -> None:
        """Add the caller to /etc/passwd and /etc/group. CANN's logs and torch both look the user up."""
        if os.getuid():
            entry = (re.sub(r"[^\w.-]", "_", name), str(os.getuid()), str(os.getgid()), HOME)
            list(self.start(["sh", "-c", _ADD_LINE, *entry], {}, as_root=True).stream.frames())

    def resize(self, process: Exec, columns: int, lines: int) -> None:
        with contextlib.suppress(InfrastructureError), failing_to("resize the terminal"):
            self._api.exec_resize(process.id, height=lines, width=columns)

    def exit_code(self, process: Exec) -> int:
        """Return the exit code of a process whose output has ended."""
        from docker.errors import NotFound

        with failing_to("say how the job ended"):
            for _ in range(500):
                try:
                    state = self._api.exec_inspect(process.id)
                except NotFound:
                    raise InfrastructureError("the container was stopped from outside ci-lib") from None
                if not state["Running"] and state["ExitCode"] is not None:
                    return int(state["ExitCode"])
                time.sleep(0.02)
        raise InfrastructureError("the connection to the Docker engine broke. Its log may say why.")

    def ran_out_of_memory(self) -> bool:
        """The container's state says so only when its first process is the one killed."""
        if is_podman(self._api):  # which has no such event
            with contextlib.suppress(InfrastructureError):
                return any(self.start(["sh", "-c", _OOM_KILLS], {}).stream.lines())
            return False
        with failing_to("say how the job ended"):
            now = self._api.info()["SystemTime"]
            wanted = {"container": self._name, "event": "oom"}
            return call_with_timeout(
                self._api, lambda: any(self._api.events(1, _seconds(now), wanted, decode=True))
            )

    def confirm_alive(self) -> None:
        """Raise if the engine does not answer."""
        confirm_alive(self._api)


@contextlib.contextmanager
def running(api: Api, image: str, options: RunOptions) -> Iterator[Container]:
    """Start a container with ci_lib and the empty folders in place."""
    _remove_orphans(api)
    # Named by us, since the engine may make a container and never tell us its id.
    name, done = f"ci-lib-{os.urandom(6).hex()}", threading.Event()
    container, lifeline = Container(api, name), None
    try:
        _create(api, name, image, options)
        with failing_to(f"start a container of {image}"):
            attached = call_with_timeout(
                api, lambda: api.attach_socket(name, {"stdin": 1, "stdout": 1, "stream": 1})
            )
            lifeline = Stream(attached, api.ping)
            api.start(name)
        threading.Thread(target=_send_heartbeats, args=(lifeline, done), daemon=True).start()
        with tempfile.TemporaryFile() as file:
            archive = Archive(file)
            for folder in (TOP, PROJECT, RESULTS, HOME):
                archive.add_folder(folder)
            archive.add(f"{TOP}/ci_lib", _PACKAGE)
            container.put(archive)
        yield container
    finally:
        done.set()
        try:
            _remove(api, name)
        finally:
            if lifeline:
                lifeline.cut()


def _create(api: Api, name: str, image: str, options: RunOptions) -> None:
    from docker import errors, types

    access = options.access
    absent = [mount.source for mount in options.mounts if not os.path.exists(mount.source)]
    if absent and api.base_url.startswith("http+docker://localhost") and is_podman(api):  # it would make them
        raise UsageError(f"{absent[0]} does not exist. {_MOUNTS_MUST_EXIST}")
    host = api.create_host_config(
        auto_remove=True,
        init=True,
        security_opt=["no-new-privileges"],
        shm_size=options.shm_size,
        log_config={"type": "none"},
        devices=list(access.nodes),
        group_add=list(access.groups),
        runtime=access.runtime,
        device_requests=[types.DeviceRequest(device_ids=list(access.gpus), capabilities=[["gpu"]])]
        if access.gpus
        else None,
        mounts=[
            types.Mount(mount.target, mount.source, "bind", mount.read_only)
            for mount in (*access.mounts, *options.mounts)
        ],
    )
    with failing_to(f"create a container of {image}"):
        try:
            api.create_container(
                image,
                name=name,
                entrypoint=["sh", "-c", _LISTEN, options.python],
                stdin_open=True,  # and, since we attach, closed when we go
                user="0:0",  # or a later process of root's would lack root's rights
                working_dir="/",
                environment=access.env,
                labels={OWNER_LABEL: f"{_pid_namespace()} {os.getpid()}"},
                healthcheck={"test": ["NONE"]},
                host_config=host,
                use_config_proxy=False,
            )
        except errors.APIError as error:
            if "mount" not in str(error.explanation):
                raise
            raise UsageError(f"Docker refuses a mount: {error.explanation}. {_MOUNTS_MUST_EXIST}") from None


def _send_heartbeats(lifeline: Stream, done: threading.Event) -> None:
    while not done.wait(_HEARTBEAT_SECONDS):
        lifeline.send(b".\n")


def _remove(api: Api, container: str) -> None:
    """If this fails, the container ends by itself; and the first error is the one to report."""
    with contextlib.suppress(InfrastructureError), failing_to("remove a container"):
        api.remove_container(container, v=True, force=True)


def _remove_orphans(api: Api) -> None:
    """Remove the containers whose owner died before it could start them.

    An owner that we cannot see counts as alive.
    """
    with failing_to("list its containers"):
        containers = api.containers(all=True, filters={"label": OWNER_LABEL})
    for found in containers:
        space, _, pid = found["Labels"][OWNER_LABEL].rpartition(" ")
        if space == _pid_namespace() and pid.isdecimal():
            try:
                os.kill(int(pid), 0)
            except ProcessLookupError:
                _remove(api, found["Id"])
            except PermissionError:
                continue


def _pid_namespace() -> str:
    """Processes with the same answer see each other under the same ids."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')}"
    except OSError:
        return os.urandom(8).hex()


def _seconds(moment: str) -> str:
    """Return the engine's own time, as its API takes it. Our clock may differ."""
    zone = "+00:00" if moment.endswith("Z") else moment[-6:]
    fraction = moment[20:].removesuffix("Z").removesuffix(zone)
    return f"{datetime.fromisoformat(moment[:19] + zone).timestamp():.0f}.{fraction:0<9}"
