"""What importing the user's code can do to a run."""

import pytest

SUM = """
    @pytest.mark.ranks(2)
    def test_{name}(world):
        tensor = torch.ones(100_000)
        torch.distributed.all_reduce(tensor)
        assert (tensor + tensor).sum() == 400_000
        assert {check}
"""
HAZARDS = {
    "openmp": ("torch.set_num_threads(2); torch.ones(1_000_000).sum()", "True", "started threads"),
    "rank": ("RANK = os.environ.get('RANK')", "RANK == str(world.rank)", "read RANK"),
    "reader": ("file = open(__file__)", "file.read(6) == 'import'", "left a file or socket open"),
    "writer": ("open('made', 'w').close()", "os.path.exists('made')", ""),
    "process": ("helper = subprocess.Popen(['true'])", "helper.wait() == 0", "started a process"),
    "variable": ("", "not torch.jit._state._enabled", ""),
    "seeded": ("torch.manual_seed(5)", "torch.initial_seed() == 5", ""),
}


@pytest.mark.slow
def test_imports_that_make_forking_unsafe_still_work(project):
    for name, (line, check, _) in HAZARDS.items():
        early = "os.environ['PYTORCH_JIT'] = '0'" if name == "variable" else ""
        head = f"import os, subprocess, pytest\n{early}\nimport torch\n{line}\n"
        project.write(f"test_{name}.py", head + SUM.format(name=name, check=check).replace("\n    ", "\n"))
    ran = project.run("test", ".")
    assert ran.outcomes == {f"test_{name}": "passed" for name in HAZARDS}
    for name, (_, _, why) in HAZARDS.items():
        assert (f"imports test_{name}.py itself, which is slower: the import {why}" in ran.output) == bool(
            why
        )


def test_a_bad_file_costs_only_its_own_tests(project):
    project.write("test_a_crash.py", "import ctypes\nctypes.string_at(0)")
    project.write("test_b_exit.py", "import os\nos._exit(0)")
    project.write("test_c_syntax.py", "def test_(:")
    project.write("test_d_skip.py", "import pytest\npytest.importorskip('absent_module')")
    project.write("test_e_sys_exit.py", "raise SystemExit(0)")
    project.write("test_fine.py", "def test_fine(): pass")
    project.write("broken/conftest.py", "raise KeyError('in a conftest')")
    project.write("broken/test_below.py", "def test_below(): pass")
    ran = project.run("test", ".")
    assert ran.code == 1
    assert ran.outcomes == {
        **dict.fromkeys(
            ["test_a_crash", "test_b_exit", "test_c_syntax", "test_e_sys_exit", "broken"], "error"
        ),
        "test_d_skip": "skipped",
        "test_fine": "passed",
    }
    assert "SIGSEGV" in ran.cases["test_a_crash"].message
    assert "in a conftest" in ran.cases["broken"].text


def test_naming_a_bad_file_or_its_test_costs_no_other_file(project):
    project.write("test_raises.py", "import absent_module")
    project.write("test_crashes.py", "import os\nos.abort()")
    project.write("test_exits.py", "import os\nos._exit(3)")
    project.write("test_skips.py", "import pytest\npytest.importorskip('absent_module')")
    project.write("test_fine.py", "def test_fine(): pass\ndef test_unnamed(): pass")
    named = [
        "test_raises.py::T::test_x",
        "test_crashes.py::test_x",
        "test_exits.py",
        "test_skips.py::test_x[1]",
    ]
    assert project.run("test", *named, "test_fine.py::test_fine").outcomes == {
        **dict.fromkeys(["test_raises", "test_crashes", "test_exits"], "error"),
        "test_skips": "skipped",
        "test_fine": "passed",
    }
    assert project.run("test", named[-1], "test_fine.py::test_absent").code == 2


@pytest.mark.slow
def test_an_import_that_hangs_has_a_deadline(project):
    project.write("test_hang.py", "import threading\ndef sit(): threading.Event().wait()\nsit()")
    project.write("test_ok.py", "def test_ok(): pass")
    ran = project.run("test", ".", "--timeout", "20")
    assert ran.outcomes == {"test_hang": "error", "test_ok": "passed"}
    assert "in sit" in ran.cases["test_hang"].text


