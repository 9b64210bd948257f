"""A skip that a child has caught stands until the child runs an assertion."""

import sys
import types
import unittest

import pytest

from ci_lib.children.patches import caught_skips

CATCHES = "def harness():\n  try:\n    body()\n    assert 1\n  except AssertionError:\n    raise\n  except Skip:\n    "
HELPERS = """
def body(): raise Skip
def shut_down(): sorted([2, 1])
def run_on_cpu(): assert body
"""
STANDS = {
    CATCHES + "pass": True,
    CATCHES + "code = 0\n  finally:\n    shut_down()\n  print(code)": True,
    CATCHES + "return\n  assert body": True,
    CATCHES + "pass\n  else:\n    run_on_cpu()": True,
    CATCHES + "run_on_cpu()": False,
    CATCHES + "device = 'cpu'\n  assert device": False,
    CATCHES + "pass\n  assert (\n    body\n    and shut_down\n  ), 'words'": False,
    CATCHES + "case.assertEqual(1, 1)": False,
    "def harness():\n  for test in (body, run_on_cpu):\n    try: test()\n    except Skip: pass": False,
    "def harness():\n  for test in (run_on_cpu, body):\n    try: test()\n    except Skip: pass": True,
    "def harness(): Skip('is never raised')": False,
}


@pytest.mark.parametrize(("source", "stands"), STANDS.items())
def test_what_follows_a_caught_skip(source, stands, monkeypatch):
    class Skip(Exception):
        pass

    caught_skips.watch_skips(types.SimpleNamespace(SkipTest=Skip))
    names, tracer = {"Skip": Skip, "case": unittest.TestCase()}, sys.gettrace()
    exec(compile(HELPERS + source, "/project/harness.py", "exec"), names)
    monkeypatch.setattr(caught_skips, "_thread", 0)  # so that it stops listening afterwards
    sys.settrace(None)
    try:
        caught_skips.listen()
        names["harness"]()
        skip = caught_skips.standing_skip()
    finally:
        sys.settrace(tracer)
    assert isinstance(skip, Skip) == stands
