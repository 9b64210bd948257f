"""The check of collectives.

In a rank, `hooks` feeds `recorder`, which writes `records`. In the supervisor, `reader` hands them to `rules`.
The supervisor's seam is `watch`, and the worker's is `patch`.
"""
