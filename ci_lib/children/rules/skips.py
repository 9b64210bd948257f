"""Whether a harness does nothing more after it has caught a skip, as far as its source shows."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence

# Calls that report or tidy up, and so are no part of a test.
_IDLE_CALL = re.compile(
    r"print.*|log.*|debug|info|warn.*|write.*|put|send|touch|flush|close|str|repr|format.*|isinstance"
    r"|_?exit|barrier|destroy.*|_?clean_?up.*|_?tear_?down.*",
    re.IGNORECASE,
)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


def ends_the_process(places: Sequence[tuple[ast.AST, int]]) -> bool:
    """`places` are the line that has caught the skip and then its callers' lines, each with its module."""
    tree, line = places[0]
    blocks = [node for node in _path(tree, line) if isinstance(node, ast.Try) and _holds(node.body, line)]
    handlers = (one for block in reversed(blocks) for one in block.handlers if _takes_skips(one))
    if (handler := next(handlers, None)) is None:
        return False
    for statements in (_after(tree, handler.lineno, handler.body), *(_after(*place) for place in places[1:])):
        for statement in statements:
            if not _is_idle(statement):
                return False
            if isinstance(statement, ast.Return):
                break
            if isinstance(statement, ast.Expr) and _name_of(statement.value) in ("exit", "_exit"):
                return True
    return True


def _after(tree: ast.AST, line: int, first: Sequence[ast.stmt] = ()) -> Iterator[ast.stmt]:
    """What its function may run after this line. A loop comes round again."""
    yield from first
    for node in reversed(_path(tree, line)):
        if isinstance(node, (ast.For, ast.While)):
            yield node
        for block in (getattr(node, name, None) for name in ("body", "orelse")):
            if isinstance(block, list) and _holds(block, line):
                yield from (statement for statement in block if statement.lineno > line)
        if isinstance(node, _FUNCTIONS):
            return


def _path(tree: ast.AST, line: int) -> list[ast.AST]:
    """The nodes around the line, the outermost first."""
    inner = (node for node in ast.iter_child_nodes(tree) if _holds([node], line))
    return [tree, *next((_path(node, line) for node in inner), ())]


def _holds(nodes: Sequence[ast.AST], line: int) -> bool:
    return any(getattr(node, "lineno", line + 1) <= line <= getattr(node, "end_lineno", 0) for node in nodes)


def _takes_skips(handler: ast.ExceptHandler) -> bool:
    return handler.type is None or bool(
        re.search(r"(?i:skip)|\b(Base)?Exception\b", ast.unparse(handler.type))
    )


def _is_idle(statement: ast.stmt) -> bool:
    parts = list(ast.walk(statement))
    calls = (_name_of(node) for node in parts if isinstance(node, ast.Call))
    return not any(isinstance(node, ast.Assert) for node in parts) and all(map(_IDLE_CALL.fullmatch, calls))


def _name_of(call: ast.AST) -> str:
    function = getattr(call, "func", None)
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))
