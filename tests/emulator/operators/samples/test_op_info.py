"""The samples of torch's own tests give the same results and gradients on an emulated chip as on the CPU."""

import itertools
import os

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map

EVERY = int(os.environ.get("OP_INFO_EVERY", "1"))
SAMPLES = 6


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
        if info.supports_out and isinstance(result, torch.Tensor) and not info.is_factory_function:
            found.append(info.op(first, *args, **kwargs, out=result.new_empty(0)))
        if info.inplace_variant and not sample.broadcasts_input and result.dtype == first.dtype:
            info.inplace_variant(first, *args, **kwargs)
            found.append(first)
    return found


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("info", op_db[::EVERY], ids=lambda info: info.full_name)
def test_agrees_with_the_cpu(info):
    dtypes = [
        dtype for dtype in (torch.float32, torch.int64, torch.complex64) if info.supports_dtype(dtype, "cpu")
    ]
    if not dtypes or info.has_nondeterministic_output:
        pytest.skip("the CPU has no result to compare with")
    has_gradients = info.supports_autograd and dtypes[0] != torch.int64
    for sample in itertools.islice(
        info.sample_inputs("cpu", dtypes[0], requires_grad=has_gradients), SAMPLES
    ):
        for run in (results_and_gradients, other_forms):
            expected = run(info, "cpu", sample)
            torch.npu.manual_seed(12345)
            found = run(info, "npu", sample)
            if torch.npu.default_generators[0].get_offset():  # it is random
                assert [x.shape for x in found if x is not None] == [
                    x.shape for x in expected if x is not None
                ]
            else:
                assert_close(found, expected, atol=1e-4, rtol=1e-4, equal_nan=True, check_device=False)
