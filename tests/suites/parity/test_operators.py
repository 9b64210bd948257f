"""Operators on the device against the CPU.

The reference is worked out in float64. So the CPU is judged too when it is the device, and is never
compared with itself.
"""

import pytest
import torch
from torch.nn import functional

from ci_lib import kit

pytestmark = pytest.mark.ranks(1, reuse=True)

FRACTAL_NZ, NC1HWC0 = 29, 3


@pytest.fixture(params=["float32", "float16", "bfloat16"])
def dtype(request, world):
    if request.param == "float16" and world.device.type == "cpu" and torch.__version__ < "2.2":
        pytest.skip("this torch has few float16 operators for the CPU")
    return getattr(torch, request.param)


@pytest.fixture
def internal_formats():
    torch.npu.config.allow_internal_format = True  # it cannot be read, and so cannot be put back


def check(operator, *pairs, **tolerances):
    references, operands = zip(*pairs)
    expected = operator(*(tensor.double() for tensor in references)).to(references[0].dtype)
    kit.assert_close(operator(*operands), expected, **tolerances)


@pytest.mark.parametrize("name", ["add", "sub", "mul", "div", "maximum"])
def test_broadcasting(world, dtype, name):
    for left, right in kit.BROADCAST_SHAPES:
        operands = kit.pair(left, dtype, world.device), kit.pair(right, dtype, world.device, low=1)
        check(getattr(torch, name), *operands)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "tanh", "sigmoid"])
def test_elementwise(world, dtype, name):
    check(getattr(torch, name), kit.pair((33, 65), dtype, world.device, low=0.1))


def test_softmax(world, dtype):
    check(lambda tensor: tensor.softmax(-1), kit.pair((33, 65), dtype, world.device))


def test_sum(world, dtype):
    check(lambda tensor: tensor.sum(-1), kit.pair((33, 65), dtype, world.device, low=0))


def test_matmul(world, dtype):
    operands = [kit.pair(shape, dtype, world.device, low=0, high=1) for shape in ((17, 8), (8, 33))]
    # Some kernels round after each product, and not only at the end.
    check(torch.matmul, *operands, rtol=max(8 * torch.finfo(dtype).eps, 1e-4))


@pytest.mark.parametrize("name", ["add", "mul", "eq", "bitwise_and"])
def test_whole_numbers(world, name):
    for shapes in kit.BROADCAST_SHAPES:
        references, operands = zip(*(kit.pair(shape, torch.int32, world.device) for shape in shapes))
        expected = getattr(torch, name)(*(tensor.long() for tensor in references))
        kit.assert_close(getattr(torch, name)(*operands), expected if name == "eq" else expected.int())


def test_linear_adds_its_bias_in_the_product(world):
    pairs = [kit.pair(shape, torch.float32, world.device, low=0, high=1) for shape in ((4, 8), (6, 8), (6,))]
    with kit.assert_operators(ran=["aten::addmm"], not_ran=["aten::add", "aten::add_"]):
        functional.linear(*(operand for _, operand in pairs))
    check(functional.linear, *pairs)


@pytest.mark.requires(backend="hccl")
@pytest.mark.ranks(1, reuse=False)
@pytest.mark.usefixtures("internal_formats")
@pytest.mark.parametrize("npu_format", [FRACTAL_NZ, NC1HWC0], ids=["FRACTAL_NZ", "NC1HWC0"])
def test_internal_format(world, npu_format):
    pairs = [kit.pair((2, 16, 32, 48), torch.float16, world.device, npu_format=npu_format) for _ in range(2)]
    check(torch.add, *pairs)
