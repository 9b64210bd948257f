"""The rules of a run, as pure functions. They read no clock, file or process, so tests need none."""
