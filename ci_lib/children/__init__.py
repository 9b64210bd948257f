"""The processes that a test starts itself: how they are watched, and which of their deaths count.

In a test process, `patches` write `entries` to the gang's `ledger`. In the supervisor, `reader` hands them to
`rules`. The supervisor's seam is `watch`, and the worker's is the table of patches.
"""
