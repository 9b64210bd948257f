"""A run leaves the project as pytest does, and `world.workdir` is never a part of it."""

import os
import random
import shutil
import subprocess
import sys

import pytest

QUICK, MANY = 6, 200
NAMES = ["data", "data/a.bin", "data/inner", "notes.txt", "out", "out/model", "kernel_meta", "run 1.log"]
IN_PYTHON = {
    "write": "pathlib.Path({a!r}).write_text({text!r})",
    "append": "open({a!r}, 'a').write({text!r})",
    "mkdir": "os.makedirs({a!r})",
    "rename": "os.rename({a!r}, {b!r})",
    "unlink": "os.unlink({a!r})",
    "rmtree": "shutil.rmtree({a!r})",
    "link": "os.symlink({a!r}, {b!r})",
    "copy": "shutil.copy({a!r}, {b!r})",
    "chmod": "os.chmod({a!r}, 0o750)",
    "away and back": "shutil.move(shutil.move({a!r}, tmp_path / {text!r}), {b!r})",
}
IN_A_SHELL = {
    "write": "echo {text} > '{a}'",
    "mkdir": "mkdir -p '{a}'",
    "rename": "mv '{a}' '{b}'",
    "remove": "rm -rf '{a}'",
    "copy": "cp -r '{a}' '{b}'",
    "away and back": """d=$(mktemp -d); mv '{a}' "$d/x" && mv "$d/x" '{b}'; rm -rf "$d" """,
}
NOT_THE_TESTS = ("ci-results", "__pycache__", ".pytest_cache")


def statement(dice):
    values = {"a": dice.choice(NAMES), "b": dice.choice(NAMES), "text": f"t{dice.randrange(10**6)}"}
    if dice.random() < 0.5:
        return dice.choice(list(IN_PYTHON.values())).format(**values)
    return f"subprocess.run({dice.choice(list(IN_A_SHELL.values())).format(**values)!r}, shell=True)"


def generate(project, seed):
    dice = random.Random(seed)
    for name in ("data/a.bin", "data/inner/b.bin", "notes.txt"):
        project.write(name, name)
    for file in range(dice.randint(2, 4)):
        lines = ["import contextlib, os, pathlib, shutil, subprocess"]
        for test in range(dice.randint(1, 3)):
            lines.append(f"def test_{file}_{test}(tmp_path):")
            for _ in range(dice.randint(2, 6)):
                lines.append(f"    with contextlib.suppress(OSError): {statement(dice)}")
            lines.append(f"    assert os.path.lexists({dice.choice(NAMES)!r})")
        project.write(f"test_{file}.py", "\n".join(lines))


def tree(folder):
    found = {}
    for parent, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name not in NOT_THE_TESTS]
        for path in (folder / parent / name for name in (*folders, *files)):
            content = os.readlink(path) if path.is_symlink() else path.is_dir() or path.read_text()
            found[path.relative_to(folder)] = content, path.lstat().st_mode
    return found


@pytest.mark.parametrize(
    "seed",
    [*range(QUICK), *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(QUICK, MANY))],
)
def test_the_tree_is_the_one_that_pytest_leaves(project, seed):
    project.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    generate(project, seed)
    before = tree(project.folder)
    theirs = project.run_pytest(".").outcomes, tree(project.folder)
    assert theirs[1] != before
    shutil.rmtree(project.folder)
    generate(project, seed)
    assert (project.run("test", ".").outcomes, tree(project.folder)) == theirs


USES_WORKDIR = """
    import os, pathlib, shutil, pytest, torch.distributed as dist

    @pytest.mark.ranks(2)
    @pytest.mark.parametrize("name", ["first", "removes", "last"])
    def test_a(world, name):
        assert os.listdir(world.workdir) == []
        assert not world.workdir.resolve().is_relative_to(pathlib.Path.cwd())
        dist.barrier()
        (world.workdir / f"{name}{world.rank}").touch()
        dist.barrier()
        assert sorted(os.listdir(world.workdir)) == [f"{name}0", f"{name}1"]
        dist.barrier()
        if name == "removes" and world.rank == 0:
            shutil.rmtree(world.workdir)
"""
PYTEST = [sys.executable, "-m", "pytest", "--basetemp=../base"]
LAUNCHER = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone"]


@pytest.mark.parametrize(
    "command",
    [
        pytest.param([sys.executable, "-m", "ci_lib", "test", ".", "--reuse"], id="reused"),
        pytest.param([sys.executable, "-m", "ci_lib", "test", "."], id="fresh", marks=pytest.mark.slow),
        pytest.param(PYTEST, id="pytest", marks=pytest.mark.slow),
        pytest.param(
            [*LAUNCHER, "--local-addr=127.0.0.1", "-m", "pytest"], id="torchrun", marks=pytest.mark.slow
        ),
    ],
)
def test_workdir_is_new_and_shared_and_kept(project, command):
    project.write("test_a.py", USES_WORKDIR)
    subprocess.run(command, cwd=project.folder, env=project.env, check=True)
    kept = {path.name for path in project.folder.parent.glob("**/files/*/*")}
    assert kept == {"first0", "first1", "last0", "last1"}
