"""The store of compiled kernels."""

import os
import shutil
from pathlib import Path

import pytest

from ci_lib.worker.patches import kernel_cache
from tests.support import missing


def command(folder, source="int a;", flag="-O3"):
    folder.mkdir(exist_ok=True)
    (folder / "a.cpp").write_text(source)
    return ["g++", f"{folder}/a.cpp", flag, "-o", f"{folder}/a.so"]


def test_a_key_has_all_but_the_folder(tmp_path):
    def key(gang, build="torch 1", **changes):
        return kernel_cache.key_of(command(tmp_path / gang, **changes), [str(tmp_path / gang)], build)

    assert key("1") == key("2")
    assert len({key("1"), key("1", source="int b;"), key("1", flag="-O0"), key("1", "torch 2")}) == 4


def test_only_a_whole_build_is_kept_and_a_gang_cannot_damage_it(tmp_path):
    entry, calls = str(tmp_path / "store" / ("0" * 64)), []

    def build(gang, is_killed=False):
        def compile(words):
            calls.append(gang)
            Path(words[-1]).write_text("half" if is_killed else "whole")
            assert not (tmp_path / gang / "a.so").exists()  # so a kill at this moment leaves none
            if is_killed:
                raise KeyboardInterrupt

        words = command(tmp_path / gang)
        kernel_cache.build(words, words[-1], entry, compile)
        return Path(words[-1])

    with pytest.raises(KeyboardInterrupt):
        build("1", is_killed=True)
    build("2").write_text("damaged")
    build("3").write_text("damaged")
    assert (build("4").read_text(), calls) == ("whole", ["1", "2"])


def test_the_longest_unused_go_first_and_other_files_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(kernel_cache, "MOST_BYTES", 10)
    (store := tmp_path / "store").mkdir()
    for age, name in enumerate(("notes.txt", "x" * 64, "a" * 64, "b" * 64)):
        (store / name).write_text("12345")
        os.utime(store / name, (age, age))
    words = command(tmp_path / "1")
    kernel_cache.build(
        words, words[-1], str(store / ("c" * 64)), lambda words: Path(words[-1]).write_text("12345")
    )
    assert sorted(name[0] for name in os.listdir(store)) == ["b", "c", "n", "x"]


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
