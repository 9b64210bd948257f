"""`ci-lib init`: a pipeline, a noxfile and the CI files for this repository. It overwrites nothing."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from ci_lib.cli import github, gitlab
from ci_lib.host import init
from ci_lib.model.errors import Exit, UsageError
from ci_lib.pipeline import find_root, load
from ci_lib.platforms.github import FOLDER
from ci_lib.platforms.gitlab import HEADER
from ci_lib.platforms.variables import GITHUB


def run(args: argparse.Namespace) -> int:
    root = find_root(Path.cwd())
    os.chdir(root)
    file, platform = Path(args.file), init.platform_of(root)
    if _is_taken(file):
        print(f"Kept {file}.")
    else:
        _write_pipeline(root, file if file.suffix in (".yml", ".yaml") else file / "ci.yml", platform)
    try:
        pipeline = load(file)
    except UsageError as error:
        raise UsageError(f"{error}\nIf {file} is not for ci-lib, run `ci-lib init -f ci-lib.yml`.") from None

    noxfile = init.noxfile_text(args.file)
    if not os.path.lexists("noxfile.py"):
        _create(Path("noxfile.py"), noxfile)
    else:
        print("Kept noxfile.py." + ("" if _has("noxfile.py", "ci_lib.nox") else f" Add to it:\n\n{noxfile}"))

    if platform != GITHUB:
        _write_gitlab_file(args.file)
    elif any(Path(FOLDER).glob("ci-lib-*.yml")):
        print(f"Kept {FOLDER}.")
    else:
        github.run(argparse.Namespace(file=args.file, check=False))
    print(f"Next: nox -s {next(iter(pipeline.suites))}")
    return Exit.PASSED


def _write_gitlab_file(file: str) -> None:
    is_foreign = os.path.lexists(gitlab.MAIN_FILE) and not _has(gitlab.MAIN_FILE, HEADER)
    output = gitlab.INCLUDED_FILE if is_foreign else gitlab.MAIN_FILE
    if os.path.lexists(output):
        print(f"Kept {output}.")
    else:
        gitlab.run(argparse.Namespace(file=file, output=output, check=False))
    if is_foreign and not _has(gitlab.MAIN_FILE, gitlab.INCLUDED_FILE):
        print(f"Kept {gitlab.MAIN_FILE}. Add to it: `include: {gitlab.INCLUDED_FILE}`")


def _write_pipeline(root: Path, path: Path, platform: str) -> None:
    tests, source = init.find_tests(root), init.own_source(root)
    if not tests:
        raise UsageError(f"{root} has no test_*.py or *_test.py. Write a first test, and run this again.")
    _create(path, init.pipeline_text(root, tests, source, platform))
    if source.startswith(("/", "git+file:")):
        print(f"CI jobs will install ci-lib from {source}. If they cannot reach it, change `install`.")


def _is_taken(path: Path) -> bool:
    if path.is_dir():
        return any(entry.suffix.lower() in (".yml", ".yaml") for entry in path.iterdir())
    return os.path.lexists(path)


def _has(file: str, text: str) -> bool:
    return os.path.isfile(file) and text.encode() in Path(file).read_bytes()


def _create(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}. Check its folder's permissions.") from None
    print(f"Wrote {path.absolute()}.")
