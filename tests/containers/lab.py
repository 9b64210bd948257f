"""The engine, the registry and the wheels that .ci/docker provides."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import threading

import docker

from tests.support import PATIENCE, wait_until

OLD_STACK = "ci-lib-test/torch:2.3.1"
IS_PODMAN = bool(os.environ.get("CI_LIB_TEST_PODMAN"))


class Lab:
    def __init__(self, config):
        self.address = os.environ["CI_LIB_TEST_DOCKER"]
        self.socket = self.address.removeprefix("unix://")
        self.registry = os.environ["CI_LIB_TEST_REGISTRY"]
        self.base = f"{self.registry}/library/python:3.11-slim"  # Python alone
        self.api = docker.APIClient(self.address, timeout=240)
        self._env = {
            "DOCKER_HOST": self.address,
            "DOCKER_CONFIG": str(config),
            "CI_LIB_BASE_REGISTRY": self.registry,
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": os.environ["CI_LIB_TEST_WHEELS"],
        }

    def admit(self, project):
        for name in [name for name in project.env if name.startswith(("DOCKER_", "PIP_", "CI_LIB_REGISTRY"))]:
            del project.env[name]
        project.env.update(self._env, CI_LIB_LOCKS=str(project.scratch / "locks"))

    def run_as_ordinary_user(self, project, *args):
        """Returns that user's id too."""
        user, command = os.getuid() or 54321, [sys.executable, "-m", "ci_lib", *args]
        if not os.getuid():
            subprocess.run(["chown", "-R", f"{user}:{user}", project.folder, project.scratch], check=True)
            # Our Python and the scratch folder may lie where only root can look.
            rights = [f"--{kind}-caps=+dac_read_search" for kind in ("inh", "ambient")]
            ids = [f"--reuid={user}", f"--regid={user}", f"--groups={os.stat(self.socket).st_gid}"]
            command = ["setpriv", *ids, *rights, *command]
        ran = subprocess.run(
            command, cwd=project.folder, env=project.env, capture_output=True, text=True, timeout=PATIENCE
        )
        print(ran.stdout, ran.stderr)
        return user, ran

    def containers(self):
        return [found["Id"] for found in self.api.containers(all=True)]

    def wait_until_empty(self):
        wait_until(lambda: not self.containers(), "every container to go")

    def tags(self, name):
        tags = (tag for image in self.api.images() for tag in image["RepoTags"] or ())
        short = (
            re.sub(r"^(docker\.io/(library/)?|localhost/)", "", tag) for tag in tags
        )  # Podman's are in full
        return [tag for tag in short if tag.startswith(name)]


def write_pipeline(project, image, axes=None, top=None, **suite):
    """The suite `s`, and the matrix `m` with this image."""
    entry = {"image": image} if isinstance(image, str) else image
    matrix = {"image": "own", "axes": axes or {"device": "cpu"}}
    document = {"version": 1, "images": {"own": entry}, "matrices": {"m": matrix}, "suites": {"s": suite}}
    project.write("pipelines/ci.yml", json.dumps({**document, **(top or {})}))


def said(process, text):
    wait_until(lambda: text in process.log.read_text() or process.poll() is not None, repr(text))
    assert text in process.log.read_text()


class Relay:
    """The real engine on a loopback port, to be cut off or made to answer wrongly.

    A request that holds a key of `answers` gets that as a stream. One that holds `swallow` is carried
    out, but its answer is lost.
    """

    def __init__(self, lab, answers=None, swallow=None):
        self._engine, self._answers, self._swallow = lab.socket, answers or {}, swallow
        self._sockets = [socket.create_server(("127.0.0.1", 0))]
        self.env = {"DOCKER_HOST": f"tcp://127.0.0.1:{self._sockets[0].getsockname()[1]}"}
        self._is_frozen = False
        self._spawn(self._accept)

    def freeze(self):
        """As a stopped engine does, it keeps its connections and says nothing."""
        self._is_frozen = True

    def close(self):
        for one in self._sockets:
            with contextlib.suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _spawn(self, work, *args):
        def run():
            with contextlib.suppress(OSError):
                work(*args)

        threading.Thread(target=run, daemon=True).start()

    def _accept(self):
        while True:
            client, engine = self._sockets[0].accept()[0], socket.socket(socket.AF_UNIX)
            engine.connect(self._engine)
            self._sockets += [client, engine]
            is_lost = threading.Event()
            self._spawn(self._requests, client, engine, is_lost)
            self._spawn(self._replies, client, engine, is_lost)

    def _requests(self, client, engine, is_lost):
        while data := client.recv(1 << 16):
            request = data.partition(b"\r\n")[0].decode(errors="replace")
            if answer := next((answer for key, answer in self._answers.items() if key in request), None):
                body = json.dumps(answer).encode()
                head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
                client.sendall(b"%s%x\r\n%s\r\n0\r\n\r\n" % (head, len(body), body))
                continue
            if self._swallow and self._swallow in request:
                is_lost.set()
            engine.sendall(data)
        engine.shutdown(socket.SHUT_WR)

    def _replies(self, client, engine, is_lost):
        while (data := engine.recv(1 << 16)) and not is_lost.is_set():
            if self._is_frozen:
                return
            client.sendall(data)
        client.shutdown(socket.SHUT_RDWR)
