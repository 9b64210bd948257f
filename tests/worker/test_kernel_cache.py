"""The store of compiled kernels."""

import os
import shutil
import subprocess

import pytest

from ci_lib.worker.patches import kernel_cache
from tests.support import missing


class Builds:
    """Each build is a new gang's, with the real compiler."""

    def __init__(self, folder):
        self.folder, self.gangs, self.calls = folder, 0, 0
        self.compiler = shutil.which("gcc") or missing("gcc is not installed")
        self.header = folder / "a header.h"
        self.header.write_text("#define N 1")

    def run(self, source="int a = N;", flag="-O1", machine="one", is_killed=False):
        """Return the target, and whether the compiler was called."""
        self.gangs, calls = self.gangs + 1, self.calls
        (cache := self.folder / str(self.gangs)).mkdir()
        (cache / "a.c").write_text(f'#include "{self.header}"\n{source}')
        words = (self.compiler, f"{cache}/a.c", "-S", flag, "-o", f"{cache}/a.s")

        def compile(words):
            self.calls += 1
            subprocess.run(words, check=True)
            assert not (cache / "a.s").exists()  # so a kill at this moment leaves none
            if is_killed:
                raise KeyboardInterrupt

        store = kernel_cache.Store(f"{self.folder}/store", machine)
        kernel_cache.build(kernel_cache.Command(words, str(cache), (str(cache),)), store, compile)
        assert sorted(os.listdir(cache)) == ["a.c", "a.s"]
        return cache / "a.s", self.calls > calls


def test_a_kernel_is_built_again_after_any_change_and_only_then(tmp_path):
    builds = Builds(tmp_path)
    changes = [{}, {}, {"source": "int b;"}, {"flag": "-O0"}, {"machine": "two"}, {}]
    assert [builds.run(**change)[1] for change in changes] == [True, False, True, True, True, False]
    builds.header.write_text("#define N 77")
    target, was_built = builds.run()
    assert (was_built, "77" in target.read_text()) == (True, True)


def test_only_a_whole_build_is_kept_and_a_gang_cannot_damage_it(tmp_path):
    builds = Builds(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        builds.run(is_killed=True)
    target, was_built = builds.run()
    whole = target.read_text()
    target.write_text("damaged")
    builds.run()[0].write_text("damaged")
    assert (was_built, builds.run()[0].read_text(), builds.calls) == (True, whole, 2)


def test_the_longest_unused_go_first_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MOST_BYTES", 150_000)
    (store := tmp_path / "store").mkdir()
    names = ("notes.txt", "a" * 64, "ci-lib-kernel-old", "ci-lib-kernel-new")
    for age, name in enumerate(names):
        (store / name).write_bytes(bytes(100_000))
        os.utime(store / name, (age, age))
    Builds(tmp_path).run()
    assert [name for name in names if not (store / name).exists()] == ["ci-lib-kernel-old"]


COMPILES = """
    import torch
    from torch._dynamo.utils import counters

    def test_compiles(monkeypatch, tmp_path):
        import os
        if "OWN_CACHE" in os.environ:
            monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
        x = torch.arange(8.0)
        assert torch.equal(torch.compile(lambda x: x * 2 + 1)(x), x * 2 + 1)
        assert counters["inductor"]["fxgraph_cache_hit"] == 0
"""


@pytest.mark.exhaustive
def test_a_second_run_builds_nothing_unless_it_asks_for_its_own_cache(project):
    real = shutil.which("g++") or missing("g++ is not installed")
    log = project.scratch / "builds"
    script = f'#!/bin/sh\ncase " $* " in *" -shared "*) echo >> {log};; esac\nexec {real} "$@"\n'
    project.write("bin/g++", script).chmod(0o755)
    project.env.update(CXX=f"{project.folder}/bin/g++", CI_LIB_KERNELS=f"{project.scratch}/kernels")
    project.write("test_a.py", COMPILES)

    def builds(**env):
        log.write_text("")
        assert project.run("test", "test_a.py", env=env).code == 0
        return len(log.read_text())

    assert [builds() > 0, builds(), builds(OWN_CACHE="1") > 0] == [True, 0, True]