def test_files_that_clash_on_import_run_apart(project):
    for name in ("one", "two"):
        project.write(f"{name}/test_same.py", f"def test_{name}(): pass")
    assert project.run("test", ".").outcomes == {"test_one": "passed", "test_two": "passed"}


def test_broken_conftest_is_a_failure_and_is_in_the_report(project):
    project.write("conftest.py", "import absent_module")
    project.write("test_a.py", "def test_a(): pass")
    ran = project.run("test", "test_a.py")
    assert ran.code == 1
    assert "absent_module" in ran.cases["(collection)"].message


def test_ids_that_change_from_process_to_process_beside_ones_that_do_not(project):
    project.write(
        "test_a.py",
        """
        import os, pytest
        VALUES = [f"first{os.getpid()}", "steady", f"last{os.getpid()}"]
        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("value", VALUES)
        def test_marked(value): assert not value.startswith("last")
        @pytest.mark.parametrize("value", VALUES)
        def test_plain(value): assert not value.startswith("last")
        """,
    )
    assert list(project.run("test", ".").outcomes.values()) == ["passed", "passed", "failure"] * 2


def test_ranks_that_collect_different_tests_show_the_difference(project):
    project.write(
        "test_a.py",
        """
        import os
        def test_both(): pass
        if os.environ["RANK"] == "1":
            def test_extra(): pass
        """,
    )
    project.write("test_b.py", "def test_same(): pass")
    project.write(
        "test_c.py",
        """
        import os, pytest
        if os.environ["RANK"] == "1": pytest.skip("not here", allow_module_level=True)
        def test_hidden(): assert False
        """,
    )
    ran = project.run("test", ".", "--launch", "torchrun")
    assert (ran.code, ran.outcomes) == (1, {"test_a": "error", "test_same": "passed", "test_c": "error"})
    assert "only rank 0 collected test_c.py::test_hidden" in ran.cases["test_c"].text
    assert "only rank 1 collected test_a.py::test_extra" in ran.cases["test_a"].text


@pytest.mark.parametrize(
    ("marker", "args", "complaint"),
    [
        ("requires(tourch='>=2')", [], "test_a.py:2: Unknown gate 'tourch'. Did you mean 'torch'?"),
        ("requires(torch=2.10)", [], "test_a.py:2: The torch gate takes text"),
        ("ranks(0)", [], "test_a.py:2: `ranks` takes world sizes from 1"),
        ("ranks(2)", ["--", "--no-such-flag"], "--no-such-flag"),
        ("ranks(2)", ["test_a.py::test_absent"], "test_absent"),
        ("ranks(2)", ["test_aa.py"], "test_aa.py: no such file or folder. Did you mean 'test_a.py'?"),
        ("ranks(2)", ["--backend", "hcl"], "Did you mean 'hccl'?"),
        ("ranks(2)", ["--rank", "2"], "Did you mean '--ranks'?"),
        ("ranks(2)", ["--preload", "absent_module"], "absent_module"),
    ],
)
def test_misuse_gets_one_message(project, marker, args, complaint):
    project.write("test_a.py", f"import pytest\n@pytest.mark.{marker}\ndef test_a(): pass")
    ran = project.run("test", *["test_a.py"] * ("::" not in str(args)), *args)
    assert ran.code == 2
    assert complaint in ran.output
    assert "Traceback" not in ran.output


def test_cases_that_only_the_ranks_collect_are_run_too(project):
    project.write(
        "test_a.py",
        """
        import os, pytest
        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("root", range(int(os.environ.get("WORLD_SIZE", "1"))))
        def test_root(root): assert root == 0
        """,
    )
    assert project.run("test", "test_a.py").outcomes == {"test_root[0]": "passed", "test_root[1]": "failure"}


def test_a_plugins_choice_among_all_files_holds(project):
    project.write(
        "conftest.py",
        """
        def pytest_collection_modifyitems(config, items):
            config.hook.pytest_deselected(items=items[::2])
            del items[::2]
        """,
    )
    project.write("test_a.py", "def test_1(): pass")
    project.write("test_b.py", "def test_2(): pass\ndef test_3(): pass")
    assert project.run("test", ".").outcomes == {"test_2": "passed"}


def test_nothing_to_run_is_not_green(project):
    project.write("test_a.py", "def test_a(): pass")
    assert project.run("test", "test_a.py", "--", "-k", "other").code == 5
