"""The srun command that starts a submitted job's nodes."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
from collections.abc import Mapping, Sequence

from ci_lib.model.errors import UsageError
from ci_lib.model.pipeline import Cluster
from ci_lib.model.slugs import slug
from ci_lib.model.suite import Suite
from ci_lib.nodes.clusters.streams import Attachment
from ci_lib.pipeline import axes

_LABELS_VARIABLE = "SLURM_LABELIO"  # it puts the task's number before each line, and no flag undoes it


def attachment(
    cluster: Cluster, suite: Suite, values: Mapping[str, str], program: Sequence[str]
) -> Attachment:
    own = [axes.fill(word, values) for word in cluster.srun]
    if any("{image}" in word for word in own):
        raise UsageError(
            f"the cluster {cluster.name!r} takes an {{image}}, and this job has none. Name a cell."
        )
    if "--label" in own or "-l" in own:
        raise UsageError(
            f"remove --label from the `srun` of {cluster.name!r}. It would garble the job's results."
        )
    # These come last, and so hold. A node that dies is for the others to report.
    required = (
        *(f"--nodes={suite.nodes}", f"--ntasks={suite.nodes}", "--ntasks-per-node=1"),
        *("--input=all", "--output=all", "--error=all"),
        *("--kill-on-bad-exit=0", "--wait=0"),
    )
    env = {name: value for name, value in os.environ.items() if name != _LABELS_VARIABLE}
    name = f"--job-name=ci-lib-{slug(suite.name, 60)}"
    cpus = _cpu_flags(own, required, suite.nodes, int(values["devices"]))
    return Attachment([["srun", name, *cpus, *own, *required, *program]], env=env)


def _cpu_flags(own: Sequence[str], required: Sequence[str], nodes: int, ranks_per_node: int) -> list[str]:
    """Our one task on a node starts all its ranks. Left alone, Slurm would give them one CPU to share."""
    if any(word.startswith(("-c", "--cpus-per-")) for word in own):
        return []
    if "--exclusive" not in own:
        return [f"--mincpus={ranks_per_node}"]
    # The job gets whole nodes, but its step only the CPUs that it asks for. So ask Slurm how many there would be.
    trial = ["srun", "--test-only", *own, *required, "true"]
    with contextlib.suppress(subprocess.TimeoutExpired):
        said = subprocess.run(
            trial, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=60
        ).stderr
        if found := re.search(r"using (\d+) processors", said):
            return [f"--cpus-per-task={int(found[1]) // nodes}"]
    return [f"--cpus-per-task={ranks_per_node}"]  # the real srun will say what is wrong
