"""The peak memory of a rank during one test.

The kernel and torch's allocators keep the peaks themselves, so nothing is sampled. `host` and `device` read them
when a test begins and ends. A worker's seam is `meter`. The ranks that a test starts itself use it too, through
`children/patches/peak_memory.py`.
"""
