"""Records what a process depends on, for `--affected`."""
