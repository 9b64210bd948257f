import pytest

from ci_lib.judging import stacks

C10D = '  File "/env/site-packages/torch/distributed/distributed_c10d.py", line 3252 in all_reduce\n'
AUTOGRAD = '  File "/env/site-packages/torch/autograd/graph.py", line 9 in _engine_run_backward\n'
OWN = '  File "/project/test_a.py", line 6 in test_sum\n'
PYTEST = '  File "/env/site-packages/_pytest/python.py", line 1 in pytest_pyfunc_call\n'
MAIN = "Current thread 0x1 (most recent call first):\n"
OTHER = 'Thread 0x2 (most recent call first):\n  File "/project/helper.py", line 1 in serve\n\n'
NATIVE = (
    '\nCurrent thread\'s C stack trace (most recent call first):\n  Binary file "python", at f+0x1 [0x2]\n'
)


@pytest.mark.parametrize(
    ("dump", "place"),
    [
        (MAIN + OWN + PYTEST, " in test_sum (test_a.py:6)"),
        (OTHER + MAIN + C10D + OWN, " in test_sum (test_a.py:6), calling all_reduce"),
        (MAIN + C10D, " in all_reduce (distributed_c10d.py:3252)"),
        (MAIN + OWN + NATIVE, " in test_sum (test_a.py:6)"),
        (MAIN + OWN.replace("test_a", "a/b/utils"), " in test_sum (a/b/utils.py:6)"),
        (MAIN + OWN.replace("/project", "/project2"), " in test_sum (/project2/test_a.py:6)"),
        (
            MAIN + C10D.replace("/env", "/project/.venv") + OWN,
            " in test_sum (test_a.py:6), calling all_reduce",
        ),
        ("", ""),
    ],
)
def test_place(dump, place):
    stack = stacks.tidy(stacks.from_root(dump, "/project"), lambda file, line: "code()")
    assert stacks.place(stack) == place
    assert "_pytest" not in stack


@pytest.mark.parametrize(
    ("stack", "in_rendezvous"),
    [(MAIN + OWN, False), (OTHER + MAIN + C10D + OWN, True), (MAIN + AUTOGRAD + OWN, False)],
)
def test_where_it_is(stack, in_rendezvous):
    assert stacks.is_in_rendezvous(stack) == in_rendezvous
