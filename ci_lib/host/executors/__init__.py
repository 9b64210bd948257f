"""Where a job runs: in an interpreter of this machine, or in a container."""
