"""What `--affected` saves, misses and costs. docs/benchmarks.md has the figures.

Usage: python benchmarks/selection.py history CHECKOUT PATH...    the last 30 commits, against full runs
       python benchmarks/selection.py estimate CHECKOUT PATH...   the same saving, from one run at the last commit
       python benchmarks/selection.py seeded CHECKOUT PATH...     random faults, which must all be found
       python benchmarks/selection.py overhead FOLDER [SUITE...]  on the public suites
       python benchmarks/selection.py scale                       20,000 tests
CHECKOUT is changed, so give it a clone that has no other use.
"""

import argparse
import ast
import functools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import tomllib
from compare import ALIKE, Suite, under_ci_lib

from ci_lib.model.passes import Pass, Passes
from ci_lib.model.results import verdicts
from ci_lib.model.suite import SPECS, JobSpec
from ci_lib.model.suite import Suite as OurSuite
from ci_lib.reports import journals
from ci_lib.selection import dependencies, log, rules, store
from ci_lib.selection.blobs import Blobs
from ci_lib.selection.outline import Outline
from ci_lib.selection.present import Present
from ci_lib.selection.rules import Checker
from ci_lib.selection.traces import Entry


def run(args, results, *flags, env=()):
    command = [sys.executable, "-m", "ci_lib", "test", *args.paths, "--results", results, *flags]
    command += ["--seed", "1", "--timeout", str(args.timeout)]
    path = os.pathsep.join(filter(None, (str(args.checkout.resolve()), os.environ.get("PYTHONPATH"))))
    env = {**os.environ, **ALIKE, "PYTHONPATH": path, **dict(env)}
    subprocess.run(command, cwd=args.checkout, env=env, capture_output=True, check=False)
    job = journals.read(max(Path(results).glob("*/*/journal.jsonl"), key=os.path.getmtime))
    return job, {verdict.test: verdict for verdict in job.verdicts()}


def git(args, *words):
    return subprocess.check_output(["git", *words], cwd=args.checkout, text=True).split()


def history(args, scratch):
    """A test that is left out saves the time that it took when it last ran."""
    total, saved, compared, differing, last = 0.0, 0.0, 0, 0, {}
    for number, commit in enumerate(git(args, "rev-list", "--first-parent", "-31", "--reverse", "HEAD")):
        git(args, "checkout", "--quiet", commit)
        job, chosen = run(args, f"{scratch}/chosen", "--affected")
        last.update({test: one.seconds for test, one in chosen.items() if not one.saved})
        if not number:
            continue
        total += sum(last.get(test, 0) for test in chosen)
        saved += sum(last.get(test, 0) for test, one in chosen.items() if one.saved)
        print(
            f"{number} {commit[:8]}: {job.tally()} in {job.seconds:.0f} s; so far {saved / total:.0%} saved"
        )
        if number % args.compare_every == 0:
            full = {test: one.outcome.value for test, one in run(args, f"{scratch}/full")[1].items()}
            ours = {test: "passed" if one.passed_in else one.outcome.value for test, one in chosen.items()}
            wrong = sorted(test for test in {*ours, *full} if ours.get(test) != full.get(test))
            compared, differing = compared + len(full), differing + len(wrong)
            print(
                f"  {differing} of {compared} verdicts differ",
                *((t, ours.get(t), full.get(t)) for t in wrong),
            )
        sys.stdout.flush()


def estimate(args, scratch):
    """Holds each commit's changes against what the tests depend on at the last one. It runs the suite only once."""
    report_estimate(args, scratch, run(args, scratch, "--affected")[1])


