"""Which tests run together, when, and forked from what."""
