"""The supervisor's process on each node of a job that has several."""

from __future__ import annotations

from ci_lib.supervisor import main as supervisor


def main() -> None:
    supervisor.main("ci_lib.nodes.supervisor.run_job")
