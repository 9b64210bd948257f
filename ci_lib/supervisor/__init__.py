"""Probes, leases, scheduling and supervision. Runs in the environment under test; never imports torch."""
