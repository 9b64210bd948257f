"""What runs inside test processes. Python 3.9+, torch 2.1+, pytest 7+."""
