"""Small random pytest suites: layouts, conftests, hooks, markers, fixtures and options."""

import random
from dataclasses import dataclass

BODIES = {
    "pass": "pass",
    "fail": "assert 1 == 2",
    "raise": "raise KeyError(1)",
    "skip": "pytest.skip('later')",
    "xfail": "pytest.xfail('known')",
    "warn": "warnings.warn('old', DeprecationWarning)",
    "option": "assert request.config.getoption('--level') == '2'",
    "helper": "import helper; assert helper.SIZE == 8",
    "walk": "assert len(list(pathlib.Path().glob('**/*.json.txt'))) == 1",
    "place": "assert pathlib.Path(__file__).is_relative_to(pathlib.Path.cwd())",
    "variable": "assert os.environ['WORLD_SIZE'] == '3'",
    "output": "print('x'); assert request.getfixturevalue('capsys').readouterr().out == 'x\\n'",
    "temporary": "assert not os.listdir(request.getfixturevalue('tmp_path'))",
    "in order": "ORDER.append(1); assert len(ORDER) % 2",
    "child": "assert __import__('subprocess').call([sys.executable, '-c', 'import json']) == 0",
}
# These depend on other files' tests, so only one session gives pytest's verdicts.
SPANNING_BODIES = {
    "shared": "names = request.getfixturevalue('registry'); names.append(1); assert len(names) < 3"
}
MARKERS = (
    "skip(reason='no')",
    "skipif(sys.platform == 'linux', reason='no')",
    "skipif('False', reason='never')",
    "xfail",
    "xfail(strict=True)",
    "xfail(raises=KeyError)",
    "xfail(run=False)",
    "parametrize('value', [1, 'é', None])",
    "parametrize('value', [])",
    "parametrize('value', [0, pytest.param(1, marks=pytest.mark.xfail)])",
    "usefixtures('per_module')",
    "usefixtures('broken_setup')",
    "usefixtures('broken_teardown')",
    "usefixtures('absent')",
    "usefixtures('each_size')",
    "filterwarnings('error')",
    "slow",
    "requires('json', reason='ours')",
    "requires(gpu=True)",
    "timeout(0)",
    "timeout(timeout=600)",
)
FIXTURES = """
import pytest
@pytest.fixture(scope="module")
def per_module(): yield
@pytest.fixture
def broken_setup(): raise OSError
@pytest.fixture
def broken_teardown():
    yield
    raise OSError
@pytest.fixture(scope="session", params=[1, 2])
def each_size(request): return request.param
@pytest.fixture(scope="session")
def registry(): return []
def pytest_addoption(parser): parser.addoption("--level", default="1")
"""
HOOKS = (
    "def pytest_collection_modifyitems(items): items.reverse()",
    "def pytest_collection_modifyitems(items): items[:] = items[::2]",
    "def pytest_collection_modifyitems(items): items.sort(key=lambda item: item.name[-1])",
    "def pytest_collection_modifyitems(items):\n    for item in items[1::3]: item.add_marker(pytest.mark.skip)",
    "def pytest_ignore_collect(collection_path): return collection_path.name.endswith('1.py') or None",
    "collect_ignore_glob = ['*2.py']",
    "def pytest_runtest_setup(item):\n    if 'slow' in item.keywords: pytest.skip('slow')",
    "def pytest_generate_tests(metafunc):\n"
    "    if 'extra' in metafunc.fixturenames: metafunc.parametrize('extra', 'ab')",
    "def pytest_configure(config): __import__('os').environ['FROM_HOOK'] = '1'",
    "def pytest_sessionfinish(session):\n"
    "    if session.config.pluginmanager.get_plugin('terminalreporter').stats.get('skipped'): session.exitstatus = 1",
    "@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtest_makereport(item, call):\n"
    "    report = (yield).get_result()\n"
    "    if call.when == 'call' and item.name.endswith('2') and report.failed: report.outcome = 'passed'",
    "@pytest.fixture(autouse=True)\ndef everywhere(monkeypatch): monkeypatch.setenv('WORLD_SIZE', '4')",
    "__import__('threading').Thread(target=__import__('time').sleep, args=[600], daemon=True).start()",
)
OPTIONS = (
    ["--level=2"],
    ["-k", "not 1"],
    ["-m", "not slow"],
    ["-W", "error::DeprecationWarning"],
    ["--runxfail"],
    ["--doctest-modules"],
    ["--strict-markers"],
    ["-o", "xfail_strict=true"],
    ["-p", "no:cacheprovider"],
    ["--import-mode=importlib"],
)
UNITTEST = (
    "class Case{number}(unittest.TestCase):\n"
    "    @classmethod\n    def setUpClass(cls): {setup}\n"
    "    def test_a(self): {body}\n"
    "    @unittest.expectedFailure\n    def test_b(self): {other}\n"
)


