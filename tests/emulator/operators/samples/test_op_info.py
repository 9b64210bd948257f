"""The samples of torch's own tests give the same results and gradients on an emulated chip as on the CPU."""

import itertools
import os

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

EVERY = int(os.environ.get("OP_INFO_EVERY", "1"))
SAMPLES = 6
NOT_COMPARED = {
    "double": "torch_npu gives float32",
    "to": "torch_npu gives float32",
    "float_power": "torch_npu gives float32",
    "chalf": "a cast to complex32 is a gap",
    "as_strided.partial_views": "its samples read beyond their views, and a copy has no such memory",
    "tensor_split": "its second tensor must stay on the CPU",
    "sparse.sampled_addmm": "torch_npu has no such operator",
    "sparse.mm.reduce": "torch_npu has no such operator",
}


class NoticeRandomness(TorchDispatchMode):
    has_drawn = False

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.has_drawn |= torch.Tag.nondeterministic_seeded in operator.tags
        return operator(*args, **kwargs or {})


def on(device, value):
    def move(x):
        if isinstance(x, torch.Tensor):
            return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)
        return device if isinstance(x, (str, torch.device)) and str(x) == "cpu" else x

    return tree_map(move, value, is_leaf=lambda x: isinstance(x, torch.Size))


def results_and_gradients(info, device, sample):
    first, args, kwargs = on(device, (sample.input, sample.args, sample.kwargs))
    results = info.op(first, *args, **kwargs)
    inputs = [
        x for x in tree_leaves((first, args, kwargs)) if isinstance(x, torch.Tensor) and x.requires_grad
    ]
    outputs = tree_leaves(sample.output_process_fn_grad(results)) if inputs else []
    losses = [x.abs().sum() for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad]
    gradients = torch.autograd.grad(losses, inputs, allow_unused=True) if losses else ()
    return tree_leaves((results, gradients))


def other_forms(info, device, sample):
    first, args, kwargs = on(device, (sample.input, sample.args, sample.kwargs))
    found = []
    with torch.no_grad():
        result = info.op(first, *args, **kwargs)
        if (
            info.supports_out
            and isinstance(result, torch.Tensor)
            and result.numel()
            and not info.is_factory_function
        ):
            size = result.shape if info.name == "normal" else 0  # the CPU's own kernel cannot grow that one
            found.append(info.op(first, *args, **kwargs, out=result.new_empty(size)))
        if info.inplace_variant and not sample.broadcasts_input and result.dtype == first.dtype:
            info.inplace_variant(first, *args, **kwargs)
            found.append(first)
    return found


def dtype_of(info):
    dtypes = (torch.float32, torch.int64, torch.complex64)
    return next((dtype for dtype in dtypes if info.supports_dtype(dtype, "cpu")), None)


def is_compared(info):
    if info.full_name in NOT_COMPARED or info.name.startswith("jiterator"):  # those compile CUDA code
        return False
    return dtype_of(info) and not info.has_nondeterministic_output


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("info", [*filter(is_compared, op_db)][::EVERY], ids=lambda info: info.full_name)
def test_agrees_with_the_cpu(info):
    has_gradients = info.supports_autograd and dtype_of(info) != torch.int64
    samples = info.sample_inputs("cpu", dtype_of(info), requires_grad=has_gradients)
    # torch_npu refuses channels_last.
    samples = (sample for sample in samples if sample.kwargs.get("memory_format") != torch.channels_last)
    for sample in itertools.islice(samples, SAMPLES):
        with NoticeRandomness() as notice:
            results_and_gradients(info, "cpu", sample)
        for run in (results_and_gradients, other_forms):
            found, expected = run(info, "npu", sample), run(info, "cpu", sample)
            if notice.has_drawn:
                found, expected = (
                    [torch.zeros_like(x) for x in some if x is not None] for some in (found, expected)
                )
            assert_close(found, expected, atol=1e-4, rtol=1e-4, equal_nan=True, check_device=False)
