"""The functions of a compiled file. The tracer and the outline must agree on them."""

from __future__ import annotations

from collections.abc import Iterator
from types import CodeType

_IS_FUNCTION = 1  # CO_OPTIMIZED


def functions(scope: CodeType) -> Iterator[CodeType]:
    """A function within another counts as a part of the outer one."""
    for code in scope.co_consts:
        if isinstance(code, CodeType):
            if code.co_flags & _IS_FUNCTION and not code.co_name.startswith("<generic"):
                yield code
            else:
                yield from functions(code)
