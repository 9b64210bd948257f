"""`ci-lib bisect`: `rules` chooses the next trial, and `search` runs it.

A trial of a commit runs in a checkout of our own (`worktrees`) and in a virtual environment of its own
(`environment`). `origins` then checks that it ran the code of that commit.
"""
