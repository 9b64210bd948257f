import ast

import pytest

from ci_lib.children.rules.skips import ends_the_process

TRY = "def harness():\n  try:\n    body()\n  except SkipTest:\n    "
HARNESSES = {
    TRY + "pass": True,
    TRY + "code = 0\n  dist.destroy_process_group()\n  sys.exit(code)": True,
    TRY + "return\n  check()": True,
    TRY + "pass\n  else:\n    check()": True,
    TRY + "run_on_cpu()": False,
    TRY + "device = 'cpu'\n  assert device": False,
    TRY.replace("SkipTest", "KeyError") + "pass": False,
    "for test in tests:\n  try:\n    test()\n  except SkipTest:\n    pass": False,
}


@pytest.mark.parametrize(("source", "ends"), HARNESSES.items())
def test_what_follows_the_handler(source, ends):
    assert ends_the_process([(ast.parse(source), 3)]) == ends


@pytest.mark.parametrize(
    ("handler", "then", "ends"),
    [("return", "print()", True), ("return", "check()", False), ("sys.exit(0)", "check()", True)],
)
def test_what_follows_in_the_caller(handler, then, ends):
    caller = ast.parse(f"def worker():\n  harness()\n  {then}")
    assert ends_the_process([(ast.parse(TRY + handler), 3), (caller, 2)]) == ends
