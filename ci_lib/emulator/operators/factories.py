"""torch's own factories. Programs replace those in `torch`: DeepSpeed's give other devices and dtypes than asked."""

import torch

_natives = torch._C._VariableFunctions
arange, empty, tensor, zeros = _natives.arange, _natives.empty, _natives.tensor, _natives.zeros
