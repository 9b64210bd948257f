"""Which changes to a library reach a test that has called its function `used`."""

import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_lib.decisions.selection import keys, usage
from ci_lib.decisions.selection.blobs import Blobs, Damaged
from ci_lib.decisions.selection.outline import Outline
from ci_lib.model.passes import Blob

WITH_INIT = "class C:\n    def __init__(self): pass\n    def other(self): pass\n"
USED = "def used():\n    return {}\n"


def is_affected(source, old, new):
    source = textwrap.dedent(source)
    assert old in source
    before, after = Outline(source, "lib"), Outline(source.replace(old, new), "lib")
    sources = usage.Sources()
    sources.add("lib.py", before)
    direct = [usage.use_of("lib.py", key) for key in ("used()", keys.EFFECTS, keys.REGISTRATIONS)]
    used = sources.further_uses(direct, set(), {"lib.py"}, [])
    changed = usage.changed_keys(before.digests, after.digests)
    return any(key in used or usage.use_of("lib.py", key) in used for key in changed)


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        (USED.format("1"), "1", "2"),
        ("A = 1\nB = A\n" + USED.format("B"), "A = 1", "A = 2"),
        ("A = 1\n" + USED.format("lib.A"), "A = 1", "A = 2"),
        ("A = 1\n" + USED.format("getattr(lib, 'A')"), "A = 1", "A = 2"),
        ("A = 1\n" + USED.format("getattr(lib, name)"), "A = 1", "A = 2"),
        ("A = 1\n" + USED.format("getattr(import_module(where), name)"), "A = 1", "A = 2"),
        ("A = 1\n" + USED.format("globals()[name]"), "A = 1", "A = 2"),
        ("A = 1\n" + USED.format("min(1, 2)"), "A = 1", "min = max"),
        ("from a import b\n" + USED.format("b"), "from a", "from c"),
        ("A = 1\n" + USED.format("1"), "A = 1", "from a import *"),
        ("A = 1\n" + USED.format("1"), "A = 1", "torch.manual_seed(1)"),
        ("A = 1\ntorch.manual_seed(A)\n" + USED.format("1"), "A = 1", "A = 2"),
        ("A = 1\n" + USED.format("1"), "A = 1", "os.environ['A'] = '1'"),
        ("A = 1\n" + USED.format("1"), "A = 1", "def pytest_configure(): pass"),
        ("class C:\n    a = 1\n" + USED.format("C()"), "a = 1", "def forward(self): pass"),
        ("class C:\n    a = 1\n" + USED.format("1"), "a = 1", "a = start()"),
        ("@register\nclass C:\n    a = 1\n" + USED.format("1"), "a = 1", "a = 2"),
        ("class C(B):\n    a = 1\n" + USED.format("B.__subclasses__()"), "a = 1", "a = 2"),
        ("def other(a):\n    pass\n" + USED.format("signature(other)"), "(a)", "(b)"),
        ("def other():\n    yield\n" + USED.format("other()"), "yield", "raise Error"),
        ("def other():\n    'Words.'\n" + USED.format("other.__doc__"), "Words", "More"),
        (
            "try:\n    import a\n    HAS = 1\nexcept Error:\n    HAS = 0\n" + USED.format("HAS"),
            "import a",
            "import b",
        ),
        (USED.format("1"), "return 1", "return ("),
        (USED.format("'''\n    # 1\n    '''"), "# 1", "# 2"),
        (USED.format("'''\n\n'''"), "\n\n", "\n"),
        (USED.format("'\\\n# 1\\\n'"), "# 1", "# 2"),
        ("def used():\n    '''\n    # 1\n    '''\n", "# 1", "# 2"),
        ("def used(a):\n    # type: (int) -> int\n    return a\n", "(int)", "(float)"),
        ("A = 1\ndef other():\n    '>>> from lib import A'\n" + USED.format("doctest"), "A = 1", "A = 2"),
        ("from a import b\n" + USED.format("patch('pkg.lib.b')"), "import b", "import c"),
        ("from a import b\n" + USED.format("patch.object(lib, 'b')"), "import b", "import c"),
        (WITH_INIT + USED.format("C.other"), "other(self)", "other(self, a)"),
        (WITH_INIT + USED.format("C"), "other", "__eq__"),
        (
            "class B(metaclass=M): pass\nclass C(B): pass\nclass D(C): a = 1\n" + USED.format("B"),
            "= 1",
            "= 2",
        ),
    ],
)
def test_it_reaches_the_test(source, old, new):
    assert is_affected(source, old, new)


@pytest.mark.parametrize(
    ("source", "old", "new"),
    [
        ("def other():\n    return 2\n" + USED.format("other"), "return 2", "return 3"),
        ("A = 1\n" + USED.format("1"), "A = 1", "A = 2\nlog = logging.getLogger(__name__)"),
        ("A = 1\n" + USED.format("1"), "A = 1", "# words\n\n@dataclass\nclass New:\n    a: int = field()"),
        ("from a import b\n" + USED.format("b"), "import b", "import b, c"),
        ("class C:\n    def f(self):\n        return 2\n" + USED.format("C()"), "return 2", "return 3"),
        (WITH_INIT + USED.format("isinstance(a, C)"), "other", "renamed"),
        ("from a import nn\n" + USED.format("torch.nn"), "import nn", "import other"),
        ("if __name__ == '__main__':\n    main(2)\n" + USED.format("1"), "2", "3"),
        ("def used():\n    '''Words.'''\n    # 1\n    return 0\n", "# 1", "# 2\n\n# 3"),
        ("def used(\n    # 1\n    a,\n):\n    return a\n", "    # 1\n", ""),
        ("A = 1\ndef used():\n    '>>> from pkg.lib import A'\n", "A = 1", "A = 2"),
    ],
)
def test_it_does_not(source, old, new):
    assert not is_affected(source, old, new)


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
