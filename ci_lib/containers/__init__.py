"""Images and containers. docker is imported only when an engine is used, since that takes time."""
