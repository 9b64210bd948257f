"""Tests whose ranks span several nodes.

Each node has a `ci-lib` process and a supervisor. The `ci-lib` processes meet over a signed link (`first_node`,
`other_node`), and relay the messages of their supervisors (`supervisor/`). `clusters/` has Slurm or Kubernetes
start them.

The host knows this package only as the executors that `cli` hands to it. What runs on a node keeps to Python 3.9 and
the standard library.
"""
