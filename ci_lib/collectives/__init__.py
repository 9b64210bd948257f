"""The check of collectives.

In a rank, `hooks` feeds `recorder`, which writes `records`. In the supervisor, `reader` hands them to `rules`.
The only seams are `worker.patches.collectives` and `runner.gangs.collective_watch`.
"""
