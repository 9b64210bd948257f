"""Several hosts on one machine. Each has its own network, name, clock and folders."""

import contextlib
import os
import shutil
import socket
import subprocess

from tests.support import Project, missing

TOKEN = "a-secret-of-this-test"
_DAY = 86400


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Host(Project):
    """Without `isolate`, it is only a folder of its own on this machine's loopback."""

    def __init__(self, folder, index):
        folder.mkdir()
        super().__init__(folder)
        self.index, self.name, self.address, self.enter = index, f"host{index}", "127.0.0.1", ()
        self.env.update(CI_LIB_NODE_TOKEN=TOKEN, CI_LIB_HOST=self.name)
        self._holder = None

    def isolate(self):
        clock = ("--time", f"--monotonic={self.index * _DAY}")
        command = [
            "unshare",
            "--net",
            "--uts",
            "--mount",
            *clock,
            "--kill-child",
            "sh",
            "-c",
            "echo; exec cat",
        ]
        self._holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        if not self._holder.stdout.readline():
            missing("namespaces for the network, the host's name, mounts and time")
        spaces = f"/proc/{self._holder.pid}/ns"
        self.enter = (
            *("nsenter", f"--net={spaces}/net", f"--uts={spaces}/uts", f"--mount={spaces}/mnt"),
            *(f"--time={spaces}/time_for_children", f"--wdns={self.folder}"),
        )
        self.address = f"10.77.0.{self.index + 1}"
        self.shell(f"hostname {self.name}; ip link set lo up")
        for name in ("tmp", "locks"):
            (self.scratch / name).mkdir()
        self.env.update(TMPDIR=str(self.scratch / "tmp"), CI_LIB_LOCKS=str(self.scratch / "locks"))
        del self.env["CI_LIB_HOST"]

    def shell(self, script, **options):
        command = [*self.enter, "sh", "-ec", script]
        return subprocess.run(
            command, env=self.env, check=True, stdout=subprocess.PIPE, text=True, **options
        ).stdout

    def start(self, *args, under=(), **options):
        return super().start(*args, under=(*self.enter, *under), **options)

    def close(self):
        super().close()
        if self._holder:
            self._holder.communicate()


class Hosts(list):
    def __init__(self, folder, count, stack):
        super().__init__(
            stack.enter_context(contextlib.closing(Host(folder / f"host{index}", index)))
            for index in range(count)
        )
        self.port = free_port()

    def isolate(self):
        """They share a bridge, which is in the first one."""
        if os.geteuid() or not shutil.which("ip"):
            missing("root and iproute2, to make network namespaces")
        for host in self:
            host.isolate()
        first, *others = self
        first.shell(
            f"ip link add lan type bridge; ip address add {first.address}/24 dev lan; ip link set lan up"
        )
        for host in others:
            first.shell(f"ip link add {host.name} master lan up type veth peer eth0 netns {host._holder.pid}")
            host.shell(f"ip address add {host.address}/24 dev eth0; ip link set eth0 up")
        for host in self:
            host.shell(
                "; ".join(f"mount -t tmpfs none {other.folder.parent}" for other in self if other is not host)
            )
        return self

    def write(self, name, text):
        for host in self:
            host.write(name, text)

    def flags(self, index):
        place = ("--node-rank", index, "--master-addr", self[0].address, "--master-port", self.port)
        return ("--nnodes", len(self), *place)

    def start_one(self, index, command, *args, **options):
        return self[index].start(command, *self.flags(index), *args, **options)

    def start(self, *args, **options):
        return [self.start_one(index, *args, **options) for index in range(len(self))]

    def finish(self, processes):
        """Return node 0's result, once all have exited alike and have left nothing running."""
        ran = [host.finish(process) for host, process in zip(self, processes)]
        assert {node.code for node in ran} == {ran[0].code}
        assert [host.processes() for host in self] == [[]] * len(self)
        self.outputs = [node.output for node in ran]
        return ran[0]

    def run(self, *args, **options):
        return self.finish(self.start(*args, **options))
