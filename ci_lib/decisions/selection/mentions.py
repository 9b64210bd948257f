"""The parts that a piece of code may use, as far as its text shows."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable, Iterator

from ci_lib.decisions.selection import keys
from ci_lib.decisions.selection.effects import is_docstring, last_name
from ci_lib.decisions.selection.keys import OWN

_BY_COMPUTED_NAME = ("getattr", "hasattr", "vars", "dir", "getmembers")
_ANY_MODULE = frozenset(("import_module", "__import__", "locate", "resolve_name"))
_READERS_OF_DOCSTRINGS = {"getdoc": keys.DOCSTRINGS, "doctest": keys.EXAMPLES}
_DOTTED = re.compile(r"[^\W\d][\w.]*")


class Mentions:
    """For the code of one file."""

    def __init__(self) -> None:
        self._imported: dict[str, str] = {}  # for each name, the last word of what was imported as that
        self._paths: dict[str, str] = {}  # and all of it, if that is known
        self._has_star_import = False

    def note_import(self, alias: ast.alias, source: str) -> str:
        """Returns the name that it binds. `source` is what follows `from`."""
        if not source.startswith(".") and (source or alias.asname):
            self._paths[alias.asname or alias.name] = f"{source}.{alias.name}".lstrip(".")
        self._has_star_import |= alias.name == "*"
        if alias.asname:
            self._imported[alias.asname] = alias.name.rpartition(".")[2]
        return alias.asname or alias.name.partition(".")[0]

    def imported_as(self, name: str) -> str:
        return self._imported.get(name, name)

    def of(self, roots: Iterable[ast.AST]) -> set[str]:
        found = {key for root in roots for node in _walk(root) for key in self._of_node(node)}
        words = {key[1:] for key in found if key[0] in (OWN, ".")}
        if (words & _ANY_MODULE or "sys.modules" in found) and not words.isdisjoint(_BY_COMPUTED_NAME):
            found.add(keys.TOP)
        return found | {key for word, key in _READERS_OF_DOCSTRINGS.items() if word in words}

    def _of_node(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.Name):
            yield OWN + (keys.TOP if node.id in ("globals", "eval", "exec") else node.id)
            if self._has_star_import:
                yield keys.anywhere(node.id)
        elif isinstance(node, ast.Attribute):
            yield from self._of_attribute(node.value, node.attr)
        elif isinstance(node, ast.ImportFrom):
            yield from (keys.imported(node.module or "", alias.name) for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield from _of_text(node.value)
        elif isinstance(node, ast.Call) and node.args:
            owner, name = node.args[0], getattr(node.args[1], "value", None) if node.args[1:] else None
            if isinstance(name, str) and name.isidentifier():  # as in `getattr` and `patch.object`
                yield from self._of_attribute(owner, name)
            elif last_name(node.func) in _BY_COMPUTED_NAME:
                yield from self._of_attribute(owner, "__dict__")

    def _of_attribute(self, owner: ast.expr, name: str) -> Iterator[str]:
        word = self.imported_as(last_name(owner))
        yield from (keys.anywhere(name), keys.within(word, name))
        if name == "__dict__":
            path = self._paths.get(owner.id, word) if isinstance(owner, ast.Name) else word
            if isinstance(owner, ast.Attribute) and last_name(owner.value):
                path = f"{self.imported_as(last_name(owner.value))}.{word}"
            yield from (keys.top_of(path), keys.whole(word))
        elif name == "__subclasses__":
            yield keys.subclasses_of(word if word[:1].isupper() else "")


def _walk(root: ast.AST) -> Iterator[ast.AST]:
    """A docstring's examples run only under doctest."""
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if not is_docstring(node):
            yield node
            waiting += ast.iter_child_nodes(node)


def _of_text(text: str) -> Iterator[str]:
    """A name for `mock.patch`, an annotation, or code for `python -c`, but not prose."""
    is_program = "import " in text
    for dotted in _DOTTED.findall(text) if is_program or len(text.split(maxsplit=3)) <= 3 else ():
        words = dotted.split(".")
        yield from map(keys.anywhere, words)
        yield from map(keys.within, words, words[1:])
        if is_program:
            yield keys.top_of(words[-1])
        else:
            yield OWN + words[0]
