"""torch's own operators on an emulated chip. Every test here passes."""

import copy
import itertools
import warnings

import pytest
import torch
import torch_npu
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from ci_lib.emulator import operators


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def ones(*shape):
    return torch.ones(shape, device="npu")


def train(model, optimizer, x, steps=3):
    for _ in range(steps):
        optimizer.zero_grad()
        result = model(x)
        (result[0] if isinstance(result, tuple) else result).sin().mean().backward()
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0), (5, 2, 16)),
        (lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2)), (2, 2, 6, 6)),
        (lambda: nn.Sequential(nn.Conv2d(2, 2, 3, groups=2), nn.ConvTranspose2d(2, 3, 2)), (2, 2, 6, 6)),
        (lambda: nn.LSTM(4, 6, 2, bidirectional=True), (5, 2, 4)),
        (lambda: nn.GRU(4, 6, 2), (5, 2, 4)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 3)), (2, 5, 4)),
    ],
)
def test_a_model_trains_as_on_the_cpu(make, shape):
    model, x = make(), torch.randn(shape)
    twin = copy.deepcopy(model).npu()
    found = train(twin, torch.optim.SGD(twin.parameters(), 0.5), x.npu())
    assert_close(found, train(model, torch.optim.SGD(model.parameters(), 0.5), x), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda parameters: torch.optim.AdamW(parameters, 0.1, foreach=True),
        lambda parameters: torch.optim.AdamW(parameters, 0.1, fused=True),
        lambda parameters: torch_npu.optim.NpuFusedAdamW(parameters, 0.1),
    ],
)
def test_optimizers(make):
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    twin = copy.deepcopy(model).npu()
    expected = train(model, torch.optim.AdamW(model.parameters(), 0.1), x)
    assert_close(train(twin, make(twin.parameters()), x.npu()), expected, atol=1e-5, rtol=1e-4)


def test_autocast_is_the_devices_alone():
    with torch.autocast("npu", torch.bfloat16):
        assert (ones(2, 2) @ ones(2, 2)).dtype == torch.bfloat16
    with torch.autocast("cpu", torch.bfloat16):
        assert (ones(2, 2) @ ones(2, 2)).dtype == torch.float32


