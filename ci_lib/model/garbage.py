"""Python's collector of cycles, which takes longer than the parser while a large tree is built."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause it. This is for ci-lib's own processes only, since a test may set the collector as it likes."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
