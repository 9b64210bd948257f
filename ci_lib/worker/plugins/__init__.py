"""The pytest plugins of a worker's session."""
