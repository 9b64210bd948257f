"""A replacement for a built-in function."""

from __future__ import annotations

import functools
from collections.abc import Callable

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from typing import Any


class Unbound:
    """Like a built-in function, it does not become a method when a class holds it."""

    def __init__(self, call: Callable[..., Any], original: Any) -> None:
        functools.update_wrapper(self, original)
        self._call, self._original = call, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> tuple[Any, ...]:
        return eval, (f"__import__({self._original.__module__!r}).{self._original.__name__}",)
