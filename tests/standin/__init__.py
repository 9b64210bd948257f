"""A host with real Ascend chips, as far as ci-lib can tell: the emulator, behind the faults that our tests inject.

Build it with `python -m tests.standin`, then add `environment()` to the variables of a child process. Such a process
has no operators but the library's own copies and casts. For `--emulate`, add `torch_npu_only()` instead.
"""

from tests.standin.build import folder
from tests.standin.chip_log import Opening, openings
from tests.standin.host import environment, install_cann, install_npu_smi, torch_npu_only

__all__ = [
    "Opening",
    "environment",
    "folder",
    "install_cann",
    "install_npu_smi",
    "openings",
    "torch_npu_only",
]
