"""Node 0: it admits the other nodes, has them join each job, and tells them the exit code."""

from __future__ import annotations

import contextlib
import errno
import functools
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ci_lib.execution import Executor
from ci_lib.execution.cancellation import Cancellation
from ci_lib.linux.interfaces import interface_of
from ci_lib.linux.liveness import answer_seconds
from ci_lib.model.errors import Exit
from ci_lib.model.events import Event, Fault, Note
from ci_lib.model.job_spec import JobSpec
from ci_lib.model.nodes import Node, NodeError, Nodes
from ci_lib.nodes import facts, identity, messages
from ci_lib.nodes.identity import NodeIdentity
from ci_lib.nodes.link import CONTROL, Link, LinkError, in_background, shut
from ci_lib.nodes.messages import CONTROLS, BeginJob, Control, Goodbye, Hello, JobOver, KeptFiles
from ci_lib.nodes.relay import Relay
from ci_lib.supervisor import environment

_MOST_UNPROVEN = 128  # connections at once; a newer one pushes the oldest out
_QUIET_SECONDS, _GOODBYE_SECONDS = 2.0, 10.0


@dataclass
class _Member:
    node: Node
    link: Link
    relay: Relay | None = None  # while the node takes part in a job
    is_gone: bool = False

    def send(self, message: Control) -> None:
        self.link.send(CONTROL, CONTROLS.encode(message))

    def end_job(self, why: str, exit_code: int) -> None:
        relay, self.relay = self.relay, None
        if relay:
            relay.hang_up(
                messages.line(messages.NO_RANK, messages.REPORTS.encode(messages.Lost(why, exit_code)))
            )


