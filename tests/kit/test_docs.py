"""The examples in docs/writing-tests.md run."""

import re

from tests.support import REPOSITORY

UNUSED = """
import sys

def test_the_kit_is_not_loaded(world):
    assert not [name for name in sys.modules if name.startswith("ci_lib.kit")]
"""


def test_the_examples_pass(project):
    examples = re.findall(
        r"```python\n(.*?)```", (REPOSITORY / "docs/writing-tests.md").read_text(), re.DOTALL
    )
    project.write("test_examples.py", "\n\n".join(examples))
    ran = project.run("test", "test_examples.py")
    assert ran.code == 0
    assert set(ran.outcomes.values()) == {"passed"}
    assert {"test_all_reduce[ranks2]", "test_all_reduce[ranks4]"} <= set(ran.outcomes)
    ran_functions = {name.partition("[")[0] for name in ran.outcomes}
    assert ran_functions == set(re.findall(r"def (test_\w+)", "".join(examples)))


def test_a_test_that_does_not_use_the_kit_does_not_load_it(project):
    project.write("test_plain.py", UNUSED)
    assert project.run("test", "test_plain.py").code == 0
