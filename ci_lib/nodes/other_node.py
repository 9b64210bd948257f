"""A node other than node 0: it joins each job that node 0 begins, and exits as node 0 does."""

from __future__ import annotations

import contextlib
import functools
import queue
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

from ci_lib.execution.cancellation import Cancellation, Cancelled
from ci_lib.linux.interfaces import interface_of
from ci_lib.model.errors import CiLibError, Exit, UsageError, explain
from ci_lib.model.events import Event, Fault
from ci_lib.model.nodes import NodeError, Nodes
from ci_lib.nodes import identity
from ci_lib.nodes.identity import NodeIdentity
from ci_lib.nodes.link import CONTROL, Link, LinkError, WrongToken, in_background
from ci_lib.nodes.messages import CONTROLS, BeginJob, Goodbye, Hello, JobOver, KeptFiles
from ci_lib.nodes.relay import Relay

RunJob = Callable[[BeginJob, Nodes], Iterator[Event]]


def follow(
    this_node: NodeIdentity,
    token: str,
    facts: Mapping[str, str],
    wait: float,
    run_job: RunJob,
    stop: Cancellation,
    kept_files: Callable[[], Iterable[KeptFiles]] = tuple,
) -> Goodbye:
    """Take part in node 0's jobs. Return its last message, or what has happened instead."""
    with (
        stop.on_signals(),
        contextlib.suppress(Cancelled),
        contextlib.closing(_connect(this_node, token, wait)) as link,
    ):
        link.send(CONTROL, CONTROLS.encode(Hello(this_node.index, identity.host_name(), dict(facts))))
        jobs: queue.SimpleQueue[tuple[BeginJob, Relay]] = queue.SimpleQueue()
        in_background(functools.partial(_listen, link, this_node, jobs, stop))
        while not stop.fault:
            begin, relay = jobs.get()
            with contextlib.closing(relay):
                nodes = Nodes(this_node.index, begin.nodes, interface_of(link.own_address), (relay.fd,))
                fault = _first_fault(run_job, begin, nodes) or stop.fault
            for part in kept_files():
                link.send(CONTROL, CONTROLS.encode(part))
            link.send(
                CONTROL, CONTROLS.encode(JobOver(fault.message, fault.exit_code) if fault else JobOver())
            )
    assert stop.fault
    return Goodbye(stop.fault.exit_code, stop.fault.message)


def _connect(this_node: NodeIdentity, token: str, wait: float) -> Link:
    deadline, pause = time.monotonic() + wait, 0.02
    while True:
        try:
            with contextlib.ExitStack() as stack:
                patience = max(0.1, min(5.0, deadline - time.monotonic()))
                sock = stack.enter_context(
                    socket.create_connection((this_node.address, this_node.port), patience)
                )
                if sock.getsockname() == sock.getpeername():  # as TCP allows, while nothing listens there
                    raise ConnectionRefusedError(0, "Connection refused")
                link = Link(sock, token, is_first_node=False)
                stack.pop_all()
                return link
        except WrongToken:
            raise UsageError(
                f"node 0, at {this_node.target}, has another token. Give all nodes the same {identity.TOKEN_VARIABLE}."
            ) from None
        except LinkError as error:
            why = f"what listens there {error}"
        except (OSError, UnicodeError) as error:
            why = getattr(error, "strerror", "") or str(error)
        if time.monotonic() + pause > deadline:
            raise NodeError(
                f"node 0 never came to {this_node.target}, within {wait:g} s ({why}). "
                "Run the same command on every node, or raise --node-wait."
            )
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)


def _listen(
    link: Link,
    this_node: NodeIdentity,
    jobs: queue.SimpleQueue[tuple[BeginJob, Relay]],
    stop: Cancellation,
) -> None:
    relay = None
    try:
        for kind, payload in link.frames():
            order = CONTROLS.decode(payload) if kind == CONTROL else None
            if isinstance(order, Goodbye):
                stop.request_from_thread(Fault(order.message, order.exit_code))
                return
            if isinstance(order, BeginJob):
                relay = Relay(link)
                jobs.put((order, relay))
            elif relay and isinstance(order, JobOver):
                relay.hang_up()
            elif relay:
                relay.deliver(payload)
    except (LinkError, ValueError) as error:
        link.close()
        stop.request_from_thread(Fault(f"node 0 ({this_node.address}) {error}", Exit.INFRASTRUCTURE))


def _first_fault(run_job: RunJob, begin: BeginJob, nodes: Nodes) -> Fault | None:
    try:
        faults = [event for event in run_job(begin, nodes) if isinstance(event, Fault)]
        return faults[0] if faults else None
    except CiLibError as error:
        return Fault(str(error), error.exit_code)
    except OSError as error:
        return Fault(explain(error), Exit.INFRASTRUCTURE)
