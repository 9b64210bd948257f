"""Seeded projects, and seeded edits of them.

A project has many packages, each with one test. The test asserts that the package's `probe()` returns what it
did at first, so any edit that changes its behaviour fails it. Most edits know nothing of what they hit.
"""

import ast
import json
import subprocess
import sys

# What a package may consist of: the source of core.py, other files, and an expression for `probe()`.
FEATURES = [
    ("LIMIT = 3\nDOUBLE = LIMIT * 2\nLIMIT += 1", {}, "globals()['DOU' + 'BLE']"),
    ("def inner(): return 1\ndef outer(step=2): return inner() + step", {}, "outer()"),
    ("def short(): return min(1, 2)", {}, "short()"),
    (
        "class Base:\n def size(self): return 1\nclass Net(Base):\n scale = 2\n def __init__(self): pass",
        {},
        "Net().size() * Net.scale",
    ),
    (
        "from . import plain\nfrom . import fused\nfrom .table import TABLE",
        {
            "table.py": "TABLE = {}\ndef register(function): TABLE['norm'] = function",
            "plain.py": "from .table import register\n@register\ndef norm(): return 1",
            "fused.py": "from .table import register\n@register\ndef norm(): return 2",
        },
        "TABLE['norm']()",
    ),
    (
        "import configparser\nconfig = configparser.ConfigParser()\nconfig.set('DEFAULT', 'bits', str(32))",
        {},
        "config.get('DEFAULT', 'bits')",
    ),
    ("from . import names", {"names.py": "A = 1\ndef b(): return 2"}, "sorted(vars(names))"),
    ("def told(width=1):\n 'Words.'\n return 2", {}, "told.__doc__, str(inspect.signature(told))"),
    ("def lazy():\n count = 1\n yield count", {}, "type(lazy()).__name__"),
    (
        "from . import quoted",
        {"quoted.py": "import warnings\ndef kernel(): return 1\ndef warn(): warnings.warn('old')"},
        "quoted.warn(), inspect.getsource(quoted.kernel)",
    ),
    (
        "import doctest\nfrom . import shown",
        {"shown.py": "N = 1\ndef f():\n '>>> f() + N\\n3'\n return 2"},
        "doctest.testmod(shown).failed",
    ),
    ("try:\n from . import extra\nexcept ImportError:\n extra = None", {}, "extra is None"),
    ("", {}, "(HERE / 'data/v1/a').read_text()"),
    ("", {}, "(HERE / 'data/current/a').resolve().read_text()"),
    ("", {}, "(HERE / 'data/current/../v2/a').read_text()"),
    ("", {}, "sorted(os.listdir(HERE / 'data/v1'))"),
    ("", {}, "(HERE / 'data/v1/added').exists(), (HERE / 'data/v2/a').stat().st_size"),
    ("", {}, "os.stat('a', dir_fd=os.open(HERE / 'data/v2', 0)).st_size"),
    ("", {}, "os.access(HERE / 'data/v1/a', os.X_OK)"),
    (
        "import tempfile\ndef linked():\n with tempfile.TemporaryDirectory() as folder:\n"
        "  os.symlink(HERE / 'data/current', folder + '/data')\n  return open(folder + '/data/a').read()",
        {},
        "linked()",
    ),
    ("", {}, "os.environ.get(__package__.upper())"),
    ("", {}, "[value for name, value in os.environ.items() if name.lower() == __package__]"),
]
PREAMBLE = "import inspect, os, pathlib\nHERE = pathlib.Path(__file__).parent"
# A package is imported only within its test, so that an edit of one package does not run the tests of all.
CHECK = "def check():\n    from {package} import core\n    assert repr(core.probe()) == {expected!r}\n"
WAYS_TO_RUN = [
    "def test_{package}(): check()",
    "from concurrent.futures import ThreadPoolExecutor as Pool\n"
    "def test_{package}(): Pool().submit(check).result()",
    *(
        "import multiprocessing\ndef test_{package}():\n"
        f"    child = multiprocessing.get_context('{method}').Process(target=check)\n"
        "    child.start(); child.join(); assert not child.exitcode"
        for method in ("fork", "spawn")
    ),
    "import subprocess, sys\nif __name__ == '__main__': check()\n"
    "def test_{package}(): subprocess.run([sys.executable, '-m', 'tests.test_{package}'], check=True)",
]
NEW_STATEMENTS = [
    "def min(*values): return 9",
    "def size(self): return 9",
    "def __init__(self): raise SystemError",
    "import missing_module",
    "from . import fused",
    "LIMIT = 9",
    "yield",
    "nonlocal nothing",
    "def unused(): return 9",
]
BROKEN_FIXTURE = "import pytest\n@pytest.fixture(autouse=True)\ndef broken(): raise SystemError\n"
# Each is a file, and the text that is added to it. They reach many tests at once.
SHARED_EDITS = [
    ("tests/conftest.py", BROKEN_FIXTURE),
    ("conftest.py", "def pytest_runtest_call(): raise SystemError"),
    ("test_plugin.py", BROKEN_FIXTURE),
    ("tests/test_added.py", "import inspect, os\nos.access = os.listdir = inspect.signature = None"),
    ("tests/test_p0.py", "import pathlib\npathlib.Path.read_text = lambda *_, **__: ''"),
    (
        "tests/test_a_writer.py",
        "import glob\ndef test_writer():\n    for file in glob.glob('p*/data/v?/a'): open(file, 'w').write('new')",
    ),
    ("options.txt", "--override-ini=usefixtures=absent"),
    ("pytest.ini", "usefixtures = absent"),
    (".pytest.ini", "[pytest]\npython_functions = check"),
]


