"""Which changes to a file reach a test that has called its function `used`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.model.passes import Blob
from ci_lib.selection.blobs import Blobs, Damaged
from ci_lib.selection.outline import TOP, Outline

USED = "def used():\n    return 1\n"
OTHER = "def other(a):\n    return 2\n"


def is_affected(source, old, new):
    assert old in source
    before, after = Outline(source.encode()), Outline(source.replace(old, new).encode())
    return any(before.digest(part) != after.digest(part) for part in (TOP, "used"))


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (USED, "1", "2"),
        (USED, "return 1", "return ("),
        (USED, "def", "import a\ndef"),
        (USED, "def", "def added(): pass\ndef"),
        ("A = 1\n", "1", "1.0"),
        ("import a\nimport b\n", "a\nimport b", "b\nimport a"),
        ("config.set('a')\n", "'a'", "'b'"),
        ("class C:\n    a = 1\n", "a = 1", "a = 1\n    def forward(self): pass"),
        ("f = lambda: 1\n", "1", "2"),
        ("#!/bin/python\n", "python", "pithon"),
        (OTHER, "(a)", "(a=1)"),
        (OTHER, "(a)", "(a: int)"),
        (OTHER, "def", "@register\ndef"),
        (OTHER, "def", "async def"),
        (OTHER, "return 2", "yield 2"),
        (OTHER, "return 2", "await 2"),
        (OTHER, "return 2", "'Words.'"),
        (f"if A:\n    def used(): return 3\nelse:\n    def used(): return 4\n{OTHER}", "3", "5"),
        ("def used():\n    def inner(): return 1\n", "1", "2"),
        ("def used():\n    return '''\n    # 1\n    '''\n", "# 1", "# 2"),
        ("def broken(:\n    return 1\n", "1", "2"),
    ],
)
def test_it_reaches_the_test(source, old, new):
    assert is_affected(source, old, new)


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (OTHER + USED, "return 2", "import a\n    return a.b(lambda: (yield))"),
        ("class C:\n    def used(self):\n        return 2\n" + USED, "return 2", "return 3"),
        ("def other():\n    'Words.'\n    return 2\n", "2", "3"),
        (USED, "def", "# words\n\ndef"),
        (USED, "return 1", "# words\n\n    return (1)  # more"),
    ],
)
def test_it_does_not(source, old, new):
    assert not is_affected(source, old, new)


def test_a_function_is_found_by_the_line_that_its_code_names():
    source = "class C:\n    @staticmethod\n    @(lambda f: f)\n    def f(): pass\n"
    names = {}
    exec(source, names)
    assert Outline(source.encode()).function_at == {names["C"].f.__code__.co_firstlineno: "C.f"}


@given(st.dictionaries(st.text(), st.text()), st.integers(0, 1000), st.characters(codec="ascii"))
def test_a_damaged_blob_is_never_read_as_another(table, place, character):
    blobs = Blobs({})
    name = blobs.put(table)
    content = blobs.take_new()[name].content
    assert Blobs({name: Blob(content)}).get(name) == table
    place %= len(content)
    try:
        read = Blobs({name: Blob(content[:place] + character + content[place + 1 :])}).get(name)
    except Damaged:
        read = table
    assert read == table
