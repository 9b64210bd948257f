"""Submits a job to a cluster. Only `node_program` runs on the nodes.

Slurm and Kubernetes only place the nodes and connect their standard streams to the submitter. All else goes through
those streams: this package, the project if need be, the token, and in the other direction the results.
"""
