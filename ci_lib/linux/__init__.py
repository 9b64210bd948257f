"""What the supervisor and its workers both need from the system. Standard library only, Python 3.9+."""
