"""Divides a Python file into parts that can change one by one.

A part has a key. In the file `net.py`:

- `Model.forward()` is a function with its body.
- `Model` is all that defines this name at the top of the file, without the bodies of functions.
- `.Model` and `net.Model` are the same part, as other files may mention it.
- `keys.py` has the others.
"""

from __future__ import annotations

import ast
import copy
import hashlib
import re
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, Union

from ci_lib.decisions.selection import effects, keys
from ci_lib.decisions.selection.effects import last_name
from ci_lib.decisions.selection.keys import OWN
from ci_lib.decisions.selection.mentions import Mentions

Function = Union[ast.FunctionDef, ast.AsyncFunctionDef]
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_WITHOUT_CODE = re.compile(r"\n[ \t]*(#(?! *type:).*)?(?=\n)")  # TorchScript reads type comments
_OVER_LINES = re.compile("\"\"\"|'''|\\\\\n")


class Outline:
    def __init__(self, source: str, module: str, is_package: bool = False) -> None:
        """`module` is the name that it is imported by. The last two words are enough."""
        self.function_at: dict[int, str] = {}  # keys, by first line
        self._module, self._is_package, self._lines = (
            module.rpartition(".")[2],
            is_package,
            source.split("\n"),
        )
        self._texts: defaultdict[str, list[str]] = defaultdict(list, {keys.FILE: [source]})
        self._nodes: defaultdict[str, list[ast.AST | str]] = defaultdict(list)  # a text is parsed when needed
        self._named: defaultdict[str, set[str]] = defaultdict(set)
        self._finder = Mentions()
        self._mentions: dict[str, frozenset[str]] = {}
        try:
            for statement in _parse(source).body:
                self._add(statement)
        except (SyntaxError, ValueError, RecursionError):
            self._texts[keys.EFFECTS].append(source)
            self._named[keys.EFFECTS].add(OWN + keys.FILE)
        for key in (keys.top_of(module), keys.top_of(self._module)):
            self._texts[key] = self._texts[keys.TOP]
            self._named[key].add(OWN + keys.TOP)
        self.digests = {key: _digest(texts) for key, texts in self._texts.items()}
        self._texts.clear()
        self._lines = []

    def mentions(self, key: str) -> frozenset[str]:
        """The keys of the parts that this one may use, in any file unless they start with OWN."""
        if key == keys.FILE:
            return frozenset(OWN + other for other in self.digests)
        if key not in self._mentions:
            roots = (_parse(one) if isinstance(one, str) else one for one in self._nodes[key])
            self._mentions[key] = frozenset(self._finder.of(roots) | self._named[key])
        return self._mentions[key]

    def _add(self, statement: ast.stmt) -> None:
        if isinstance(statement, (ast.Import, ast.ImportFrom)):
            self._add_import(statement)
            return
        if effects.is_docstring(statement):
            self._add_docstring(statement)
            return
        names = set() if effects.is_main_block(statement) else set(self._names_bound_by(statement))
        for name, function in list(_functions(statement, "")):
            self._add_function(name, function, names)
        if isinstance(statement, ast.ClassDef) and effects.is_docstring(statement.body[0]):
            self._add_docstring(statement.body.pop(0))
        text = ast.dump(statement)
        self._put(keys.TOP, text, statement)
        if isinstance(statement, ast.ClassDef):
            self._add_class(statement, text)
        else:
            for name in names:
                self._define(name, text, statement)
        for node in effects.acting_parts(statement):
            self._put(keys.EFFECTS, ast.dump(node), node)
        for definition in effects.registered(statement):
            self._texts[keys.REGISTRATIONS].append(definition)
            self._named[keys.REGISTRATIONS].update(
                OWN + key for name in names for key in (name, keys.whole(name))
            )
        for function in (function for _, function in _functions(statement, "")):
            _drop_annotations(function)

    def _add_class(self, node: ast.ClassDef, text: str) -> None:
        """Until its `__init__` has run there is no instance, so a method matters only to code that mentions it."""
        name, brief = node.name, copy.copy(node)
        methods = [one for one in node.body if isinstance(one, _FUNCTIONS)]
        if any(one.name == "__init__" for one in methods):
            ordinary = [one for one in methods if not one.name.startswith("__")]
            brief.body = [one for one in node.body if one not in ordinary]
            for method in ordinary:
                # A class method may be reached through any variable that holds the class.
                key = keys.anywhere(method.name) if method.decorator_list else keys.within(name, method.name)
                self._put(key, ast.dump(method), method)
        self._define(name, text if brief.body is node.body else ast.dump(brief), brief)
        self._put(keys.whole(name), text, node)
        for base in (self._finder.imported_as(last_name(base)) for base in node.bases):
            for key in (keys.subclasses_of(base), keys.subclasses_of("")):
                self._put(key, text, node)
                self._named[key].add(keys.subclasses_of(name))
        has_metaclass = any(
            one.arg == "metaclass" and last_name(one.value) != "ABCMeta" for one in node.keywords
        )
        if has_metaclass or any(
            one.name == "__init_subclass__" for one in methods
        ):  # it may keep a table of them
            self._named[name].add(keys.subclasses_of(name))

    def _add_import(self, statement: ast.Import | ast.ImportFrom) -> None:
        source = (
            f"{'.' * statement.level}{statement.module or ''}"
            if isinstance(statement, ast.ImportFrom)
            else ""
        )
        for alias in statement.names:
            name, text = self._finder.note_import(alias, source), f"{source} {alias.name} {alias.asname}"
            is_global = alias.name == "*" or source == "__future__"
            self._texts[keys.TOP].append(text)
            if is_global:
                self._texts[keys.EFFECTS].append(text)
            else:
                self._define(name, text, "", is_public=self._is_package)
            for key in (keys.TOP, keys.EFFECTS if is_global else name) if source else ():
                self._named[key].add(keys.imported(source, alias.name))
            for word in filter(None, f"{source}.{alias.name}".split(".")):
                self._texts[keys.import_of(word)] = [""]

    def _add_function(self, name: str, function: Function, owners: Iterable[str]) -> None:
        first = min(one.lineno for one in (function, *function.decorator_list))
        key, text = f"{name}()", "\n".join(self._lines[first - 1 : function.end_lineno])
        self.function_at[first] = key
        docstring = function.body[0] if effects.is_docstring(function.body[0]) else None
        code = self._without_comments(text, docstring)
        self._put(key, code, f"if 1:\n{text}" if function.col_offset else text)
        self._named[key].update(OWN + one for owner in owners for one in (owner, keys.whole(owner)))
        if docstring:
            self._add_docstring(docstring)
        # A call of a generator does not start its body, so being one counts as a part of the signature.
        function.body = [ast.Pass()] if "yield" in text else []

    def _without_comments(self, text: str, docstring: ast.stmt | None) -> str:
        """Only whole lines go, and none if one might be within a string. That is much faster than tokenizing."""
        words = "\n".join(self._lines[docstring.lineno - 1 : docstring.end_lineno]) if docstring else ""
        code = text.replace(words, "", 1)
        return text if _OVER_LINES.search(code) else f"{_WITHOUT_CODE.sub('', code)}\0{words}"

    def _add_docstring(self, statement: ast.stmt) -> None:
        constant: Any = statement.value  # type: ignore[attr-defined]
        self._put(keys.DOCSTRINGS, str(constant.value), "")
        self._put(keys.EXAMPLES, str(constant.value), constant)

    def _define(self, name: str, text: str, node: ast.AST | str, is_public: bool = True) -> None:
        """What a file merely imports is mentioned through that file, if at all."""
        self._put(name, text, node)
        for key in (keys.within(self._module, name), *[keys.anywhere(name)] * is_public):
            self._texts[key].append(text)
            self._named[key].add(OWN + name)

    def _put(self, key: str, text: str, node: ast.AST | str) -> None:
        self._texts[key].append(text)
        self._nodes[key] += filter(None, [node])

    def _names_bound_by(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node.name
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            for word in node.name.split("."):
                self._texts[keys.import_of(word)] = [""]
            yield self._finder.note_import(node, ".")
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._names_bound_by(child)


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


def _drop_annotations(function: Function) -> None:
    """They count as mentioned only if the function runs."""
    function.returns = None
    for argument in (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs):
        argument.annotation = None


def _digest(texts: Iterable[str]) -> str:
    return hashlib.sha256("\0".join(texts).encode(errors="backslashreplace")).hexdigest()[:12]
