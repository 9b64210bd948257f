"""Tests whose ranks span several nodes: how the nodes meet, and how a job is submitted to a cluster.

The host knows this package only as the executors that `cli` hands to it. A cluster's nodes run it in the environment
under test, so everything but the submitter's side keeps to Python 3.9 and the standard library.
"""