def test_a_scaler_skips_the_step_that_overflows():
    weight, scaler = nn.Parameter(ones(2)), torch.amp.GradScaler("npu", init_scale=4.0)
    optimizer = torch.optim.SGD([weight], 0.25)
    for factor in (float("inf"), 1.0):
        optimizer.zero_grad()
        scaler.scale(weight.sum() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
    assert (weight.tolist(), scaler.get_scale()) == ([0.75, 0.75], 2.0)


@pytest.mark.parametrize(
    "mix",
    [
        lambda: ones(3) * torch.ones(3),
        lambda: ones(1) * torch.ones(1),
        lambda: torch.tensor(1.0).add_(ones()),
        lambda: torch.cat([ones(3), torch.ones(3)]),
        lambda: torch.add(ones(3), 1, out=torch.empty(3)),
        lambda: ones(3).masked_fill(torch.ones(3, dtype=torch.bool), 0),
        lambda: functional.embedding(torch.tensor([0]), ones(3, 2)),
        lambda: torch.ones(3)[torch.tensor([0]).npu()],
        lambda: torch._foreach_add_([ones(3)], [torch.ones(3)]),
        lambda: ones(3) + torch.ones(3, device="npu:1"),
    ],
)
def test_devices_do_not_mix(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix()


def test_scalars_indices_and_lengths_may_be_on_the_cpu():
    x = torch.arange(4.0, device="npu")
    x[torch.tensor([True, False, False, False])] = 7
    assert (torch.tensor(2) * x)[torch.tensor([0, 3])].tolist() == [14, 6]
    assert nn.utils.rnn.pack_padded_sequence(ones(3, 2), torch.tensor([3, 1])).batch_sizes.tolist() == [
        2,
        1,
        1,
    ]


def test_a_chips_scalar_can_be_put_into_a_tensor_of_the_host():
    losses = torch.zeros(3)
    losses[torch.tensor([0, 2])] = ones(2).sum()
    assert losses.tolist() == [2, 0, 2]
    with pytest.raises(RuntimeError, match="device"):
        losses[torch.tensor([0, 2])] = ones(2)


def test_lists_are_copied_between_devices():
    there, back = [torch.empty(2, device="npu")], [torch.empty(2)]
    torch._foreach_copy_(there, [torch.ones(2)])
    torch._foreach_copy_(back, there)
    assert back[0].tolist() == [1, 1]


def test_an_operator_runs_on_its_tensors_chip():
    assert (torch.ones(2, device="npu:1") + 1).device == torch.device("npu:1")
    assert torch.npu.current_device() == 0


@pytest.mark.parametrize("size", [0, 2, 6, 50])
def test_out_gets_the_results_shape(size):
    out = torch.empty(size, device="npu")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        assert torch.add(ones(2, 3), 1, out=out) is out
    assert out.tolist() == [[2] * 3] * 2


def test_writes_stay_inside_their_view():
    base = torch.zeros(3, 4, device="npu")
    base[1:, ::2].add_(1)
    torch.mul(ones(3), 5, out=base[:, 3])
    assert base.tolist() == [[0, 0, 0, 5], [1, 0, 1, 5], [1, 0, 1, 5]]


def test_the_programs_own_errors_stay_errors():
    x = ones(4)
    with pytest.raises(RuntimeError, match="single memory location"):
        x[1:].add_(x[:-1])
    with pytest.raises(RuntimeError, match="must match"):
        torch.add(x.half(), ones(3), out=ones(4))
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="not allocated"):
        x.sum()


def test_habits_of_torch_npu():
    assert ones(2).double().dtype == torch.float32
    assert (ones(2, 3).t() * 2).is_contiguous()
    assert torch.tensor([6, 7]).npu().div_(2).tolist() == [3, 3]
    assert torch.histc(torch.tensor([0, 2, 2]).npu(), 3, 0, 3).tolist() == [1, 0, 2]
    assert torch.hypot(ones(1) * 3, ones(1) * 4).item() == 5  # a chip lacks it, so torch_npu's fallback runs


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("npu_format", [0, 2, 3, 29])
def test_a_format_changes_no_value(npu_format):
    x = torch.randn(2, 3, 4, 5)
    cast = torch_npu.npu_format_cast(x.npu(), npu_format)
    assert cast.cpu().equal(x)
    assert (cast * 2).cpu().equal(x * 2)


def test_conjugated_tensors():
    x = torch.randn(3, 3, dtype=torch.complex64)
    assert_close((x.npu().mH @ x.npu() + x.npu().conj()).cpu(), x.mH @ x + x.conj())


def test_a_factory_meets_the_allocators_limit():
    with pytest.raises(torch.OutOfMemoryError):
        torch.zeros(1 << 38, device="npu")


def test_modes_see_only_the_programs_operators():
    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(str(operator))
            return operator(*args, **kwargs or {})

    seen, x = [], ones(2, 2)
    with Record(), torch.device("npu"):
        assert (x @ x + 1).is_npu
    assert seen == ["aten.matmul.default", "aten.add.Tensor"]


def test_the_programs_patches_do_not_reach_a_kernel(monkeypatch):
    x = ones(1, 1, 2, 4)
    for name in ("empty", "zeros", "arange", "tensor"):  # as deepspeed.zero.Init does
        monkeypatch.setattr(torch, name, None)
    assert functional.scaled_dot_product_attention(x, x, x, is_causal=True).sum().item() == 8


def test_dynamo_compiles_only_the_programs_own_code():
    def backend(graph, inputs):
        compiled.append([node.name for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    @torch.compiler.disable(recursive=False)
    def uncompiled(x):
        return (x * 3 + torch.zeros(2, device="npu")).mean()

    compiled = []
    assert torch.compile(lambda x: uncompiled(x.neg()).abs(), backend=backend)(ones(2)).item() == 3
    assert compiled == [["neg"], ["abs_1"]]


def test_function_transforms():
    x = torch.randn(3, 4)
    gradient = torch.func.vmap(torch.func.grad(lambda row: row.softmax(0).square().sum()))
    assert_close(gradient(x.npu()).cpu(), gradient(x))


def test_inference_mode():
    with torch.inference_mode():
        assert functional.l1_loss(ones(2).mul_(3), ones(2)).item() == 2


MATMUL_SHAPES = [(4,), (4, 4), (1, 4, 4), (3, 4, 4), (2, 1, 4, 4)]


def test_matmuls_gradients_have_the_shapes_that_torch_npu_tells_dtensor():
    for left, right in itertools.product(MATMUL_SHAPES, repeat=2):
        operands = [ones(*left) @ ones(*right), ones(*left), ones(*right)]
        found = torch.ops.aten.matmul_backward(*operands, [True, True])
        declared = torch.ops.aten.matmul_backward(*(tensor.to("meta") for tensor in operands), [True, True])
        assert [grad.shape for grad in found] == [grad.shape for grad in declared], (left, right)


def test_second_derivatives_of_matmul():
    def penalty_gradients(a, b):
        first = torch.autograd.grad((a @ b).sin().sum(), [a, b], create_graph=True)
        return [
            grad.cpu() for grad in torch.autograd.grad(sum(grad.square().sum() for grad in first), [a, b])
        ]

    for shapes in itertools.product(MATMUL_SHAPES, repeat=2):
        a, b = (torch.randn(shape, requires_grad=True) for shape in shapes)
        assert_close(penalty_gradients(a.npu(), b.npu()), penalty_gradients(a, b), atol=1e-3, rtol=1e-4)


def test_observers_get_the_devices_tensors():
    x, seen = ones(2), []
    operators.observers.append(lambda *call: seen.append(call))
    try:
        result = x.neg()
    finally:
        operators.observers.pop()
    [(operator, args, _, given)] = seen
    assert (operator, args[0] is x, given is result) == (torch.ops.aten.neg.default, True, True)


DRAWS = [
    lambda: torch.randn(64, device="npu"),
    lambda: torch.randint(99, (64,), device="npu"),
    lambda: torch.randperm(64, device="npu"),
    lambda: functional.dropout(ones(64)),
    lambda: torch.multinomial(ones(99), 64),
    lambda: torch.bernoulli(ones(64) / 2),
    lambda: functional.scaled_dot_product_attention(*[ones(1, 1, 64, 4)] * 3, dropout_p=0.5),
]


@pytest.mark.parametrize("draw", DRAWS)
def test_random_numbers_follow_the_devices_generator(draw):
    torch.npu.manual_seed(5)
    on_cpu, first, state = torch.get_rng_state(), draw(), torch.npu.get_rng_state()
    with torch.random.fork_rng([0], device_type="npu"):
        second = draw()
    assert not first.equal(second)
    assert draw().equal(second)
    assert torch.get_rng_state().equal(on_cpu)
    torch.default_generator.manual_seed(1)
    torch.npu.set_rng_state(state)
    assert draw().equal(second)
    torch.npu.manual_seed(5)
    assert draw().equal(first)
    torch.npu.manual_seed(5 + (1 << 63))
    assert not draw().equal(first)


def test_a_generator_of_ones_own():
    state = torch.npu.get_rng_state()
    first, second = (
        torch.rand(8, device="npu", generator=torch.Generator("npu").manual_seed(3)) for _ in "ab"
    )
    assert first.equal(second)
    assert torch.npu.get_rng_state().equal(state)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(8, device="npu", generator=torch.Generator())


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_drops_the_same_elements_again(use_reentrant):
    x = ones(64).requires_grad_()
    result = checkpoint(lambda x: functional.dropout(x) * x, x, use_reentrant=use_reentrant)
    result.sum().backward()
    assert x.grad.equal(2 * result)
    assert set(result.tolist()) == {0, 2}


@pytest.mark.ranks(2)
def test_sync_batch_norm_is_batch_norm_of_the_whole(world):
    torch.manual_seed(0)
    whole, plain, synced = (
        torch.randn(5, 3, 4, requires_grad=True),
        nn.BatchNorm1d(3),
        nn.SyncBatchNorm(3).npu(),
    )
    mine, factors = slice(0, 2) if world.rank else slice(2, 5), torch.randn(5, 3, 4)
    part = whole.detach()[mine].npu().requires_grad_()
    found, expected = synced(part), plain(whole)
    found.backward(factors[mine].npu())
    expected.backward(factors)
    assert_close(
        [found.cpu(), part.grad.cpu(), synced.running_var.cpu()],
        [expected[mine], whole.grad[mine], plain.running_var],
    )


@pytest.mark.ranks(2)
def test_dtensor(world):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    torch.manual_seed(0)
    mesh, x, index = world.mesh(tp=2), torch.randn(4, 6, requires_grad=True), torch.randint(6, (4, 2))
    sharded = distribute_tensor(x.detach().npu(), mesh, [Shard(0)]).requires_grad_()
    sharded.softmax(1).gather(1, distribute_tensor(index.npu(), mesh, [Shard(0)])).sum().backward()
    x.softmax(1).gather(1, index).sum().backward()
    assert_close(sharded.grad.full_tensor().cpu(), x.grad)

    first, second = torch.rand_like(sharded).full_tensor().chunk(2)
    assert not first.equal(second)
    copies = [None, None]
    same = torch.rand_like(sharded.redistribute(mesh, [Replicate()]))
    torch.distributed.all_gather_object(copies, same.to_local().tolist())
    assert copies[0] == copies[1]
