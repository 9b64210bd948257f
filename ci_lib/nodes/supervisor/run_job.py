"""Node 0 runs the job, with a launcher that reaches the other nodes. Each of those runs an agent."""

from __future__ import annotations

from ci_lib.model.job_spec import JobSpec
from ci_lib.nodes.supervisor.agent import Agent
from ci_lib.nodes.supervisor.launcher import SpanningLauncher
from ci_lib.nodes.supervisor.peers import Peers
from ci_lib.supervisor import machine
from ci_lib.supervisor.forking.root import Root
from ci_lib.supervisor.run_job import Emit, run_described


async def run_job(spec: JobSpec, root: Root, emit: Emit) -> None:
    assert spec.nodes
    if spec.nodes.index:
        await Agent(spec, spec.nodes, root, emit).follow()
    else:
        peers = Peers(spec, spec.nodes, emit)
        await peers.lead(_lead(spec, root, emit, peers))


async def _lead(spec: JobSpec, root: Root, emit: Emit, peers: Peers) -> None:
    job = machine.describe(spec, root.scratch, emit)
    await peers.compare_machines(job.machine)
    await run_described(job, SpanningLauncher(root, peers), emit)
