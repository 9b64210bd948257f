"""Leaves out the tests that no change can affect, and records what the others depend on."""