class FirstNode:
    def __init__(
        self,
        this_node: NodeIdentity,
        token: str,
        own_facts: Mapping[str, str],
        wait: float,
        keep: Callable[[int, KeptFiles], None] = lambda *_: None,
    ) -> None:
        """Start to listen. The others have `wait` seconds to come, and `keep` gets the files that they send."""
        self._keep = keep
        self._this_node, self._token, self._facts, self._wait = this_node, token, own_facts, wait
        self._deadline = time.monotonic() + wait
        self._changed = threading.Condition()
        self._members: dict[int, _Member] = {}
        self._unproven: deque[socket.socket] = deque()
        self._refusals: dict[str, bool] = {}  # whether the user has been told
        self._problem: NodeError | None = None  # no further job can run
        self._job: tuple[Cancellation, list[Relay]] | None = None  # the one that is running
        self._listener: socket.socket | None = None
        self._address, self._fault, self._is_closed = "", "", False
        in_background(self._listen)

    def lead(self, executor: Executor, spec: JobSpec, stop: Cancellation) -> Iterator[Event]:
        """Run a job on all nodes."""
        yield from self._wait_for_all()
        with contextlib.ExitStack() as stack:
            for event in executor(replace(spec, nodes=self._begin(spec, stop, stack)), stop):
                if isinstance(event, Fault) and not self._fault:  # the other nodes will show it
                    self._fault = environment.secrets(spec.suite).hide(event.message)
                yield event
        yield from self._refusal_notes()

    def close(self, exit_code: int, message: str = "") -> None:
        """Tell the nodes the exit code, also those that are about to come."""
        if exit_code < 128:
            patience = min(_GOODBYE_SECONDS, self._deadline - time.monotonic())
            self._await(
                lambda: not self._missing() or (self._problem is not None and not self._listener), patience
            )
        self._is_closed = True
        if self._listener:
            shut(self._listener)
        members = list(self._members.values())
        why = message or self._fault or str(self._problem or "")
        for member in members:
            member.send(Goodbye(exit_code, why if exit_code else ""))
        self._await(lambda: all(member.is_gone for member in members), _GOODBYE_SECONDS)

    # In the main thread

    def _wait_for_all(self) -> Iterator[Note]:
        def is_decided() -> bool:
            return not self._missing() or self._problem is not None

        if not self._await(is_decided, min(_QUIET_SECONDS, self._wait)):
            yield Note(f"waiting up to {self._wait:g} s for {self._missing()}, at {self._this_node.target}")
        while not is_decided() and time.monotonic() < self._deadline:
            self._await(is_decided, min(0.5, self._deadline - time.monotonic()))
            yield from self._refusal_notes()
        if not is_decided():
            is_local = _is_loopback(self._address)
            advice = f" Other hosts cannot reach {self._address}." if is_local else ""
            self._problem = NodeError(
                f"{self._missing()} never came to {self._this_node.target}, within {self._wait:g} s. Run the same "
                f"command on every node, with the same {identity.TOKEN_VARIABLE}, or raise --node-wait.{advice}"
            )
        if self._problem:
            raise self._problem

    def _begin(self, spec: JobSpec, stop: Cancellation, stack: contextlib.ExitStack) -> Nodes:
        members = [self._members[index] for index in range(1, self._this_node.count)]
        address = members[0].link.own_address
        nodes = (Node(0, identity.host_name(), address), *(member.node for member in members))
        relays: list[Relay] = []
        self._job = stop, relays
        stack.callback(self._await_end_of_job, members)
        for member in members:
            with self._changed:
                if member.is_gone:
                    raise self._problem or NodeError(f"{member.node} has gone")
                member.relay = relay = Relay(member.link)
            relays.append(relay)
            member.send(
                BeginJob(spec.suite.name, spec.cell.id if spec.cell else "", spec.run, spec.seed, nodes)
            )
            stack.callback(member.send, JobOver())
            stack.callback(relay.close)
        return Nodes(0, nodes, interface_of(address), tuple(relay.fd for relay in relays))

    def _await_end_of_job(self, members: Sequence[_Member]) -> None:
        self._await(lambda: all(member.is_gone or not member.relay for member in members), answer_seconds())
        self._job = None

    def _missing(self) -> str:
        missing = [str(index) for index in range(1, self._this_node.count) if index not in self._members]
        return f"{'nodes' if len(missing) > 1 else 'node'} {', '.join(missing)}" if missing else ""

    def _refusal_notes(self) -> Iterator[Note]:
        for text, was_told in list(self._refusals.items()):
            self._refusals[text] = True
            if not was_told:
                yield Note(f"refused a connection from {text}", warning=True)

    def _await(self, condition: Callable[[], bool], seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(condition, seconds)

    # In other threads

    def _listen(self) -> None:
        """A pod's own name may take a while to resolve."""
        while not self._listener:
            try:
                family, self._address = _listening_address(self._this_node.address)
                self._listener = socket.create_server(
                    (self._address, self._this_node.port), family=family, backlog=_MOST_UNPROVEN
                )
            except (OSError, UnicodeError) as error:
                if not isinstance(error, socket.gaierror) or time.monotonic() + 1 > self._deadline:
                    self._fail(_cannot_listen(self._this_node, error))
                    return
                time.sleep(0.5)
        while not self._is_closed:
            try:
                sock, (address, *_) = self._listener.accept()
            except OSError:
                time.sleep(0.05)
                continue
            with self._changed:
                if len(self._unproven) >= _MOST_UNPROVEN:
                    shut(self._unproven.popleft())
                self._unproven.append(sock)
            in_background(functools.partial(self._serve, sock, address))

    def _serve(self, sock: socket.socket, address: str) -> None:
        with sock, contextlib.ExitStack() as stack:
            try:
                link = stack.enter_context(contextlib.closing(Link(sock, self._token, is_first_node=True)))
                frames = link.frames()
                member = self._admit(link, CONTROLS.decode(next(frames)[1]))
            except (LinkError, ValueError) as error:
                if len(self._refusals) < 10:
                    why = "did not say who it is" if "died" in str(error) else error
                    self._refusals.setdefault(f"{address}, which {why}", False)
                return
            finally:
                with self._changed, contextlib.suppress(ValueError):
                    self._unproven.remove(sock)
            self._read_from(member, frames)

    def _admit(self, link: Link, hello: Control) -> _Member:
        if not isinstance(hello, Hello):
            raise LinkError("did not say who it is")
        member = _Member(Node(hello.index, hello.host, link.their_address), link)
        with self._changed:
            if hello.index in self._members or not 0 < hello.index < self._this_node.count:
                count = self._this_node.count
                why = f"says that it is node {hello.index}, and no such place is free among {count} nodes"
                advice = "Check --node-rank and --nnodes."
                member.send(Goodbye(Exit.USAGE, f"node 0 refused this node, which {why}. {advice}"))
                raise LinkError(why)
            shared = [name for name in self._facts if name in hello.facts]  # a copied project has no commit
            ours, theirs = ({name: known[name] for name in shared} for known in (self._facts, hello.facts))
            if error := facts.compare(Node(0, identity.host_name(), ""), ours, member.node, theirs):
                self._fail(error)
            self._members[hello.index] = member
            self._changed.notify_all()
        return member

    def _read_from(self, member: _Member, frames: Iterator[tuple[bytes, bytes]]) -> None:
        try:
            for kind, payload in frames:
                if kind != CONTROL:
                    if relay := member.relay:
                        relay.deliver(payload)
                elif isinstance(message := CONTROLS.decode(payload), KeptFiles):
                    self._keep(member.node.index, message)
                elif isinstance(message, JobOver):
                    why = message.message or "its supervisor has ended"
                    member.end_job(f"{member.node}: {why}", message.exit_code or Exit.INFRASTRUCTURE)
                    with self._changed:
                        self._changed.notify_all()
        except (LinkError, ValueError) as error:
            loss = NodeError(f"{member.node} {error}")
            with self._changed:
                member.is_gone = True
                if not self._is_closed:
                    self._fail(loss)
                self._changed.notify_all()
            member.end_job(str(loss), loss.exit_code)
            self._stop_if_setting_up(loss)

    def _stop_if_setting_up(self, loss: NodeError) -> None:
        """A supervisor reports a loss itself, but it may not start before a long `setup` has ended."""
        if job := self._job:
            stop, relays = job
            if not any(relay.has_spoken for relay in relays):
                stop.request_from_thread(Fault(str(loss), loss.exit_code, is_decisive=True))

    def _fail(self, error: NodeError) -> None:
        with self._changed:
            self._problem = self._problem or error
            self._changed.notify_all()


def _listening_address(name: str) -> tuple[socket.AddressFamily, str]:
    family, _, _, _, (address, *_) = socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)[0]
    # Debian maps a host's own name to 127.0.1.1. Which of its addresses the name has elsewhere, it cannot know.
    if _is_loopback(str(address)) and not _is_loopback(name) and name != "localhost":
        return socket.AF_INET, "0.0.0.0"
    return family, str(address)


def _is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def _cannot_listen(this_node: NodeIdentity, error: Exception) -> NodeError:
    if getattr(error, "errno", 0) == errno.EADDRINUSE:
        return NodeError(
            f"another program listens at {this_node.target}. Give all nodes another --master-port."
        )
    why = getattr(error, "strerror", "") or error
    return NodeError(
        f"node 0 cannot listen at {this_node.target}: {why}. --master-addr must be an address of node 0."
    )
