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

from ci_lib.model.job_spec import SPECS, JobSpec
from ci_lib.model.passes import Pass, Passes
from ci_lib.model.results import verdicts
from ci_lib.model.suite import Suite as OurSuite
from ci_lib.reports import journals
from ci_lib.selection import dependencies, log, rules, store
from ci_lib.selection.blobs import Blobs
from ci_lib.selection.current import CurrentInputs
from ci_lib.selection.outline import TOP, Outline
from ci_lib.selection.rules import Checker
from ci_lib.selection.traces import Entry

# What the estimate does with a test's time. The first that applies counts.
CAUSES = NO_PASS, IN_DOUBT, IN_BODY, IN_MODULE, IN_TEST_FILE, IN_FILE, SAVED = (
    "runs, since a test of its file fails",
    "runs, since it is in doubt",
    "runs, since a function that it ran has changed",
    "runs, since a module has changed outside its functions",
    "runs, since a test file is new, or has changed outside its functions",
    "runs, since a file that it read or a folder that it listed has changed",
    "is saved",
)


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
        last.update({test: verdict.seconds for test, verdict in chosen.items() if not verdict.saved})
        if not number:
            continue
        total += sum(last.get(test, 0) for test in chosen)
        saved += sum(last.get(test, 0) for test, verdict in chosen.items() if verdict.saved)
        print(
            f"{number} {commit[:8]}: {job.tally()} in {job.seconds:.0f} s; so far {saved / total:.0%} saved"
        )
        if number % args.compare_every == 0:
            full = {test: verdict.outcome.value for test, verdict in run(args, f"{scratch}/full")[1].items()}
            ours = {
                test: "passed" if verdict.passed_in else verdict.outcome.value
                for test, verdict in chosen.items()
            }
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
    blobs, seconds_by_cause = Blobs(record.blobs), Counter()
    pass_of = {verdict.test: earlier for earlier in record.passes for verdict in earlier.verdicts}
    test_files = {test.partition("::")[0] for test in ran}

    @functools.cache
    def outline(commit, path):
        show = subprocess.run(
            ["git", "show", f"{commit}:{path}"], cwd=args.checkout, capture_output=True, check=False
        )
        return Outline(show.stdout)

    @functools.cache
    def files_of(commit):
        return set(git(args, "ls-tree", "-r", "--name-only", commit))

    @functools.cache
    def entries(commit, folder):
        below = (Path(file) for file in files_of(commit) if Path(file).is_relative_to(folder))
        return {file.relative_to(folder).parts[:1] for file in below}

    def causes_in(commit, changed, key, state):
        kind, _, path = key.partition(" ")
        if kind == rules.COLLECTION:
            if any(name.endswith(".py") for name in files_of(commit) ^ files_of(f"{commit}^")):
                yield IN_TEST_FILE
        elif kind == rules.SOURCE and path in changed:
            before, after = outline(f"{commit}^", path), outline(commit, path)
            for part in (part for part in state[1] if before.digest(part) != after.digest(part)):
                yield IN_BODY if part != TOP else IN_TEST_FILE if path in test_files else IN_MODULE
        elif kind == rules.LISTING:
            if entries(commit, path) != entries(f"{commit}^", path):
                yield IN_FILE
        elif path in changed and kind != rules.MODE:
            yield IN_FILE

    @functools.cache
    def causes_of(commit, table):
        changed = git(args, "diff", "--no-renames", "--name-only", f"{commit}^", commit)
        return {cause for item in blobs.get(table).items() for cause in causes_in(commit, changed, *item)}

    for commit in git(args, "rev-list", "--first-parent", "-30", "--reverse", "HEAD"):
        own = Counter()
        for test, verdict in ran.items():
            if test.partition("::")[0] not in files_of(commit):
                continue
            earlier = pass_of.get(test)
            if earlier is None or earlier.doubt:
                own[IN_DOUBT if earlier else NO_PASS] += verdict.seconds
            else:
                causes = {cause for table in earlier.inputs for cause in causes_of(commit, table)}
                own[min(causes, key=CAUSES.index, default=SAVED)] += verdict.seconds
        seconds_by_cause += own
        print(commit[:8], *(f"{own[cause] / own.total():4.0%}" for cause in CAUSES))
    for cause in CAUSES:
        print(f"{seconds_by_cause[cause] / seconds_by_cause.total():6.1%} {cause}")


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
            for child in node.decorator_list:
                yield "decorator", child.lineno, child.end_lineno, ""
        elif isinstance(node, (ast.Module, ast.ClassDef)):
            for child in node.body:
                if isinstance(child, (ast.Assign, ast.AnnAssign)) and child.value:
                    start = lines[child.lineno - 1][: child.value.col_offset]
                    if child.value.lineno == child.lineno:
                        yield "constant", child.lineno, child.end_lineno, start + "None"
                elif isinstance(child, (ast.Import, ast.ImportFrom)):
                    yield "import", child.lineno, child.end_lineno, " " * child.col_offset + "pass"


def seed_fault(args, chooser, sources):
    """Returns its kind, and the variables to set."""
    kind = chooser.choice([*["function"] * 3, *["decorator", "constant"] * 2, "import", "other", "other"])
    file = chooser.choice(sources)
    if found := [fault for fault in faults(file) if fault[0] == kind]:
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
    kind = chooser.choice(["conftest", "new file", "deleted file", "variable", *(["data"] if data else [])])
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
        left_out = [test for test, verdict in chosen.items() if verdict.saved]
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
    present, blobs = CurrentInputs(str(root), {}, time.time_ns()), Blobs({})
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
    checker = Checker(Blobs(stored.blobs), CurrentInputs(str(root), {}, time.time_ns()))
    chosen = sum(bool(checker.why_stale(earlier, settings)) for earlier in stored.passes)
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
