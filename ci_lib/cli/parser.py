"""Every command and flag. It imports next to nothing, so that `--help` is quick."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from typing import Any

from ci_lib import __version__
from ci_lib.model.durations import parse_duration
from ci_lib.model.errors import UsageError, suggest
from ci_lib.model.hardware import emulation
from ci_lib.model.options import AUTO, LAUNCHERS, Option, OptionKind, flag_of
from ci_lib.model.suite import MAX_RANKS, OPTIONS, Suite

DEFAULT_PIPELINE = "pipelines"
MOST_ROUNDS = 10_000
# Flags of `test` that these commands accept, and do not offer.
_FOR_SUITES = ("affected", "audit_affected", "explain", "input", "passes", "shard", "durations")
_FOR_VERDICTS = ("junit", "junit_strict", "debug_rank")
WITHOUT_EFFECT = {
    "bisect": (*_FOR_SUITES, *_FOR_VERDICTS),
    "compare": (*_FOR_SUITES, *_FOR_VERDICTS, "repeat", "until_failure"),
}

_EXIT_CODES = (
    "exit codes: 0 passed; 1 tests failed; 2 bad usage or pipeline; 3 infrastructure, worth a retry;\n"
    "5 nothing ran; 128+N stopped by signal N"
)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    ours = list(argv[: argv.index("--")] if "--" in argv else argv)
    parser = argparse.ArgumentParser(
        prog="ci-lib",
        description="Runs multi-rank PyTorch tests across devices, CANN and torch versions.",
        epilog=f"example: ci-lib test tests/ --ranks 2\n\n{_EXIT_CODES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"ci-lib {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, example: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog=f"example: ci-lib {name} {example}".rstrip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # an abbreviation would break when a flag is added
        )

    _test(command("test", "run tests with no pipeline file", "tests/ --ranks 2 -k all_reduce"))
    _run(command("run", "run a suite or a workflow", "unit --matrix nightly --cell cann=9.0.0"))
    _bisect(
        command("bisect", "find the first bad commit or version", "tests/test_a.py::test_sum --good v1.2")
    )
    _compare(
        command(
            "compare",
            "find the first step in which two trainings differ",
            "tests/test_a.py::test_fit --against main",
        )
    )
    _plan(command("plan", "show what would run, and why the rest would not", "nightly"))
    _build(command("build", "build or pull the images of a plan", "nightly --push"))
    _shell(command("shell", "open a shell in a cell's container", "unit --cell A2-cann9.0.0-torch2.10.0"))
    _gitlab(command("gitlab", "write .gitlab-ci.yml", "--check"))
    _github(command("github", "write .github/workflows/", "--check"))
    _report(command("report", "rebuild and merge reports from journals", "ci-results --expect nightly"))
    _carry(command("carry", "in a generated CI job, pass files on to other jobs", "--workflow nightly"))
    _doctor(command("doctor", "describe this machine", "--json"))
    _clean(command("clean", "remove old results and unused images, after showing them", "--days 30"))
    _pipeline(command("init", "set up this repository, overwriting nothing", ""))

    if ours and not ours[0].startswith("-") and ours[0] not in commands.choices:
        parser.error(f"unknown command {ours[0]!r}. {suggest(ours[0], commands.choices)}")
    args, unknown = parser.parse_known_args(ours)
    chosen = commands.choices[args.command]
    args.pytest_args = (*(vars(args).pop("for_pytest", None) or ()), *argv[len(ours) + 1 :])
    if unknown and unknown[0].startswith("-"):
        flags = suggest(unknown[0].partition("=")[0], chosen._option_string_actions)
        for_pytest = (
            " Options for pytest go after `--`." if args.command in ("test", "run", *WITHOUT_EFFECT) else ""
        )
        chosen.error(f"unknown option {unknown[0]}.{for_pytest} {flags}")
    if args.command == "test":  # paths may stand between the options
        args.paths = [*args.paths, *unknown]
        if args.launch == "script" and not args.paths:
            chosen.error("--launch script needs a PATH, since pytest does not choose its files")
    elif args.command == "compare" and len(unknown) == 1 and not args.other:  # and so may the second test
        args.other = unknown[0]
    elif unknown:
        chosen.error(f"unexpected argument {unknown[0]!r}")
    return args


def _test(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "paths",
        nargs="*",
        metavar="PATH",
        help="a file, a folder or a pytest node id (default: pytest's testpaths)",
    )
    parser.add_argument("--image", metavar="IMAGE", help="run in a container of this image")
    parser.add_argument("--watch", action="store_true", help="stay, and run again whenever a file is saved")
    parser.set_defaults(file=DEFAULT_PIPELINE, here=False, only=None)
    _running(parser)
    _nodes(parser)


def _run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a suite or a workflow")
    _choosing(parser)
    parser.add_argument("--only", action="append", metavar="TEST", help="run just this test id or file")
    parser.add_argument("--failed", action="store_true", help="run just what failed when it last ran")
    parser.add_argument("--allow-empty", action="store_true", help="exit with 0, not 5, if no test ran")
    parser.add_argument("--here", action="store_true", help="start no container: this is the cell already")
    _running(parser)
    _nodes(parser)


def _bisect(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("test", metavar="TEST", help="a pytest node id, or a file")
    add("--good", required=True, metavar="REV", help="a commit or a version with which it passes")
    add("--bad", metavar="REV", help="one with which it fails (default: HEAD, or the last version)")
    add("--axis", metavar="AXIS", help="search the cells along this axis, such as cann, instead of commits")
    add("--compare", action="store_true", help="find where its training began to differ from the good end's")
    _trials(parser, WITHOUT_EFFECT["bisect"])


def _compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("test", metavar="TEST", help="a pytest node id")
    add("other", nargs="?", metavar="OTHER_TEST", help="the reference (default: the same test)")
    add("--against", metavar="REV", help="run the reference at this commit")
    add("--against-ranks", type=_number(1, MAX_RANKS), metavar="N", help="run the reference on N ranks")
    add("--against-cell", action="append", metavar="ID", help="run the reference in this cell of the suite")
    _trials(parser, WITHOUT_EFFECT["compare"])


def _trials(parser: argparse.ArgumentParser, hidden: Sequence[str]) -> None:
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON")
    add("--image", metavar="IMAGE", help="run in a container of this image")
    add("--suite", metavar="NAME", help="run it as a test of this suite, with its setup and its image")
    add("--here", action="store_true", help="start no container: this is the cell already")
    parser.set_defaults(only=None)
    _choosing(parser)
    _running(parser)
    for action in (action for action in parser._actions if action.dest in hidden):
        action.help = argparse.SUPPRESS


def _plan(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a suite or a workflow (default: all suites)")
    _choosing(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.add_argument("--schema", action="store_true", help="print the JSON Schema of pipeline files")


def _build(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", metavar="NAME", help="a suite or a workflow (default: all suites)")
    _choosing(parser)
    parser.add_argument(
        "--arch", type=_one_of(["amd64", "arm64"]), help="amd64 or arm64 (default: the engine's)"
    )
    parser.add_argument("--device", metavar="NAME", help="for a suite's `default` (default: this machine's)")
    parser.add_argument("--push", action="store_true", help="push the images that the registry lacks")
    parser.add_argument("--log-in", action="store_true", help="use the registry logins of this CI job")


def _shell(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "name", metavar="SUITE", help="the suite; a command after `--` runs in place of the shell"
    )
    _choosing(parser)


def _github(parser: argparse.ArgumentParser) -> None:
    _pipeline(parser)
    parser.add_argument("--check", action="store_true", help="write nothing, and fail if a file is stale")


def _gitlab(parser: argparse.ArgumentParser) -> None:
    _github(parser)
    parser.add_argument("--output", metavar="FILE", help="write a file to include in your own instead")


def _report(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folders",
        nargs="*",
        default=["ci-results"],
        metavar="DIR",
        help="a folder of results (default: ci-results)",
    )
    parser.add_argument("--expect", metavar="WORKFLOW", help="take its last run; a missing job is an error")
    _pipeline(parser)
    parser.add_argument("--previous", metavar="FILE", help="an earlier report.json, to compare with")
    parser.add_argument("--passes", metavar="FILE", help="an earlier record of passes, to add the jobs' to")
    parser.add_argument("--history", metavar="FILE", help="an earlier history.sqlite, to add this run to")
    parser.add_argument("--out", metavar="DIR", help="where the report goes (default: the first DIR)")
    parser.add_argument("--carry", metavar="WORKFLOW", help="in CI, merge its history and publish it again")
    parser.add_argument("--with-passes", action="store_true", help="carry the record of passes too")
    _junit(parser)


def _carry(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("--workflow", metavar="NAME", help="put its earlier runs' durations in ci-previous")
    what.add_argument(
        "--failed-attempt", action="store_true", help="keep a GitLab job's journal over a retry"
    )
    parser.add_argument("--with-passes", action="store_true", help="put the record of passes there too")


def _doctor(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")
    _python(parser)


def _clean(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--days", type=_number(0, 36500), default=14, metavar="N", help="keep what is newer (default: 14)")
    add("--yes", action="store_true", help="remove without asking")
    add("--results", metavar="DIR", help="where results are (default: ci-results)")
    _pipeline(parser)


def _pipeline(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-f",
        "--file",
        default=DEFAULT_PIPELINE,
        metavar="PATH",
        help="a pipeline file or folder (default: pipelines)",
    )


def _choosing(parser: argparse.ArgumentParser) -> None:
    _pipeline(parser)
    parser.add_argument("--matrix", metavar="M", help="the matrix to take cells from")
    parser.add_argument(
        "--cell", action="append", metavar="ID", help="a cell's id, or axes such as cann=9.0.0,device=A2"
    )


def _python(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--python", metavar="EXE", help="the interpreter that has torch and pytest")


def _junit(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--junit", type=_file, metavar="FILE", help="write the JUnit report here too")
    parser.add_argument("--junit-strict", action="store_true", help="keep to Jenkins's xUnit schema")


def _running(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for name, option in OPTIONS.items():
        if option.has_flag:
            add(flag_of(name), **_reading(option), help=_help(option, getattr(Suite, name)))
    parser.set_defaults(emulate=os.environ.get(emulation.VARIABLE) or None)  # as in a shell with such chips
    add("--deadline", type=_seconds, metavar="SECONDS", help="the time limit for the whole command")
    add("--preload", action="append", metavar="MODULE", help="import this once, in the warm parent")
    add("--seed", type=_number(0, 2**32 - 1), metavar="N", help="the random seed (default: a new one)")
    add("--debug-rank", type=_number(0, 255), metavar="N", help="give this rank the terminal; no deadlines")
    add(
        "--repeat",
        type=_number(1, MOST_ROUNDS),
        metavar="N",
        help="run each test N times; any failure counts",
    )
    add(
        "--until-failure",
        action="store_true",
        help="repeat the tests until one fails, at most --repeat times",
    )
    add("--shard", type=_shard, metavar="I/N", help="run the I-th of N parts")
    add("--durations", metavar="FILE", help="recorded durations, to balance shards by")
    add(
        "--explain",
        action="store_true",
        help="run nothing, and say why --affected would run each test, or not",
    )
    add(
        "--input",
        action="append",
        metavar="GLOB",
        help="for --affected: files or a $VARIABLE that all tests use",
    )
    add(
        "--passes",
        metavar="FILE",
        help="for --affected: the record to read (default: ci-results/passes.sqlite)",
    )
    add("--results", metavar="DIR", help="where results go (default: ci-results)")
    _python(parser)
    _junit(parser)
    _for_pytest(parser)


def _for_pytest(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("for pytest", "Its other options go after `--`.").add_argument
    for short, long, metavar, meaning in (
        ("-k", "--keywords", "EXPRESSION", "run the tests whose names match"),
        ("-m", "--marks", "EXPRESSION", "run the tests whose markers match"),
    ):
        add(short, long, dest="for_pytest", action=_PassOn, metavar=metavar, help=meaning)
    for short, long, meaning in (
        ("-x", "--exitfirst", "stop at the first failure"),
        ("-s", "--show-output", "show what the ranks print, as they print it"),
    ):
        add(short, long, dest="for_pytest", action=_PassOn, nargs=0, help=meaning)


class _PassOn(argparse.Action):
    """It keeps the option for pytest, in its short form."""

    def __call__(self, _parser: Any, args: argparse.Namespace, value: Any, _flag: str | None = None) -> None:
        args.for_pytest = [
            *(args.for_pytest or ()),
            self.option_strings[0],
            *([] if self.nargs == 0 else [value]),
        ]


def _nodes(parser: argparse.ArgumentParser) -> None:
    about = "Run the same command on each, with one secret in CI_LIB_NODE_TOKEN. Slurm and Kubernetes set the rest."
    add = parser.add_argument_group("several nodes", about).add_argument
    add("--nnodes", type=_number(*OPTIONS["nodes"].limits), metavar="N", help="the number of nodes")
    add(
        "--node-rank", type=_number(0, 9999), metavar="I", help="this one's number; node 0 writes the results"
    )
    add("--master-addr", metavar="HOST", help="where node 0 listens for the others")
    add("--master-port", type=_number(1, 65535), metavar="PORT", help="its port there")
    add(
        "--node-wait",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="for all nodes to come (default: 120)",
    )


def _reading(option: Option) -> dict[str, Any]:
    if option.kind is OptionKind.SWITCH:
        return {"action": "store_true", "default": None}
    readers = {
        OptionKind.COUNT: _number(*option.limits),
        OptionKind.COUNT_OR_AUTO: _number(*option.limits, or_auto=True),
        OptionKind.SECONDS: _seconds,
        OptionKind.BACKEND: _backend,
        OptionKind.LAUNCHER: _one_of(LAUNCHERS),
        OptionKind.CHIP: _one_of(emulation.CHIPS),
    }
    return {"type": readers[option.kind], "metavar": option.kind.value}


def _help(option: Option, default: float | None) -> str:
    text = option.help[0].lower() + option.help[1:].removesuffix(".")
    return f"{text} (default: {default:g})" if default else text


def _backend(text: str) -> str:
    from ci_lib.devices.families import BACKENDS

    return _one_of(BACKENDS)(text)


def _one_of(choices: Sequence[str]) -> Callable[[str], str]:
    def check(text: str) -> str:
        if text not in choices:
            raise argparse.ArgumentTypeError(f"unknown value {text!r}. {suggest(text, choices)}")
        return text

    return check


def _number(least: int, most: int, or_auto: bool = False) -> Callable[[str], int]:
    def check(text: str) -> int:
        if or_auto and text == "auto":
            return AUTO
        if not text.isdecimal() or not least <= int(text) <= most:
            auto = "auto, or " if or_auto else ""
            raise argparse.ArgumentTypeError(
                f"takes {auto}a whole number from {least} to {most}, not {text!r}"
            )
        return int(text)

    return check


def _file(text: str) -> str:
    if os.path.isdir(text):
        raise argparse.ArgumentTypeError(f"takes a file, and {text!r} is a folder")
    return text


def _seconds(text: str) -> float:
    try:
        return parse_duration(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count) <= 1000):
        raise argparse.ArgumentTypeError(f"takes I/N with I from 1 to N, such as 2/4, not {text!r}")
    return int(index), int(count)
