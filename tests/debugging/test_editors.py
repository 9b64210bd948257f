"""An editor's "debug test", played over debugpy's own protocol on loopback."""

import contextlib
import itertools
import json
import queue
import socket
import subprocess
import sys
import threading
from typing import ClassVar

import pytest

from tests.support import PATIENCE, wait_until

SUITE = """
    import pytest, torch.distributed as dist

    @pytest.mark.ranks(2)
    @pytest.mark.timeout(3, func_only=True)
    def test_stops(world):
        if world.rank == 1:
            secret = f"rank {world.rank} of two"
            assert secret
        dist.barrier()
"""
BREAKPOINT = 8


class Session:
    """One process's connection. Like an editor, it opens another for each subprocess, with the same breakpoint."""

    sockets: ClassVar = []

    def __init__(self, port, file, stops, arguments):
        self._port, self._file, self._stops = port, file, stops
        self._socket = socket.create_connection(("127.0.0.1", port))
        Session.sockets.append(self._socket)
        self._numbers, self._answers = itertools.count(1), queue.Queue()
        self._is_ready = threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()
        self.ask("initialize", adapterID="debugpy")
        self._send("attach", arguments)
        assert self._is_ready.wait(PATIENCE)
        self.ask("setBreakpoints", source={"path": str(file)}, breakpoints=[{"line": BREAKPOINT}])
        self.ask("configurationDone")

    def ask(self, command, **arguments):
        number = self._send(command, arguments)
        while (answer := self._answers.get(timeout=PATIENCE))["request_seq"] != number:
            pass
        return answer.get("body")

    def _send(self, command, arguments):
        number = next(self._numbers)
        body = json.dumps(
            {"seq": number, "type": "request", "command": command, "arguments": arguments}
        ).encode()
        self._socket.sendall(b"Content-Length: %d\r\n\r\n%s" % (len(body), body))
        return number

    def _listen(self):
        with contextlib.suppress(OSError), self._socket, self._socket.makefile("rb") as stream:
            while header := stream.readline():
                stream.readline()
                message = json.loads(stream.read(int(header.split()[1])))
                if message["type"] == "response":
                    self._answers.put(message)
                elif message.get("event") == "initialized":
                    self._is_ready.set()
                elif message.get("event") == "stopped":
                    self._stops.put((self, message["body"]["threadId"]))
                elif message.get("event") == "debugpyAttach":
                    threading.Thread(target=self._follow, args=[message["body"]], daemon=True).start()

    def _follow(self, arguments):
        with contextlib.suppress(OSError, AssertionError, queue.Empty):  # the process may have gone already
            Session(self._port, self._file, self._stops, arguments)


def connect(port, file, stops):
    with contextlib.suppress(ConnectionRefusedError):
        return Session(port, file, stops, {"subProcess": True})


@pytest.mark.slow
def test_a_rank_that_is_stopped_in_an_editor_outlasts_the_time_limit(project):
    file, stops = project.write("test_a.py", SUITE), queue.Queue()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [
        sys.executable,
        "-m",
        "debugpy",
        "--listen",
        f"127.0.0.1:{port}",
        "--wait-for-client",
        "-m",
        "pytest",
    ]
    with subprocess.Popen(command, cwd=project.folder, env=project.env, stdin=subprocess.DEVNULL) as editor:
        try:
            wait_until(lambda: connect(port, file, stops), "debugpy to listen")
            wait_until(lambda: not stops.empty() or editor.poll() is not None, "the breakpoint")
            rank, thread = stops.get_nowait()
            frame = rank.ask("stackTrace", threadId=thread)["stackFrames"][0]
            assert (frame["name"], frame["line"]) == ("test_stops", BREAKPOINT)
            slowly = "__import__('time').sleep(4) or secret"
            assert rank.ask("evaluate", expression=slowly, frameId=frame["id"])["result"] == "'rank 1 of two'"
            rank.ask("continue", threadId=thread)
            assert editor.wait(PATIENCE) == 0
        finally:
            editor.kill()
            while Session.sockets:  # debugpy's adapter stays for as long as it has a client
                with contextlib.suppress(OSError):
                    Session.sockets.pop().shutdown(socket.SHUT_RDWR)
