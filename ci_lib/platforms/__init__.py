"""The CI platforms that a pipeline is written out for."""
