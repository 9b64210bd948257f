"""Wiring that the command line, the nox sessions and the pytest entry point share."""
