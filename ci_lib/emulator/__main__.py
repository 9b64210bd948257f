"""`eval "$(python -m ci_lib.emulator A2)"` gives a shell emulated chips."""

from __future__ import annotations

import argparse
import os
import shlex
import sys

from ci_lib.emulator import prepare
from ci_lib.linux import boot
from ci_lib.model.errors import CiLibError
from ci_lib.model.hardware.emulation import CHIPS


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m ci_lib.emulator", description="Prints the variables that give a shell emulated chips."
    )
    parser.add_argument("chip", choices=CHIPS)
    try:
        variables = prepare(parser.parse_args().chip, lambda text: print(text, file=sys.stderr))
    except CiLibError as error:
        print(error, file=sys.stderr)
        return error.exit_code
    variables["PYTHONPATH"] = boot.environment(os.environ)["PYTHONPATH"]
    for name, value in variables.items():
        print(f"export {name}={shlex.quote(value)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
