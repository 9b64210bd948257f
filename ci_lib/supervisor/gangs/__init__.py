"""One gang: starting it, supervising it and judging what it did."""