@dataclass(frozen=True)
class Suite:
    files: dict
    paths: list
    options: list
    spans_files: bool


def generate(seed):
    draw = random.Random(seed)
    spans_files = draw.random() < 0.3
    folders = draw.choice(
        [["."], ["tests"], ["tests", "tests/unit"], ["a", "b"], ["tests/x", "tests/y", "z"]]
    )
    files = {
        "pytest.ini": "[pytest]\nmarkers =\n  slow\n  requires\n  timeout\n",
        "conftest.py": FIXTURES + "\n".join(draw.sample(HOOKS, draw.randint(0, 2))),
        "data/one.json.txt": "",
        f"{folders[0]}/helper.py": 'SIZE = 8\ndef double():\n    """\n    >>> 2 * SIZE\n    16\n    """',
    }
    is_packaged = draw.random() < 0.3
    for folder in folders:
        if is_packaged and folder != ".":
            files[f"{folder}/__init__.py"] = ""
        if folder != "." and draw.random() < 0.4 and (is_packaged or len(folders) == 1):
            files[f"{folder}/conftest.py"] = f"import pytest\n{draw.choice(HOOKS)}"
    bodies = [*BODIES.values(), *(SPANNING_BODIES.values() if spans_files else ()), *["pass"] * 12]
    tests = [f"{draw.choice(folders)}/test_{number}.py" for number in range(draw.randint(1, 4))]
    files.update({path: _test_file(draw, bodies) for path in tests})
    roots = sorted({path.partition("/")[0] for path in tests})
    paths = draw.choice([["."], roots, draw.sample(tests, len(tests))])
    return Suite(
        files, paths, [word for one in draw.sample(OPTIONS, draw.randint(0, 2)) for word in one], spans_files
    )


def _test_file(draw, bodies):
    lines = ["import os, pathlib, sys, unittest, warnings, pytest", "ORDER = []"]
    lines += draw.choices(
        ["", "pytest.importorskip('absent_module')", "import absent_module", "pytestmark = pytest.mark.slow"],
        [20, 1, 1, 2],
    )
    for number in range(draw.randint(0, 5)):
        if draw.random() < 0.15:
            setup = draw.choice(["pass", "pass", "raise OSError", "raise unittest.SkipTest('no')"])
            body, other = draw.choices(["pass", "self.fail()", "self.skipTest('no')"], k=2)
            lines.append(UNITTEST.format(number=number, setup=setup, body=body, other=other))
            continue
        markers = {
            marker.partition("(")[0]: marker for marker in draw.sample(MARKERS, draw.choice([0, 0, 1, 2]))
        }
        arguments = ["request", *(["value"] if "parametrize" in markers else [])]
        arguments += ["extra"] if draw.random() < 0.05 else []
        is_method = draw.random() < 0.2
        test = [f"@pytest.mark.{marker}" for marker in markers.values()]
        test.append(
            f"def test_{number}({', '.join(['self'] * is_method + arguments)}): {draw.choice(bodies)}"
        )
        lines += [f"class Test{number}:", *(f"    {line}" for line in test)] if is_method else test
    return "\n".join(lines) + "\n"
