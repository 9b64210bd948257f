"""Whether the code around a line is ready for an error, as in a test that provokes one."""

from __future__ import annotations

import ast
import re
from enum import IntEnum

_MAY_EXPECT = re.compile(r"^\w+$|expect|error|fail|catch", re.IGNORECASE)  # of a context manager
_WIDE_ENOUGH = re.compile(r"^$|Exception|RuntimeError|Dist\w*Error")
_ENDS_THE_PROCESS = re.compile(r"raise\b|[\w.]*(exit|fail)\(")


class Catching(IntEnum):
    NO = 0
    PERHAPS = 1  # a `try`, as a harness may have one
    YES = 2  # `pytest.raises` or its like


def around(tree: ast.AST, line: int) -> Catching:
    found = Catching.NO
    for node in ast.walk(tree):  # from the outside in
        if not getattr(node, "lineno", line + 1) <= line <= (getattr(node, "end_lineno", 0) or 0):
            continue
        is_new_frame = isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))
        found = Catching.NO if is_new_frame else max(found, _of(node, line))
    return found


def _of(node: ast.AST, line: int) -> Catching:
    if isinstance(node, ast.Call) and re.search("raises", ast.unparse(node.func), re.IGNORECASE):
        return Catching.YES
    if isinstance(node, ast.With):
        managers = [ast.unparse(item.context_expr) for item in node.items]
        if any(re.search("raises|suppress", manager, re.IGNORECASE) for manager in managers):
            return Catching.YES
        return Catching.PERHAPS if any(map(_MAY_EXPECT.search, managers)) else Catching.NO
    if isinstance(node, ast.Try) and line <= (node.body[-1].end_lineno or 0):
        caught = [
            ast.unparse(handler.type) if handler.type else ""
            for handler in node.handlers
            if not _ENDS_THE_PROCESS.match(ast.unparse(handler.body[-1]))
        ]
        if any("Timeout" in names for names in caught):
            return Catching.YES
        return Catching.PERHAPS if any(map(_WIDE_ENOUGH.search, caught)) else Catching.NO
    return Catching.NO
