"""Divides a Python file into the bodies of its functions, and everything else.

A body matters only to a test that has run it. The rest matters to every test that has imported the file, since it
runs on import or can be seen from outside: statements, signatures, decorators and docstrings, in their order.
"""

from __future__ import annotations

import ast
import hashlib
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Union

from ci_lib.selection import bytecode

Function = Union[ast.FunctionDef, ast.AsyncFunctionDef]

TOP = ""  # the name of the part that is no function's body
_GENERATORS = 0x20 | 0x200  # CO_GENERATOR and CO_ASYNC_GENERATOR


class Outline:
    """Comments and layout are in no part. A file that cannot be compiled is all TOP."""

    def __init__(self, source: bytes) -> None:
        self.function_at: dict[int, str] = {}  # by first line
        self._bodies: defaultdict[str, list[ast.stmt]] = defaultdict(list)
        try:
            top = self._divide(source)
        except (SyntaxError, ValueError, RecursionError):
            top = repr(source)
        self._digests = {TOP: _digest(top)}

    def digest(self, part: str) -> str:
        if part not in self._digests:
            self._digests[part] = _digest("\n".join(map(ast.dump, self._bodies.pop(part, ()))))
        return self._digests[part]

    def _divide(self, source: bytes) -> str:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
            # A body that never runs may still stop the import, as a misplaced `await` does.
            code = compile(tree, "", "exec", dont_inherit=True)
        for name, function in _functions(tree, ""):
            self.function_at[min(node.lineno for node in (function, *function.decorator_list))] = name
            self._bodies[name] += (*function.body, ast.Pass())  # a name may be defined twice
            function.body = function.body[:1] if ast.get_docstring(function, clean=False) is not None else []
        # A call of a generator does not start its body, so being one is a part of the signature.
        generators = [inner.co_flags & _GENERATORS for inner in bytecode.functions(code)]
        interpreter = source.partition(b"\n")[0] if source.startswith(b"#!") else b""
        return f"{interpreter!r} {generators} {ast.dump(tree)}"


def _functions(node: ast.AST, prefix: str) -> Iterator[tuple[str, Function]]:
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        yield prefix + node.name, node
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _functions(
                child, f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix
            )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:12]
