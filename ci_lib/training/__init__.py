"""Compares two training runs, step by step.

In a test's processes, `probes/` hook every optimizer and module. They reduce each shard of a tensor to a
*sketch*: 64 random sums, whose weights depend only on each element's place in the whole tensor. The sketches
of the shards therefore add up to that of the whole, and the distance of two sketches is close to that of their
tensors. So no rank waits for another on our account, and a trace does not grow with the size of a tensor.

The reference runs four times: as it is, again to see that it repeats, and twice with rounding-sized changes,
which show the noise. `rules/` compare the traces with no torch, one step in memory at a time.

The seams are `recording.py` in a test's processes, and `judging.py` outside them. `supervisor/references.py`
runs the references.
"""
