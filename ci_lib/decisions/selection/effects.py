"""Whether a statement at the top of a file only defines a name, or may change something outside the file.

A changed definition matters only to code that mentions its name. Anything else matters to every test of
a process that imports the file. What is not known to be harmless counts as acting.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

_HARMLESS_CALLS = frozenset(
    """getLogger TypeVar NewType ParamSpec namedtuple NamedTuple TypedDict field auto property partial
    frozenset set dict list tuple range len int float str bool object sorted min max format split lower
    Path join dirname abspath realpath getenv get find_spec is_available device_count Version""".split()  # noqa: SIM905
)
_HARMLESS_DECORATORS = frozenset(
    """property setter deleter staticmethod classmethod dataclass abstractmethod overload wraps cache
    lru_cache cached_property contextmanager runtime_checkable final override total_ordering unique
    no_grad inference_mode""".split()  # noqa: SIM905
)
_READ_BY_OTHERS = ("pytest_", "__getattr__", "__path__", "collect_ignore")  # without being mentioned
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_MODULE_CHANGERS = (ast.Delete, ast.Raise, ast.Assert, ast.AugAssign)


def last_name(node: ast.expr) -> str:
    if isinstance(node, (ast.Call, ast.Subscript)):
        return last_name(node.func if isinstance(node, ast.Call) else node.value)
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def is_docstring(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def is_main_block(statement: ast.stmt) -> bool:
    is_plain_if = isinstance(statement, ast.If) and not statement.orelse
    return is_plain_if and ast.unparse(statement.test) == "__name__ == '__main__'"  # type: ignore[attr-defined]


def acting_parts(statement: ast.stmt) -> Iterator[ast.stmt]:
    """The statement itself, or those within a class, so that the class can gain a method."""
    if isinstance(statement, ast.ClassDef):
        if any(map(_acts, (*statement.bases, *statement.keywords))):
            yield statement
        else:
            yield from (part for one in statement.body for part in acting_parts(one) if not _is_method(part))
    elif not is_main_block(statement) and _acts(statement):
        yield statement


def registered(node: ast.AST) -> Iterator[str]:
    """Describes each definition that a decorator may put into a table elsewhere."""
    for decorator in getattr(node, "decorator_list", ()):
        if last_name(decorator) not in _HARMLESS_DECORATORS:
            yield f"{ast.dump(decorator)} {getattr(node, 'name', '')}"
    for child in () if isinstance(node, ast.expr) else ast.iter_child_nodes(node):
        yield from registered(child)


def _is_method(statement: ast.stmt) -> bool:
    return isinstance(statement, _DEFINITIONS[:2])


def _acts(node: ast.AST) -> bool:
    if isinstance(node, _DEFINITIONS[:2]):
        return node.name.startswith(_READ_BY_OTHERS) or _acts(node.args)
    if isinstance(node, ast.ClassDef):
        return any(acting_parts(node))
    if isinstance(node, ast.Lambda):
        return False
    if isinstance(node, ast.Call) and last_name(node.func) not in _HARMLESS_CALLS:
        return True
    if isinstance(node, ast.alias):
        return node.name == "*"
    if isinstance(getattr(node, "ctx", None), ast.Store):
        if isinstance(node, ast.Name):
            return node.id.startswith(_READ_BY_OTHERS)
        if isinstance(node, (ast.Attribute, ast.Subscript)):
            return True
    return isinstance(node, _MODULE_CHANGERS) or any(map(_acts, ast.iter_child_nodes(node)))
