"""Which changes can affect a test."""
