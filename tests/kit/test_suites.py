"""The suites under tests/suites, as pipelines/ci.yml runs them."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.support import PATIENCE, REPOSITORY

NOT_HERE = "needs backend hccl, found gloo"

# Without a graph engine nothing can be compiled. All that comes before the first call can run.
CALL_TORCHAIR = """
import inspect, pathlib, sys
from unittest import mock
import torch, torch_npu, torchair
from torchair.inference._cache_compiler import CompiledModel
import test_compile_cache as suite

real, cache, compiler = torchair.inference.cache_compile, pathlib.Path(sys.argv[1]), suite.Torchair()
compiler.open(0)
with mock.patch.object(torchair.inference, "cache_compile", wraps=real) as call:
    lazy = compiler.compile(suite.AllReduce(), cache)
bound = inspect.signature(real).bind(*call.call_args.args, **call.call_args.kwargs)
assert not bound.arguments.get("kwargs"), "it would swallow a keyword that it does not know"

entry = pathlib.Path(CompiledModel.get_cache_bin(**vars(lazy)))
entry.parent.mkdir(parents=True)
entry.touch()
assert list(compiler.entries(cache)) == [entry]

unpatched = torch.distributed.all_reduce
assert unpatched.__module__.startswith("torch.")
with mock.patch.object(torchair, "patch_for_hcom", wraps=torchair.patch_for_hcom) as patch:
    for version, calls in (("2.10.0", 0), ("2.3.1", 0), ("2.1.0", 1)):
        with mock.patch.object(torch, "__version__", type(torch.__version__)(version)):
            compiler.compile(suite.AllReduce(), cache)
        assert patch.call_count == calls, version
assert torch.distributed.all_reduce is not unpatched
"""


@pytest.fixture
def copy(project):
    for folder in ("pipelines", "tests/suites"):
        shutil.copytree(REPOSITORY / folder, project.folder / folder)
    return project


def run(project, suite, *args, env=None):
    return project.run("run", suite, "--python", sys.executable, *args, env=env)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("suite", "passes", "skips"),
    [("model-parallel", 16, 0), ("silent-check", 1, 2), ("compile-cache", 1, 2), ("parity", 46, 2)],
)
@pytest.mark.slow
def test_a_suite_passes_on_cpu(copy, suite, passes, skips):
    ran = run(copy, suite)
    assert ran.code == 0
    assert sorted(ran.outcomes.values()) == ["passed"] * passes + ["skipped"] * skips
    assert all(NOT_HERE in case.message for case in ran.cases.values() if case.outcome == "skipped")


@pytest.mark.slow
def test_latency_is_recorded_on_request_and_then_judged(copy):
    folder = copy.folder / "tests/suites/latency"
    baselines = copy.folder / "lab" / "times.json"
    env = {"CI_LIB_BASELINES": "lab/times.json"}
    recorded = run(copy, "latency", env={**env, "CI_LIB_RECORD_BASELINES": "1"})
    assert list(recorded.outcomes.values()) == ["passed"] * 6
    document = json.loads(baselines.read_text())
    tests = document["seconds"]["gloo-cpu"]
    assert len(tests) == 6

    # One baseline that no machine can meet, and others that any machine can.
    for test, figures in tests.items():
        figures.update(dict.fromkeys(figures, 1e-9 if "broadcast[1KiB]" in test else 100))
    baselines.write_text(json.dumps(document))
    judged = run(copy, "latency", env=env)
    assert [name for name, outcome in judged.outcomes.items() if outcome != "passed"] == [
        "test_broadcast[1KiB]"
    ]
    assert json.loads(baselines.read_text()) == document
    assert not (folder / "baselines.json").exists()


@pytest.mark.slow
def test_on_the_stand_in(copy, standin):
    """The silent check, groups and RPC pass. A copy that forbids the sender's check shows that it runs."""
    silent = copy.folder / "tests/suites/silent_check/test_silent_check.py"
    swapped = shutil.copy(silent, silent.with_name("test_swapped.py"))
    edit(swapped, "() if world.rank == source else CHECKS", "CHECKS")
    edit(swapped, "def test_", "def test_swapped_")
    ran = run(copy, "silent-check", env=standin.environment())
    assert "hccl on 8 x Ascend910B3" in ran.output
    assert [outcome for name, outcome in ran.outcomes.items() if "swapped" not in name] == ["passed"] * 3
    caught = ran.cases["test_swapped_broadcast_while_the_check_watches[float32]"]
    assert "aclnnSilentCheck ran, and must not" in caught.message

    ran = copy.run("test", "tests/suites/model_parallel", "--", "-k", "ranks4", env=standin.environment())
    assert list(ran.outcomes.values()) == ["passed"] * 4


@pytest.mark.slow
def test_the_torchair_calls_fit_the_real_wheel(standin, tmp_path):
    subprocess.run(
        [sys.executable, "-B", "-c", CALL_TORCHAIR, tmp_path.resolve()],
        cwd=REPOSITORY / "tests/suites/compile_cache",
        env={**os.environ, **standin.environment()},
        check=True,
        timeout=PATIENCE,
    )


def test_every_suite_is_in_the_nightly(copy):
    planned = json.loads(copy.run("plan", "nightly", "--json").output)
    folders = [path for path in (REPOSITORY / "tests/suites").glob("[a-z]*/") if path.is_dir()]
    assert len({job["suite"] for job in planned["jobs"] if job["runs"]}) == len(folders)
