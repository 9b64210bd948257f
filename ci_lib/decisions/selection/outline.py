"""Divides a Python file into parts that can change one by one.

A part has a key. `Model.forward()` is a function with its body. `Model` is all that defines this name at
the top of the file, without the bodies of functions. The constants below are the other keys.
"""

from __future__ import annotations

import ast
import hashlib
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Union

from ci_lib.decisions.selection import effects

FILE = "the file"
TOP = "the top level"  # all but the bodies of functions
EFFECTS = "what it does on import"
REGISTRATIONS = "its decorators"
IMPORTS = "its imports"
DOCSTRINGS = "__doc__"
SUBCLASSES = "__subclasses__"
OWN = ":"  # before a key that a part mentions: only in the same file

Function = Union[ast.FunctionDef, ast.AsyncFunctionDef]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_BY_COMPUTED_NAME = ("getattr", "hasattr", "vars", "dir", "getmembers")
_ANY_MODULE = frozenset(("import_module", "__import__", "modules", "locate", "resolve_name"))
_SYNONYMS = {"getdoc": DOCSTRINGS, "doctest": DOCSTRINGS, "__init_subclass__": SUBCLASSES}


def top_of(module: str) -> str:
    """Another key for TOP, for code that looks through a module that it has imported by this name."""
    return f"the top level of {module}"


