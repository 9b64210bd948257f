"""Each test is skipped. Its docstring is the gap's name."""

import contextlib
import subprocess
import sys

import torch
import torch_npu


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device="npu")


def test_an_operator_with_no_formula():
    """npu_mish"""
    with contextlib.suppress(Exception):
        torch_npu.npu_mish(ones(2))


def test_an_argument_that_the_formula_does_not_take():
    """npu_fusion_attention with sink"""
    torch_npu.npu_fusion_attention(*[ones(1, 1, 2, 4)] * 3, 1, "BNSD", sink=ones(1))


def test_a_size_that_needs_a_chip():
    """npu_fusion_attention with more than two billion scores"""
    torch_npu.npu_fusion_attention(*[ones(1, 1, 1 << 16, 4)] * 3, 1, "BNSD")


def test_an_argument_that_a_users_reference_does_not_take():
    """npu_iou with mode"""
    torch_npu.npu_iou(ones(1), ones(1), 1)


def test_a_value_that_the_formula_does_not_cover():
    """npu_fusion_attention with pre_tockens or next_tockens that disagree with atten_mask"""
    mask = ones(2, 2, dtype=torch.bool).logical_not()
    torch_npu.npu_fusion_attention(*[ones(1, 1, 2, 4)] * 3, 1, "BNSD", atten_mask=mask, next_tockens=0)


def test_dtypes_that_the_cpu_refuses():
    """aten::mm of bfloat16 and float32"""
    torch.mm(ones(2, 2), ones(2, 2, dtype=torch.bfloat16))


def test_inductor():
    """torch.compile with Inductor"""
    torch.compile(lambda x: x.sin() + 1)(ones(2))


def test_compiled_operators():
    """jit_compile=True"""
    ones(1)
    try:
        torch.npu.set_compile_mode(jit_compile=True)
    finally:
        torch.npu.set_compile_mode(jit_compile=False)


def test_compiled_operators_before_a_chip_is_opened():
    """jit_compile=True"""
    code = "import torch; torch.npu.set_compile_mode(jit_compile=True); torch.ones(1, device='npu')"
    subprocess.run([sys.executable, "-c", code], check=False)
