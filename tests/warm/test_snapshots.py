"""One snapshot serves all the children that begin alike, in whichever test file, and no child can tell."""

import pytest

from tests.warm.test_sharing import COUNTED, SLOW, imports_of, write_tests

pytestmark = pytest.mark.slow

# A test's first child has the second hash seed, whose warm parents pass from file to file.
FILE = """
    import heavy, os
    def child(): return heavy.report()
    def test_{name}(monkeypatch):
        {before}
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("spawn").Process(target=heavy.send, args=(child, theirs))
        process.start()
        process.join()
        assert (process.exitcode, ours.poll() and ours.recv()) == (0, {expected})
"""


def write_files(project, body, *files):
    """Each file is a statement of its test, and what its child must then report."""
    send = "def send(function, pipe): pipe.send(function())"
    project.write("heavy.py", f"{SLOW}{COUNTED.format('heavy')}{body}\n{send}")
    for name, (before, expected) in zip("abcd", files):
        write_tests(project, FILE.format(name=name, before=before, expected=expected), f"test_{name}.py")


def imports_by_children(project, *flags):
    """The first session imports the library once, and so does each file's own."""
    ran = project.run("test", ".", *flags)
    assert ran.code == 0, ran.output
    assert "leak" not in ran.output
    assert not project.processes()
    return imports_of(project, "heavy") - 1 - len(ran.outcomes)


def test_files_share_a_snapshot_whose_children_are_in_their_own_gang(project):
    body = """
os.environ["SET_BY_LIBRARY"] = "yes"
def report():
    from ci_lib.linux import gang_env
    return gang_env.gang(), os.environ["CI_LIB_GANG"], os.environ["SET_BY_LIBRARY"], os.getenv("OF_FILE")
"""
    gang = "os.environ['CI_LIB_GANG']"
    write_files(
        project,
        body,
        ("monkeypatch.setenv('OF_FILE', 'a')", f"({gang}, {gang}, 'yes', 'a')"),
        ("monkeypatch.setenv('SET_BY_LIBRARY', 'no')", f"({gang}, {gang}, 'yes', None)"),
        ("monkeypatch.setenv('OF_FILE', 'c')", f"({gang}, {gang}, 'yes', 'c')"),
    )
    assert imports_by_children(project) == 1


@pytest.mark.parametrize(
    ("read", "change"),
    [
        ("os.getenv('MODE', 'old')", "monkeypatch.setenv('MODE', 'new')"),
        ("open('mode').read()", "open('mode', 'w').write('new')"),
    ],
    ids=["variable", "file"],
)
def test_a_file_that_changes_what_the_import_read_gets_another_snapshot(project, read, change):
    project.write("mode", "old")
    write_files(
        project, f"MODE = {read}\ndef report(): return MODE", ("", "'old'"), ("", "'old'"), (change, "'new'")
    )
    assert imports_by_children(project) == 2


def test_an_import_that_reads_a_variable_of_its_gang_is_not_shared_with_the_next(project):
    variable = "os.environ['TORCHINDUCTOR_CACHE_DIR']"
    write_files(project, f"FOLDER = {variable}\ndef report(): return FOLDER", *[("", variable)] * 2)
    assert imports_by_children(project) == 2


def test_selection_sees_what_a_snapshot_of_an_earlier_file_has_read(project):
    project.write("number", "1")
    body = """
import multiprocessing
if hasattr(multiprocessing.current_process(), "_inheriting"):  # so only the children depend on the file
    NUMBER = int(open("number").read())
def report(): return NUMBER
"""
    write_files(project, body, *[("", "1")] * 3)
    assert imports_by_children(project, "--affected") == 1
    assert list(project.run("test", ".", "--affected").outcomes.values()) == ["skipped"] * 3
    project.write("number", "2")
    assert list(project.run("test", ".", "--affected").outcomes.values()) == ["failure"] * 3


def test_targets_share_the_imports_that_they_begin_with(project):
    for name in ("package/__init__", "package/one", "package/two"):
        counted = COUNTED.format(name.removeprefix("package/"))
        project.write(f"{name}.py", f"{SLOW}{counted}print(__name__)\ndef run(): print('runs')")
    tests = """
        from package import one, two
        @pytest.mark.parametrize("module", [one, two, one, two])
        def test_a(module, capfd):
            child = multiprocessing.get_context("spawn").Process(target=module.run)
            child.start()
            child.join()
            assert capfd.readouterr().out.split() == ["package", module.__name__, "runs"]
    """
    write_tests(project, tests)
    assert project.run("test", "test_a.py").code == 0
    assert [imports_of(project, name) - 1 for name in ("__init__", "one", "two")] == [1, 1, 1]


def test_a_quick_part_of_torch_that_children_import_later_costs_no_new_snapshot(project):
    project.write("heavy.py", SLOW + COUNTED.format("heavy"))
    tests = """
        import heavy
        def child(): import numpy.f2py
        @pytest.mark.parametrize("turn", range(2))
        def test_a(turn): in_child(child)
    """
    write_tests(project, tests)
    assert project.run("test", "test_a.py").code == 0
    assert imports_of(project, "heavy") == 1 + 1
