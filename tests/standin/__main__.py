"""python -m tests.standin [DIR] [--env] [--cann VERSION]"""

import argparse
import shlex
from pathlib import Path

from tests.standin.build import build, folder
from tests.standin.host import DEFAULT_CANN, environment, install_npu_smi, select_cann


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m tests.standin", description="Builds the stand-in Ascend host."
    )
    parser.add_argument("folder", nargs="?", type=Path, default=folder(), help="default: %(default)s")
    parser.add_argument("--cann", default=DEFAULT_CANN, help="the CANN that DIR/cann/set_env.sh sets up")
    parser.add_argument("--env", action="store_true", help="print exports for a shell to eval")
    options = parser.parse_args()
    root = options.folder.resolve()
    build(root)
    install_npu_smi(root / "bin")
    select_cann(root, options.cann)
    if options.env:
        for name, value in environment(cann=options.cann, root=root).items():
            print(f"export {name}={shlex.quote(value)}")


main()
