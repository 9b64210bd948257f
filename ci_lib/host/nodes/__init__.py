"""The `ci-lib` processes of several nodes: how they meet, and carry their supervisors' messages.

A cluster's nodes run this folder in the environment under test, so it keeps to Python 3.9 and the standard library.
"""
