"""The arithmetic of emulated chips.

Device memory is host memory. So each kernel of torch_npu that needs CANN is replaced by one that runs torch's CPU
kernel, or a formula of ours, on CPU views of the same memory. Everything else stays torch_npu's: views, allocation,
copies, autocast, its choice of an attention kernel, and its fallback for the operators that a chip lacks.

    registration.py   which kernels are replaced, and by what
    kernel.py         one call: it checks the devices, waits for the stream, computes and tells the observers
    deferral.py       queues a call instead, once its stream has stalled
    host_views.py     CPU views of device tensors, and the way back
    binding.py        passes a call's arguments to a formula; what the formula does not take is a gap
    randomness.py     numbers that follow the device's generator
    factories.py      `torch.empty` and its like, whatever the program has patched
    inductor.py       makes a gap of what would need a chip's compiler
    formulas/         the operators that have no CPU kernel, among them the fused `torch_npu.npu_*`
"""

from ci_lib.emulator.operators.kernel import observers
from ci_lib.emulator.operators.registration import install

__all__ = ["install", "observers"]
