"""`ci-lib github`: writes the workflows of GitHub Actions, or checks that they are up to date."""

from __future__ import annotations

import argparse
from pathlib import Path

from ci_lib.host import ci_files
from ci_lib.model.errors import Exit, UsageError
from ci_lib.pipeline import load
from ci_lib.platforms import github


def run(args: argparse.Namespace) -> int:
    pipeline = load(Path(args.file))
    setting, graphs = ci_files.graphs_of(pipeline, pipeline.github, "github")
    folder = pipeline.root / github.FOLDER
    files = {folder / name: text for name, text in github.generate(setting, graphs).items()}
    ci_files.print_warnings(setting)
    try:
        for path in (path for path in files if ci_files.is_foreign(path, github.HEADER)):
            raise UsageError(
                f"{path} was not written by ci-lib, so it stays as it is. Rename it, or the workflow."
            )
        # The first line names the pipeline, so the files of another one stay.
        first_line = next(iter(files.values())).partition("\n")[0] + "\n"
        ours = (
            path for path in sorted(folder.glob("ci-lib-*.yml")) if ci_files.read(path).startswith(first_line)
        )
        outdated = [path for path in ours if path not in files]
        if args.check:
            states = [ci_files.is_current(path, files.get(path, "")) for path in (*files, *outdated)]
            return Exit.PASSED if all(states) else Exit.FAILED
        for path, text in files.items():
            ci_files.write(path, text)
        for path in outdated:
            path.unlink()
            print(f"Removed {path}, whose workflow is gone.")
    except OSError as error:
        raise UsageError(f"Cannot use {error.filename}: {error.strerror}. Check its permissions.") from None
    return Exit.PASSED
