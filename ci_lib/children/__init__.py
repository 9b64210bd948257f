"""The processes that a test starts itself: how they are watched, and which of their deaths count."""