def write_project(folder, random, size):
    """Every feature is in some package."""
    features = random.sample(FEATURES, len(FEATURES))
    packages = [f"p{number}" for number in range(size)]
    for number, package in enumerate(packages):
        chosen = features[number::size] or [random.choice(FEATURES)]
        probe = f"def probe(): return [{', '.join(f'({expression})' for _, _, expression in chosen)}]"
        files = {name: text for _, others, _ in chosen for name, text in others.items()}
        files["core.py"] = "\n".join([PREAMBLE, *(source for source, _, _ in chosen), probe])
        for name, text in {**files, "__init__.py": "", "data/v1/a": "1", "data/v2/a": "2"}.items():
            add(folder / package / name, ast.unparse(ast.parse(text)))
        (folder / package / "data/current").symlink_to("v1")
    code = (
        "import importlib, json, sys\n"
        "print(json.dumps([repr(importlib.import_module(f'{name}.core').probe()) for name in sys.argv[1:]]))"
    )
    results = json.loads(subprocess.check_output([sys.executable, "-Bc", code, *packages], cwd=folder))
    for package, expected in zip(packages, results):
        source = (CHECK + random.choice(WAYS_TO_RUN)).format(package=package, expected=expected)
        add(folder / f"tests/test_{package}.py", source)
    add(folder / "pytest.ini", "[pytest]\npythonpath = .\naddopts = @options.txt")
    add(folder / "options.txt", "--strict-markers")
    add(folder / "conftest.py", "pytest_plugins = ['test_plugin']")
    add(folder / "test_plugin.py", "")
    return packages


def add(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("a") as stream:
        stream.write(f"{text}\n")


def edit_package(package, random, env):
    """Makes one edit, to a file or to `env`, and describes it."""
    if random.random() < 0.65:
        return _edit_source(
            random.choice(sorted(set(package.glob("*.py")) - {package / "__init__.py"})), random
        )
    file = package / random.choice(["data/v1/a", "data/v2/a"])
    edits = {
        "another content of the same size": lambda: file.write_text("7\n"),
        "a longer content": lambda: add(file, "more"),
        "a file deleted": file.unlink,
        "a file added": lambda: add(package / "data/v1/added", ""),
        "a module added": lambda: add(package / "extra.py", ""),
        "other permissions": lambda: file.chmod(0o755),
        "a link changed": lambda: _link_anew(package / "data/current", "v2"),
        "a variable set": lambda: env.update({package.name.upper(): "set"}),
    }
    name = random.choice(sorted(edits))
    edits[name]()
    return name


def _link_anew(link, target):
    link.unlink()
    link.symlink_to(target)


def _edit_source(file, random):
    tree = ast.parse(file.read_text())
    body = random.choice([node.body for node in ast.walk(tree) if isinstance(getattr(node, "body", 0), list)])
    constants = [node for node in ast.walk(tree) if type(getattr(node, "value", None)) in (int, str)]
    kind, place = (
        random.choice(["constant", "constant", "add", "remove", "move"]),
        random.randrange(len(body)),
    )
    if kind == "constant" and constants:
        constant = random.choice(constants)
        constant.value += 1 if isinstance(constant.value, int) else "x"
    elif kind == "remove":
        body[place] = ast.Pass()
    elif kind == "move":
        body.insert(random.randrange(len(body)), body.pop(place))
    else:
        body.insert(random.randint(0, len(body)), ast.parse(random.choice(NEW_STATEMENTS)).body[0])
    file.write_text(f"{ast.unparse(tree)}\n")
    return f"{file.name} is now\n{file.read_text()}"
