import pytest

from ci_lib.decisions import stacks

C10D = '  File "/env/site-packages/torch/distributed/distributed_c10d.py", line 3252 in all_reduce\n'
OWN = '  File "/project/test_a.py", line 6 in test_sum\n'
PYTEST = '  File "/env/site-packages/_pytest/python.py", line 1 in pytest_pyfunc_call\n'
MAIN = "Current thread 0x1 (most recent call first):\n"
OTHER = 'Thread 0x2 (most recent call first):\n  File "/project/helper.py", line 1 in serve\n\n'
NATIVE = (
    '\nCurrent thread\'s C stack trace (most recent call first):\n  Binary file "python", at f+0x1 [0x2]\n'
)


@pytest.mark.parametrize(
    ("dump", "place", "in_collective"),
    [
        (MAIN + OWN + PYTEST, " in test_sum (test_a.py:6)", False),
        (OTHER + MAIN + C10D + OWN, " in test_sum (test_a.py:6), calling all_reduce", True),
        (MAIN + C10D, " in all_reduce (distributed_c10d.py:3252)", True),
        (MAIN + OWN + NATIVE, " in test_sum (test_a.py:6)", False),
        ("", "", False),
    ],
)
def test_place(dump, place, in_collective):
    stack = stacks.tidy(dump, lambda file, line: "code()")
    assert (stacks.place(stack), stacks.in_collective(stack)) == (place, in_collective)
    assert "_pytest" not in stack