def report_estimate(args, results, ran):
    record = store.read(Path(results, "passes.sqlite"), ("test", ""))
    blobs, total, saved = Blobs(record.blobs), 0.0, 0.0

    @functools.cache
    def outline(commit, path):
        show = subprocess.run(
            ["git", "show", f"{commit}:{path}"], cwd=args.checkout, capture_output=True, check=False
        )
        return Outline(show.stdout)

    def is_changed(commit, key, state, changes):
        kind, _, path = key.partition(" ")
        if kind == rules.COLLECTION:
            return any(status != "M" and name.endswith(".py") for name, status in changes.items())
        if kind == rules.SOURCE and path in changes:
            before, after = outline(f"{commit}^", path), outline(commit, path)
            return any(before.digest(part) != after.digest(part) for part in state[1])
        if kind == rules.LISTING:
            return any(status != "M" and f"./{name}".count(f"{path}/") for name, status in changes.items())
        return path in changes and kind != rules.MODE

    sure = [earlier for earlier in record.passes if not earlier.doubt]
    for commit in git(args, "rev-list", "--first-parent", "-30", "--reverse", "HEAD"):
        words = git(args, "diff", "--no-renames", "--name-status", f"{commit}^", commit)
        changes, files = (
            dict(zip(words[1::2], words[::2])),
            set(git(args, "ls-tree", "-r", "--name-only", commit)),
        )
        present = {test: verdict.seconds for test, verdict in ran.items() if test.partition("::")[0] in files}
        left_out = sum(
            present.get(verdict.test, 0)
            for earlier in sure
            if not any(
                is_changed(commit, *item, changes)
                for name in earlier.inputs
                for item in blobs.get(name).items()
            )
            for verdict in earlier.verdicts
        )
        total, saved = total + sum(present.values()), saved + left_out
        print(
            f"{commit[:8]}: {left_out / sum(present.values()):4.0%} left out; so far {saved / total:.0%} saved"
        )
    recorded = sum(verdict.seconds for earlier in sure for verdict in earlier.verdicts)
    print(
        f"With no change, {recorded / sum(verdict.seconds for verdict in ran.values()):.0%} would be saved."
    )


def faults(file):
    """Each is a kind, the lines to replace, and their replacement."""
    text = file.read_text()
    lines = text.split("\n")
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.FunctionDef) and node.body[-1].lineno > node.lineno:
            last, indent = node.body[-1], " " * node.col_offset
            if not getattr(last, "decorator_list", None):
                yield "function", last.lineno, last.end_lineno, " " * last.col_offset + "raise SystemError"
            yield "decorator", node.lineno, node.lineno - 1, indent + "@(lambda _: lambda *_, **__: None)"
            for one in node.decorator_list:
                yield "decorator", one.lineno, one.end_lineno, ""
        elif isinstance(node, (ast.Module, ast.ClassDef)):
            for one in node.body:
                if isinstance(one, (ast.Assign, ast.AnnAssign)) and one.value:
                    start = lines[one.lineno - 1][: one.value.col_offset]
                    if one.value.lineno == one.lineno:
                        yield "constant", one.lineno, one.end_lineno, start + "None"
                elif isinstance(one, (ast.Import, ast.ImportFrom)):
                    yield "import", one.lineno, one.end_lineno, " " * one.col_offset + "pass"


def seed_fault(args, chooser, sources):
    """Returns its kind, and the variables to set."""
    kind = chooser.choice([*["function"] * 3, *["decorator", "constant"] * 2, "import", "other", "other"])
    file = chooser.choice(sources)
    if found := [one for one in faults(file) if one[0] == kind]:
        _, first, last, replacement = chooser.choice(found)
        lines = file.read_text().split("\n")
        file.write_text("\n".join([*lines[: first - 1], replacement, *lines[last:]]))
        return kind, {}
    tests = (
        (args.checkout / args.paths[0]).parent
        if args.paths[0].endswith(".py")
        else args.checkout / args.paths[0]
    )
    data = sorted(args.checkout.glob("data/*"))
    kind = chooser.choice(["conftest", "new file", "deleted file", "variable", *["data"] * bool(data)])
    if kind == "conftest":
        (tests / "conftest.py").write_text(
            "import pytest\n@pytest.fixture(autouse=True)\ndef broken(): 1 / 0\n"
        )
    elif kind == "new file":
        (tests / "test_added.py").write_text("import multiprocessing\nmultiprocessing.get_context = None\n")
    elif kind == "data":
        chooser.choice([*data, args.checkout / "data/stop"]).write_text("changed")
    elif kind == "deleted file":
        file.unlink()
    names = ["RANK", "WORLD_SIZE", "GLOO_SOCKET_IFNAME", "lab_mode"]
    return kind, {chooser.choice(names): "broken"} if kind == "variable" else {}