class Outline:
    def __init__(self, source: str, module: str) -> None:
        self.function_at: dict[int, str] = {}  # keys, by first line
        self._lines = source.split("\n")
        self._texts: defaultdict[str, list[str]] = defaultdict(list, {FILE: [source]})
        self._nodes: defaultdict[str, list[ast.AST | str]] = defaultdict(list)  # a text is parsed when needed
        self._named: defaultdict[str, set[str]] = defaultdict(set)
        self._imported: dict[str, str] = {}  # the last word of what each name was imported as
        self._has_star_import = False
        self._mentions: dict[str, frozenset[str]] = {}
        try:
            statements = _parse(source).body
        except (SyntaxError, ValueError, RecursionError):
            statements, self._texts[EFFECTS] = [], [source]
        for statement in statements:
            self._add(statement)
        self._texts[top_of(module)], self._named[top_of(module)] = self._texts[TOP], {OWN + TOP}
        self.digests = {key: _digest(texts) for key, texts in self._texts.items()}
        self._texts.clear()
        self._lines = []

    def mentions(self, key: str) -> frozenset[str]:
        """The keys of the parts that this one may use, in any file unless they start with OWN."""
        if key == FILE:
            return frozenset(OWN + other for other in self.digests)
        if key not in self._mentions:
            roots = (_parse(one) if isinstance(one, str) else one for one in self._nodes[key])
            found = {name for root in roots for node in ast.walk(root) for name in self._mentioned_by(node)}
            found |= self._named[key]
            words = {name.removeprefix(OWN) for name in found}
            if words & _ANY_MODULE and not words.isdisjoint(_BY_COMPUTED_NAME):
                found.add(TOP)
            found.update(_SYNONYMS[word] for word in words & _SYNONYMS.keys())
            self._mentions[key] = frozenset(found)
        return self._mentions[key]

    def _add(self, statement: ast.stmt) -> None:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            self._add_import(statement)
            return
        if effects.is_docstring(statement):
            self._texts[DOCSTRINGS].append(self._text_of(statement))
            return
        functions = list(_functions(statement, ""))
        text = self._without_bodies(statement, [function for _, function in functions])
        names = set(self._names_bound_by(statement))
        for name, function in functions:
            self._add_function(f"{name}()", function, names)
        if effects.is_main_block(statement):
            names = set()
        elif isinstance(statement, ast.ClassDef) and statement.bases:
            names.add(SUBCLASSES)
        for key in (TOP, *names):
            self._put(key, text, statement)
        for node in effects.acting_parts(statement):
            self._put(EFFECTS, text if node is statement else self._text_of(node), node)
        for definition in effects.registered(statement):
            self._put(REGISTRATIONS, definition, "")
            self._named[REGISTRATIONS].update(OWN + name for name in names)

    def _add_import(self, statement: ast.Import | ast.ImportFrom) -> None:
        source = f"{statement.level} {statement.module}" if isinstance(statement, ast.ImportFrom) else ""
        for alias in statement.names:
            name = alias.asname or alias.name.partition(".")[0]
            is_global = alias.name == "*" or source == "0 __future__"
            self._has_star_import |= alias.name == "*"
            self._imported[name] = alias.name.rpartition(".")[2]
            for key in (TOP, IMPORTS, EFFECTS if is_global else name):
                self._texts[key].append(f"{source} {alias.name} {alias.asname}")
                if source and key != IMPORTS:
                    self._named[key].add("__all__" if alias.name == "*" else alias.name)

    def _add_function(self, key: str, function: Function, names: Iterable[str]) -> None:
        text = self._text_of(function)
        self.function_at[_first_line(function)] = key
        self._put(key, text, f"if 1:\n{text}" if function.col_offset else text)
        self._named[key].update((*(OWN + name for name in names), *{function.name} & _SYNONYMS.keys()))
        self._texts[DOCSTRINGS].append(ast.get_docstring(function, clean=False) or "")
        function.body = []  # it is not the top level's, and would take up much memory

    def _put(self, key: str, text: str, node: ast.AST | str) -> None:
        self._texts[key].append(text)
        self._nodes[key].append(node)

    def _text_of(self, node: ast.stmt) -> str:
        return "\n".join(self._lines[_first_line(node) - 1 : node.end_lineno])

    def _without_bodies(self, statement: ast.stmt, functions: Iterable[Function]) -> str:
        """A call of a generator does not start its body, so being one counts as a part of the signature."""
        kept, line = [], _first_line(statement)
        for function in functions:
            first = function.body[0]
            is_on_own_line = not self._lines[first.lineno - 1].encode()[: first.col_offset].strip()
            body = _first_line(first) if is_on_own_line else first.lineno + 1
            kept += self._lines[line - 1 : body - 1]
            line = (function.end_lineno or 0) + 1
            kept += ["yield"] * any("yield" in text for text in self._lines[body - 1 : line - 1])
        return "\n".join(filter(str.strip, (*kept, *self._lines[line - 1 : statement.end_lineno])))

    def _names_bound_by(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            self._has_star_import |= node.name == "*"
            name = node.asname or node.name.partition(".")[0]
            self._imported[name] = node.name.rpartition(".")[2]
            yield name
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._names_bound_by(child)

    def _mentioned_by(self, node: ast.AST) -> Iterable[str]:
        if isinstance(node, ast.Name):
            own = OWN + (TOP if node.id in ("globals", "eval", "exec") else node.id)
            return (own, node.id) if self._has_star_import else (own,)
        if isinstance(node, ast.Attribute):
            return (node.attr, *self._looked_through(node.value)) if node.attr == "__dict__" else (node.attr,)
        if isinstance(node, ast.alias):
            return ("__all__",) if node.name == "*" else (node.name,)
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            # A name for `getattr` or `mock.patch`, an annotation, or code for `python -c`, but not prose.
            is_code = len(node.value.split(maxsplit=3)) <= 3 or "import " in node.value
            return re.findall(r"[^\W\d]\w*", node.value) if is_code else ()
        if isinstance(node, ast.Call) and node.args and effects.last_name(node.func) in _BY_COMPUTED_NAME:
            is_constant = len(node.args) > 1 and isinstance(node.args[1], ast.Constant)
            return () if is_constant else self._looked_through(node.args[0])
        if isinstance(node, ast.keyword) and node.arg == "metaclass":
            return () if effects.last_name(node.value) == "ABCMeta" else (SUBCLASSES,)
        return ()

    def _looked_through(self, node: ast.expr) -> tuple[str, ...]:
        name = effects.last_name(node)
        return (top_of(self._imported.get(name, name)),)


def _parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def _functions(node: ast.AST, prefix: str) -> Iterator[tuple[str, Function]]:
    if isinstance(node, _FUNCTIONS):
        yield prefix + node.name, node
    elif not isinstance(node, ast.expr):
        for child in ast.iter_child_nodes(node):
            yield from _functions(
                child, f"{prefix}{node.name}." if isinstance(node, ast.ClassDef) else prefix
            )


def _first_line(node: ast.stmt) -> int:
    return min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="backslashreplace")).hexdigest()[:12]
