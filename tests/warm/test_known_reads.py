"""Each read that we let forks share is checked against the library that is installed."""

import json
import os
import subprocess
import sys

import pytest

from ci_lib.warm import known_reads
from tests.warm.test_sharing import SLOW

# It prints every number and text that the package's modules hold, each by the path that leads to it.
STATE = """
import gc, importlib, json, os, re, sys, types
module = importlib.import_module(sys.argv[1])
package, state, seen = sys.argv[1].partition(".")[0], {}, set()
pending = [(name, sys.modules[name]) for name in sorted(sys.modules) if name.partition(".")[0] == package]
for path, thing in pending:
    if type(thing) in (int, float, str, bytes):
        state[path] = re.sub("0x[0-9a-f]+", "", repr(thing))
    elif id(thing) not in seen:
        seen.add(id(thing))
        kind = type(thing)
        owner = thing.__module__ if kind is types.FunctionType or issubclass(kind, type) else kind.__module__
        parts = {}
        if issubclass(kind, dict):
            items = enumerate(dict.items(thing))
            parts = {key if type(key) is str else number: value for number, (key, value) in items}
        elif kind in (list, tuple):
            parts = dict(enumerate(thing))
        elif kind.__module__ == "functools":
            parts = {"func": getattr(thing, "func", None), **getattr(thing, "keywords", {})}
        elif str(owner).startswith(package) or (kind is types.ModuleType and thing.__name__.startswith(package)):
            parts = {**getattr(thing, "__dict__", {}), "__builtins__": None}
            if kind is types.FunctionType:
                parts["__defaults__"] = thing.__defaults__
                parts["__closure__"] = [gc.get_referents(cell) for cell in thing.__closure__ or ()]
        pending += [(f"{path}.{key}", value) for key, value in parts.items()]
print(json.dumps(state))
"""
# By module that is imported: parts of the paths at which two interpreters may differ.
MAY_DIFFER = {
    "psutil": ("_last_cpu_times", "_last_per_cpu_times"),  # from /proc/stat, and not from the id
    "fsspec.implementations.local": ("._pid",),
    "filelock": ("._FORK_STATE.pid", "._FORK_STATE.process_identity"),
    "joblib": ("._multiprocessing_helpers.name",),
    "tqdm": (),
    "hypothesis": ("._imported_at",),
    "scipy.stats": (".__doc__",),
    "sympy": ("._base_dummy_index",),
}


def state_after_import(module, **env):
    command = [sys.executable, "-c", STATE, module]
    return json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONHASHSEED": "0", **env}))


def test_every_library_of_the_table_is_checked():
    modules = [
        *(module for module, _ in (*known_reads.FUNCTIONS, *known_reads.GENERATORS)),
        *known_reads.VARIABLE_PREFIXES,
        known_reads.DRAWING_MODULE,
    ]
    assert {module.partition(".")[0] for module in modules} == {name.partition(".")[0] for name in MAY_DIFFER}


@pytest.mark.slow
@pytest.mark.parametrize("module", MAY_DIFFER)
def test_an_import_keeps_nothing_else_of_its_process(module):
    first, second = state_after_import(module, RANK="0"), state_after_import(module, RANK="1", OTHER="x")
    differing = {path for path, _ in first.items() ^ second.items()}
    assert len(first) > 100
    assert [path for path in differing if not any(part in path for part in MAY_DIFFER[module])] == []


@pytest.mark.parametrize(("module", "name"), [("fsspec.config", "FSSPEC_ANY"), ("tqdm.utils", "TQDM_NCOLS")])
def test_an_import_does_keep_the_variables_with_its_prefix(module, name):
    assert name.startswith(known_reads.VARIABLE_PREFIXES[module])
    assert state_after_import(module) != state_after_import(module, **{name: "77"})


def test_fsspec_drops_its_cache_in_a_fork():
    code = """if True:
        import fsspec, os
        inherited = fsspec.filesystem("file")
        if os.fork() == 0:
            print(fsspec.filesystem("file") is inherited, type(inherited)._pid == os.getpid())
        else:
            os.wait()
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False True\n"


@pytest.mark.parametrize(
    ("line", "is_shared"),
    [("LOCK = lambda: Lock('lock')", True), ("LOCK = lambda lock=Lock('lock'): lock", False)],
    ids=["subclass", "instance"],
)
def test_children_lock_each_other_out_with_filelock(project, line, is_shared):
    """A lock belongs to the process that has made it, and filelock refuses one that a fork has inherited."""
    project.write("slow.py", f"import filelock\nclass Lock(filelock.FileLock): pass\n{line}\n{SLOW}")
    tests = """
        import subprocess, sys
        HOLD = "import slow; lock = slow.LOCK(); lock.acquire(timeout=0); print(flush=True); input()"
        def start():
            return subprocess.Popen([sys.executable, "-c", HOLD], stdin=-1, stdout=-1, stderr=-1)
        def test_a():
            holder = start()
            assert holder.stdout.readline() == b"\\n"
            assert b"Timeout" in start().communicate(b"\\n")[1]
            holder.communicate(b"\\n")
            assert start().communicate(b"\\n") == (b"\\n", b"")
    """
    project.write("test_a.py", tests)
    ran = project.run("test", "test_a.py")
    assert (ran.code, "reads the process's id" not in ran.output) == (0, is_shared), ran.output


@pytest.mark.slow
def test_children_of_a_parent_with_torch_read_and_draw_for_themselves(project):
    """torch imports tqdm, and its compiler imports sympy."""
    program = """
        import torch._dynamo, sympy, tqdm
        print(tqdm.tqdm(total=1).ncols, sympy.Dummy().dummy_index)
    """
    tests = """
        import os, subprocess, sys
        def run(**env):
            return subprocess.check_output([sys.executable, "program.py"], env={**os.environ, **env}).split()
        def test_a():
            assert len({run()[1] for _ in range(3)}) == 3
            assert run(TQDM_NCOLS="77")[0] == b"77"
    """
    project.write("program.py", program)
    project.write("test_a.py", tests)
    assert project.run("test", "test_a.py", env={"PYTHONHASHSEED": "1"}).code == 0
