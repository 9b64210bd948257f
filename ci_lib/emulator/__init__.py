"""Eight emulated Ascend chips, under the real torch_npu.

torch_npu calls CANN through shared libraries. `cann/` is a small CANN of our own, in C, whose device memory is host
memory. `prepare` builds it once and returns the variables that make a process load it.

    installed.py     checks torch and torch_npu
    cache.py         where a build is kept
    build.py         compiles `cann/`, with a stub for each function of CANN that it lacks (`symbols.py`)
    npu_smi.py       the emulated `npu-smi`
    import_hook.py   runs `activation.py` in each process that imports torch_npu
    library.py       the built library, for Python
    operators/       the arithmetic
    references.py    users' own arithmetic for their operators
    gaps/            what is not emulated, and how that becomes a skip

Every emulated process imports this file, so it imports nothing until it is called.
"""

from __future__ import annotations

TYPE_CHECKING = False  # `typing` is slow to import
if TYPE_CHECKING:
    from collections.abc import Callable

    from ci_lib.emulator.references import Function


def prepare(chip: str, say: Callable[[str], None]) -> dict[str, str]:
    """Return the variables to add for emulated chips of that generation. `say` is called if that takes a build."""
    import os

    from ci_lib.emulator import build, installed

    return build.variables(build.find_or_build(installed.find_torch_npu(), say), chip, os.environ)


def reference(operator: str) -> Callable[[Function], Function]:
    """Make the decorated function compute `operator`, such as "my_ops::scale", on emulated chips.

    The function takes the operator's arguments, with CPU tensors. On real chips it is never called.
    """
    from ci_lib.emulator import references

    return references.decorator_for(operator)
