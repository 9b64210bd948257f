"""What the supervisor and its workers both know about Python modules: their kinds, and who will import them."""