def seeded(args, scratch):
    """A fault is missed if a test that was left out fails in the full run."""
    assert not run(args, f"{scratch}/base", "--affected")[0].exit_code(), "the tests must pass to begin with"
    record = store.read(Path(scratch, "base/passes.sqlite"), ("test", ""))
    blobs, used = Blobs(record.blobs), set()
    for earlier in record.passes:  # faults go into the files of which some function runs
        inputs = (item for name in earlier.inputs for item in blobs.get(name).items())
        used.update(
            key.partition(" ")[2] for key, state in inputs if key.startswith(rules.SOURCE) and any(state[1])
        )
    used = {
        path for path in used if not path.startswith(("/", "../"))
    }  # other checkouts are not ours to change
    sources, chooser, counts = [args.checkout / path for path in sorted(used)], random.Random(1), Counter()
    for number in range(1, args.count + 1):
        kind, env = seed_fault(args, chooser, sources)
        flags = ("--passes", f"{scratch}/base/passes.sqlite", "--affected")
        job, chosen = run(args, f"{scratch}/chosen", *flags, env=env)
        left_out = [test for test, one in chosen.items() if one.saved]
        full = (
            run(args, f"{scratch}/full", env=env)[1]
            if left_out and (args.each_test or not job.exit_code())
            else {}
        )
        missed = [test for test in left_out if test in full and full[test].outcome.is_bad]
        counts.update({kind: 1, "failing": job.exit_code() != 0, "with tests left out": bool(left_out)})
        counts.update(missed=bool(missed))
        print(number, dict(counts), *(missed[:1] and (missed[0], *git(args, "diff", "-U0"))), flush=True)
        git(args, "reset", "--quiet", "--hard")
        git(args, "clean", "--quiet", "-fd")


def overhead(args, _scratch):
    selections = tomllib.loads(Path(__file__).with_name("public_suites.toml").read_text())
    for name in args.paths or selections:
        suite = Suite(args.checkout / name, **selections[name])
        plain, recording = under_ci_lib(suite), under_ci_lib(suite, ["--affected"])
        same = "the same verdicts" if plain.verdicts == recording.verdicts else "OTHER VERDICTS"
        print(f"{name:14} CPU {plain.cpu:5.1f} s, {recording.cpu / plain.cpu - 1:+.0%}, {same}", flush=True)


def scale(_args, scratch):
    """Each test is a batch, and runs 40 functions of its own choice, of 10,000 in 500 files. One then changes."""
    root, record, chooser = Path(scratch, "project"), Path(scratch, "passes.sqlite"), random.Random(1)
    root.mkdir()
    files = [root / f"module{number}.py" for number in range(500)]
    for file in files:
        file.write_text("".join(f"def function{number}():\n    return 1\n" for number in range(20)))
    present, blobs = Present(str(root), {}, time.time_ns()), Blobs({})
    settings, imported = blobs.put({}), {Entry(log.SOURCE, str(file)) for file in files}
    shared = dependencies.extend(dependencies.Dependencies(), imported, present, blobs)
    recorded = []
    for test in map(str, range(20_000)):
        ran = {
            Entry(log.RAN, str(chooser.choice(files)), str(chooser.randrange(1, 40, 2))) for _ in range(40)
        }
        own = dependencies.extend(shared, ran, present, blobs)
        given = (verdicts.passed(test),)
        recorded.append(Pass(test, "run", 1.0, given, 1.0, settings, own.inputs, own.sought, rule=rules.RULE))
    store.add(record, ("unit", ""), Passes(tuple(recorded), blobs.take_new()))
    files[0].write_text(files[0].read_text().replace("return 1", "return 2", 1))

    started = time.process_time()
    spec = JobSpec(OurSuite("unit"), str(root), "", 1, passes=store.read(record, ("unit", "")))
    stored = SPECS.decode(SPECS.encode(spec)).passes
    checker = Checker(Blobs(stored.blobs), Present(str(root), {}, time.time_ns()))
    chosen = sum(bool(checker.why_stale(one, settings)) for one in stored.passes)
    print(
        f"{chosen} of 20,000 in {time.process_time() - started:.2f} s of CPU, from {record.stat().st_size / 1e6:.1f} MB"
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["history", "estimate", "seeded", "overhead", "scale"])
    parser.add_argument("checkout", type=Path, nargs="?")
    parser.add_argument("paths", nargs="*")
    parser.add_argument("--timeout", type=int, default=60)
    parser.add_argument("--compare-every", type=int, default=1, metavar="N", help="commits, with a full run")
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--each-test", action="store_true", help="compare also where both runs would fail")
    args = parser.parse_args()
    scratch = tempfile.mkdtemp()
    try:
        globals()[args.what](args, scratch)
    finally:
        shutil.rmtree(scratch)


if __name__ == "__main__":
    main()
