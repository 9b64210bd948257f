"""From YAML to a validated plan. All that leaves this package is a record of `ci_lib.model`."""

from ci_lib.pipeline.documents import find_root
from ci_lib.pipeline.loading import load
from ci_lib.pipeline.planning import default_job, in_default_cell, on_runners, plan, with_nodes
from ci_lib.pipeline.schema import json_schema

__all__ = [
    "default_job",
    "find_root",
    "in_default_cell",
    "json_schema",
    "load",
    "on_runners",
    "plan",
    "with_nodes",
]
