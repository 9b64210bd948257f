"""`test` and `run` on one node, or as one of several."""

from __future__ import annotations

import argparse
import functools
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ci_lib.cli import flags
from ci_lib.execution.cancellation import Cancellation
from ci_lib.host import job, placement, provenance
from ci_lib.host.job import Request, Run
from ci_lib.host.placement import Invocation
from ci_lib.model.errors import CiLibError, Exit, UsageError
from ci_lib.model.events import Event, Note
from ci_lib.model.nodes import Nodes
from ci_lib.model.slugs import slug
from ci_lib.nodes import identity
from ci_lib.nodes.identity import TOKEN_VARIABLE, NodeHints, NodeIdentity
from ci_lib.reports.failure_text import printable

if TYPE_CHECKING:
    from ci_lib.nodes.messages import BeginJob


@dataclass(frozen=True)
class Command:
    root: Path
    execute: Callable[[Invocation, Run], int]
    request_for: Callable[[Invocation, str, str], Request]  # one of its jobs, by suite and cell


Prepare = Callable[[argparse.Namespace, int], Command]  # takes the number of nodes, or 0 if none was given


def run(args: argparse.Namespace, prepare: Prepare) -> int:
    placement.check_emulation(args.emulate, args.backend, args.nnodes or 1)
    given = NodeHints(args.nnodes, args.node_rank, args.master_addr, args.master_port)
    if given == NodeHints() and not os.environ.get(TOKEN_VARIABLE, "").strip():
        if ((known := identity.hints_from(os.environ)).count or 1) > 1:  # they may be shards
            advice = f"To span the nodes, set {TOKEN_VARIABLE}. --nnodes 1 turns this warning off."
            print(
                f"warning: {known.source} has {known.count} nodes, and each runs alone. {advice}",
                file=sys.stderr,
            )
        return _execute(args, prepare(args, 0))
    this_node, token = identity.identify(given, os.environ), identity.take_token()
    if this_node is None:
        return _execute(args, prepare(args, args.nnodes or 0), nodes=args.nnodes or 0)
    placement.check_emulation(args.emulate, args.backend, this_node.count)
    if not token:
        raise UsageError(
            f"set {TOKEN_VARIABLE} to the same secret on every node. `openssl rand -hex 32` makes one."
        )
    wait = min(args.node_wait, 0.9 * (args.deadline or float("inf")))  # so that the missing node is named
    return (_follow if this_node.index else _lead)(args, prepare, this_node, token, wait)


def _execute(args: argparse.Namespace, command: Command, nodes: int = 0, **changes: Any) -> int:
    this_run = flags.run_of(args, command.root)
    invocation = replace(flags.invocation_of(args, this_run, nodes), **changes)
    return command.execute(invocation, this_run)


def _lead(
    args: argparse.Namespace, prepare: Prepare, this_node: NodeIdentity, token: str, wait: float
) -> int:
    from ci_lib.nodes.first_node import FirstNode

    first = FirstNode(this_node, token, _facts(this_node), wait)
    try:
        code = _execute(args, prepare(args, this_node.count), this_node.count, lead=first.lead)
    except CiLibError as error:
        first.close(error.exit_code, f"node 0: {error}")
        raise
    first.close(code)
    return code


def _follow(
    args: argparse.Namespace, prepare: Prepare, this_node: NodeIdentity, token: str, wait: float
) -> int:
    from ci_lib.nodes.other_node import follow

    stop, prepared = Cancellation(), functools.cache(lambda: prepare(args, this_node.count))

    def run_job(begin: BeginJob, nodes: Nodes) -> Iterator[Event]:
        command = prepared()  # only now, so that node 0 hears what is wrong
        this_run = replace(
            flags.run_of(args, command.root), name=slug(begin.run, 100), seed=begin.seed, stop=stop
        )
        request = command.request_for(
            flags.invocation_of(args, this_run, this_node.count), begin.suite, begin.cell
        )
        _say(f"running {begin.suite} with {nodes.all[0]}, which shows the results")
        for event in job.join(request, this_run, nodes):
            if isinstance(event, Note):
                _say(event.text)
            yield event

    _say(f"node {this_node.index} of {this_node.count}: joining node 0 at {this_node.target}")
    goodbye = follow(this_node, token, _facts(this_node), wait, run_job, stop)
    if goodbye.message and goodbye.exit_code != Exit.PASSED:
        print(f"error: {printable(goodbye.message)}", file=sys.stderr)
    _say(f"node {this_node.index} of {this_node.count}: exit code {goodbye.exit_code:d}")
    return goodbye.exit_code


def _facts(this_node: NodeIdentity) -> dict[str, str]:
    from ci_lib.nodes import facts

    return facts.of_installation(this_node.count, provenance.commit_of(Path.cwd()))


def _say(text: str) -> None:
    print(printable(text), flush=True)
