"""Formulas on CPU tensors, for the operators that torch cannot compute on the CPU as a chip does.

Those for `torch_npu.npu_*` follow the documentation of Ascend/op-plugin. None has been compared with a chip.
A formula names only the arguments that it covers: any other that differs from its default is a gap.
Like a chip, it computes in float32 and rounds once.
"""

from ci_lib.emulator.operators.formulas import (  # noqa: F401  (each adds its formulas to the table)
    activations,
    attention,
    convolution,
    experts,
    integers,
    losses,
    matrices,
    normalization,
    optimizers,
    recurrent,
    repetition,
)
from ci_lib.emulator.operators.formulas.table import find, operators

__all__ = ["find", "operators"]
