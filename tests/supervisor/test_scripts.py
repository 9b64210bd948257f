"""`--launch script`: each file runs as `python FILE`."""

import pytest

UNITTEST = """
    import multiprocessing, os, sys, unittest
    MODE = []
    class Tests(unittest.TestCase):
        def test_1_main_block_has_run(self): self.assertEqual((MODE, sys.argv[0]), (["set"], "test_a.py"))
        def test_2_crashes(self): os.abort()
        def test_3_child_dies(self):
            child = multiprocessing.get_context("spawn").Process(target=os.abort)
            child.start()
            child.join()
        @unittest.skip("not today")
        def test_4_skips(self): pass
        @unittest.expectedFailure
        def test_5_known(self): self.fail()
        @unittest.expectedFailure
        def test_6_fixed(self): pass
        def test_7_subtest(self):
            for number in range(2):
                with self.subTest(number=number): self.assertEqual(number, 1)
    class Unready(unittest.TestCase):
        @classmethod
        def setUpClass(cls): raise OSError("no data")
        def test_8_blocked(self): pass
        def test_9_blocked(self): pass
    if __name__ == "__main__":
        MODE.append("set")
        unittest.main()
"""


def run(project, *args):
    return project.run("test", *(args or ["."]), "--launch", "script")


def test_unittest_gives_a_case_for_each_test(project):
    project.write("test_a.py", UNITTEST)
    ran = run(project)
    expected = ["passed", "error", "error", "skipped", "skipped", "failure", "failure", "error", "error"]
    assert (ran.code, list(ran.outcomes.values())) == (1, expected)
    assert "SIGABRT" in ran.cases["test_3_child_dies"].message
    assert ran.cases["test_9_blocked"].message.startswith("OSError: no data (")
    assert run(project, "test_a.py::Tests::test_1_main_block_has_run").code == 0


def test_an_id_that_names_no_test_is_an_error(project):
    project.write("test_a.py", UNITTEST)
    ran = run(project, "test_a.py::Tests::test_1_main_block_has_run", "test_a.py::Tests::test_renamed")
    assert (ran.code, ran.outcomes) == (1, {"test_1_main_block_has_run": "passed", "test_a": "error"})
    assert ran.cases["test_a"].message == "has no test test_a.py::Tests::test_renamed"


def test_pytest_main_gives_a_case_for_each_test(project):
    project.write(
        "test_a.py",
        """
        import os, sys, pytest
        def test_mode(): assert os.environ["MODE"] == "first"
        if __name__ == "__main__":
            for mode in ("first", "second"):
                os.environ["MODE"] = mode
                code = pytest.main([__file__])
            sys.exit(code)
        """,
    )
    assert run(project).outcomes == {"test_mode": "passed", "test_mode (copy 2)": "failure"}


PASSING = "import sys, unittest\nclass T(unittest.TestCase):\n    def test_fine(self): pass\n"


@pytest.mark.parametrize(
    ("source", "outcomes", "phrase"),
    [
        ("assert 1 + 1 == 2", ["passed"], ""),
        ("assert 1 + 1 == 3", ["failure"], "AssertionError"),
        (PASSING, ["error"], "starts none of them"),
        (
            PASSING + "unittest.main(exit=False)\nsys.exit('a check after the tests')",
            ["passed", "failure"],
            "a check",
        ),
        (
            PASSING + "def tearDownModule(): raise OSError('stuck')\nunittest.main()",
            ["passed", "error"],
            "stuck",
        ),
        (
            "import pytest\n@pytest.mark.parametrize('x', [1])\ndef test_a(y): pass\n"
            "if __name__ == '__main__': pytest.main([__file__])",
            ["error"],
            "uses no argument 'x'",
        ),
    ],
    ids=["plain", "plain-fails", "no-main-block", "fails-afterwards", "teardown", "not-collected"],
)
def test_the_file_answers_for_its_own_code(project, source, outcomes, phrase):
    project.write("test_a.py", source)
    ran = run(project)
    assert list(ran.outcomes.values()) == outcomes
    assert phrase in ran.output


def test_retries_and_shards(project):
    for name in "ab":
        project.write(
            f"test_{name}.py",
            f"""
            import os, unittest
            class T(unittest.TestCase):
                def test_{name}_flaky(self):
                    with open(os.environ["SCRATCH"] + "/{name}", "a+") as file:
                        file.write("x")
                        self.assertEqual(file.tell(), 2)
                def test_{name}_steady(self): pass
            if __name__ == "__main__": unittest.main()
            """,
        )
    shards = [run(project, ".", "--retries", "1", "--shard", f"{index}/2").outcomes for index in (1, 2)]
    assert shards == [{f"test_{name}_flaky": "passed", f"test_{name}_steady": "passed"} for name in "ab"]
    assert project.run("report", "ci-results").code == 0


def test_a_script_that_drives_unittest_itself_keeps_its_meaning(project):
    case = "import sys, unittest\nclass T(unittest.TestCase):\n def test(self): assert T.ready\nT.ready = False\n"
    own_suite = (
        "class S(unittest.TestSuite):\n def run(self, result): T.ready = True; return super().run(result)\n"
    )
    run = "sys.exit(not unittest.TextTestRunner().run(unittest.TestSuite([S([T('test')])])).wasSuccessful())"
    project.write("test_suite.py", case + own_suite + run + " # __main__")

    judge = "assert unittest.TestSuite([T('test')]).run(unittest.TestResult()).failures"
    project.write("test_judge.py", case + judge + " # __main__")
    assert project.run("test", ".", "--launch", "script").code == 0
    project.write("test_five.py", case + "T.ready = True; unittest.main(exit=False); sys.exit(5)")
    assert project.run("test", "test_five.py", "--launch", "script").code == 1


def test_failures_that_a_script_drops_fail_its_file(project):
    case = "import unittest\nclass T(unittest.TestCase):\n def test(self): assert 0, 'lost ' + 'weights'\n# __main__\n"
    own_suite = "class S(unittest.TestSuite):\n def run(self, result): return super().run(result)\n"
    bare = "result = unittest.TestResult()\nfor _ in 'ab': unittest.TestSuite([T('test')]).run(result)\n"
    project.write("test_bare.py", case + bare + "print(result.testsRun); raise SystemExit(0)")
    project.write("test_read.py", case + bare + "assert not result.wasSuccessful()")
    project.write(
        "test_suite.py",
        case + own_suite + "unittest.TextTestRunner().run(unittest.TestSuite([S([T('test')])]))",
    )
    ran = run(project)
    assert ran.outcomes == {"test_bare": "failure", "test_read": "passed", "test_suite": "failure"}
    assert "lost weights" in ran.cases["test_bare"].text
