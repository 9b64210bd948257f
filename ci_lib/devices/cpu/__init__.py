"""The CPU, over gloo."""
