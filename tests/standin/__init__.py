"""A stand-in for an Ascend host, on which the real torch_npu runs. CONTRIBUTING.md says what it proves.

Build it with `python -m tests.standin`, then add `environment()` to the variables of a child process.
"""

from tests.standin.build import folder, is_built
from tests.standin.chip_log import Opening, openings
from tests.standin.host import environment, install_cann, install_npu_smi

__all__ = ["Opening", "environment", "folder", "install_cann", "install_npu_smi", "is_built", "openings"]
