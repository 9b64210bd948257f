"""`ci-lib carry`: what generated jobs run, to pass files on to other jobs and runs."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from ci_lib.host import carrying
from ci_lib.model.errors import Exit, UsageError
from ci_lib.platforms.scripts import RESULTS
from ci_lib.platforms.storage import Unavailable
from ci_lib.platforms.variables import ci_job


def run(args: argparse.Namespace) -> int:
    if not ci_job(os.environ).platform:
        raise UsageError("this command is for the jobs that `ci-lib gitlab` and `ci-lib github` write.")
    if args.failed_attempt:
        try:
            carrying.keep_attempt(Path(RESULTS), os.environ)
        except Unavailable as error:
            print(
                f"warning: if this job is retried, the report will lack this attempt: {error}.",
                file=sys.stderr,
            )
        return Exit.PASSED
    for notice in carrying.start_run(args.workflow, args.with_passes, os.environ):
        print(f"warning: {notice}", file=sys.stderr)
    return Exit.PASSED
