"""`--affected`: leaves out the tests that no change can affect.

The worker calls `tracing.tracer`, the supervisor calls `selector`, and the host calls `recording` and `store`.
"""
