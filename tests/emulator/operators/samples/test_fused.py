"""Each fused operator against a second statement of its documented formula, in float64. Every test here passes."""

import math

import numpy
import pytest
import torch
import torch_npu
from torch.nn import functional
from torch.testing import assert_close

from ci_lib.emulator.operators import formulas

TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: 5e-2}


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _attention_takes_few_rows_at_a_time(monkeypatch):
    monkeypatch.setattr(formulas.attention, "MOST_SCORES", 80)


def agree(fused, stated, *shapes, dtype=torch.float32, backward=True):
    """Compare the results, and the gradients of all inputs."""
    inputs = [torch.randn(shape).to(dtype) for shape in shapes]
    on_chip = [x.npu().requires_grad_(backward) for x in inputs]
    exact = [x.double().requires_grad_() for x in inputs]
    found, expected = [fused(*on_chip)], [stated(*exact)]
    if backward:
        grad = torch.randn(expected[0].shape).to(dtype)
        found += torch.autograd.grad(found[0], on_chip, grad.npu())
        expected += torch.autograd.grad(expected[0], exact, grad.double())
    assert {x.dtype for x in found} == {dtype}
    assert_close([x.cpu().double() for x in found], expected, atol=TOLERANCES[dtype], rtol=TOLERANCES[dtype])


both_dtypes = pytest.mark.parametrize("dtype", TOLERANCES)


@both_dtypes
@pytest.mark.parametrize("shape", [(8,), (3, 8)])
def test_rms_norm(shape, dtype):
    def stated(x, gamma):
        return functional.rms_norm(x, shape, gamma, 0.1)

    agree(lambda x, gamma: torch_npu.npu_rms_norm(x, gamma, 0.1)[0], stated, (2, 3, 8), shape, dtype=dtype)
    agree(
        lambda a, b, gamma: torch_npu.npu_add_rms_norm(a, b, gamma, 0.1)[0],
        lambda a, b, gamma: stated(a + b, gamma),
        *[(2, 3, 8), (2, 3, 8), shape],
        dtype=dtype,
        backward=False,
    )


@both_dtypes
@pytest.mark.parametrize(
    ("fused", "stated"),
    [
        (torch_npu.npu_swiglu, lambda x: x[:, :3] / (1 + (-x[:, :3]).exp()) * x[:, 3:]),
        (lambda x: torch_npu.npu_swiglu(x, 0), lambda x: x[:2] / (1 + (-x[:2]).exp()) * x[2:]),
        (torch_npu.npu_silu, lambda x: x / (1 + (-x).exp())),
        (torch_npu.npu_fast_gelu, lambda x: x / (1 + (-1.702 * x).exp())),
        (torch_npu.npu_gelu, lambda x: x * (1 + (x / 2**0.5).erf()) / 2),
        (
            lambda x: torch_npu.npu_gelu(x, approximate="tanh"),
            lambda x: x * (1 + ((2 / math.pi) ** 0.5 * (x + 0.044715 * x**3)).tanh()) / 2,
        ),
    ],
)
def test_activations(fused, stated, dtype):
    agree(fused, stated, (4, 6), dtype=dtype)


@both_dtypes
@pytest.mark.parametrize(("mode", "pairs"), [("half", [(0, 2), (1, 3)]), ("interleave", [(0, 1), (2, 3)])])
def test_rotary_mul(mode, pairs, dtype):
    turn = torch.zeros(4, 4, dtype=torch.float64)
    for first, second in pairs:
        turn[second, first], turn[first, second] = -1, 1
    agree(
        lambda x, cos, sin: torch_npu.npu_rotary_mul(x, cos, sin, mode),
        lambda x, cos, sin: x * cos + x @ turn * sin,
        *[(2, 3, 5, 4), (1, 1, 5, 4), (1, 1, 5, 4)],
        dtype=dtype,
    )


@both_dtypes
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_cross_entropy(reduction, dtype):
    target, weight = torch.tensor([3, 0, 1, 4]), torch.rand(5)
    counted = weight[target].double() * (target != 1)

    def stated(x):
        losses = counted * (x.exp().sum(1).log() - x[range(4), target])
        return {"none": losses, "sum": losses.sum()[None], "mean": losses.sum()[None] / counted.sum()}[
            reduction
        ]

    def fused(x):
        return torch_npu.npu_cross_entropy_loss(x, target.npu(), weight.npu(), reduction, ignore_index=1)[0]

    agree(fused, stated, (4, 5), dtype=dtype)


def test_products():
    agree(torch_npu.npu_linear, functional.linear, (4, 3), (5, 3), (5,))
    a, b = torch.randn(2, 3, 3).half(), torch.randn(2, 3, 3).half()
    x, y, exact = a.npu(), b.npu(), a.float() @ b.float()
    found = [
        torch.mm(x[0], y[0], torch.float32),
        torch.bmm(x, y, torch.float32),
        torch.addmm(x[0], x[0], y[0], torch.float32, beta=2),
        torch.baddbmm(x, x, y, torch.float32, alpha=3),
    ]
    assert_close([z.cpu() for z in found], [exact[0], exact, 2 * a[0] + exact[0], a + 3 * exact])


# Attention

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
FROM_BNSD = {
    "BNSD": lambda x: x,
    "BSND": lambda x: x.transpose(1, 2),
    "BSH": lambda x: x.transpose(1, 2).flatten(2),
    "SBH": lambda x: x.permute(2, 0, 1, 3).flatten(2),
}
SHAPES = [(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 4)]  # two heads share each key, and the values are narrower


def attention(q, k, v, sees=lambda row, column: True, bias=0):
    allowed = torch.tensor(
        [[sees(row, column) for column in range(k.shape[-2])] for row in range(q.shape[-2])]
    )
    added = torch.zeros(allowed.shape, dtype=q.dtype).masked_fill(~allowed, -math.inf) + bias
    return functional.scaled_dot_product_attention(q, k, v, added, scale=0.3, enable_gqa=True)


@both_dtypes
@pytest.mark.parametrize("layout", FROM_BNSD)
def test_attention_layouts(layout, dtype):
    def fused(*inputs):
        return torch_npu.npu_fusion_attention(*map(FROM_BNSD[layout], inputs), 4, layout, scale=0.3)[0]

    agree(fused, lambda *inputs: FROM_BNSD[layout](attention(*inputs)), *SHAPES, dtype=dtype)


@pytest.mark.parametrize(
    ("mask", "options", "sees"),
    [
        (torch.eye(3, 5).byte(), {}, lambda row, column: row != column),
        (TRIANGLE[:3, :5], {"next_tockens": 0}, lambda row, column: column <= row),
        (torch.eye(3, 5).bool(), {"sparse_mode": 1, "next_tockens": 0}, lambda row, column: row != column),
        (TRIANGLE, {"sparse_mode": 2}, lambda row, column: column <= row),
        (TRIANGLE, {"sparse_mode": 3}, lambda row, column: column <= row + 2),
        (
            TRIANGLE,
            {"sparse_mode": 4, "pre_tockens": 1, "next_tockens": 0},
            lambda row, column: 1 <= column - row <= 2,
        ),
        (TRIANGLE[:5, :3].T, {"inner_precise": 2}, lambda row, column: column >= row),
        (
            torch.tensor([[True] * 5, [False] * 5, [False] * 5]),
            {"inner_precise": 2},
            lambda row, column: row > 0,
        ),
        (None, {"sparse_mode": 3}, lambda row, column: True),
    ],
)
def test_attention_masks(mask, options, sees):
    def fused(*inputs):
        given = None if mask is None else mask.npu()
        return torch_npu.npu_fusion_attention(*inputs, 4, "BNSD", atten_mask=given, scale=0.3, **options)[0]

    agree(fused, lambda *inputs: attention(*inputs, sees), *SHAPES)


@pytest.mark.parametrize("rows", [1, 3])
def test_attention_scales_its_bias(rows):
    agree(
        lambda q, k, v, pse: torch_npu.npu_fusion_attention(q, k, v, 4, "BNSD", pse, scale=0.3)[0],
        lambda q, k, v, pse: attention(q, k, v, bias=0.3 * pse),
        *SHAPES,
        (1, 4, rows, 5),
    )


@pytest.mark.parametrize("softmax_layout", ["", "TND"])
def test_attention_over_packed_sequences(softmax_layout):
    def fused(*inputs):
        ends = {"actual_seq_qlen": [2, 2, 5, 0], "actual_seq_kvlen": [2, 2, 5, 0]}
        causal = {"atten_mask": TRIANGLE.npu(), "sparse_mode": 3, "softmax_layout": softmax_layout}
        return torch_npu.npu_fusion_attention(*inputs, 4, "TND", scale=0.3, **ends, **causal)[0]

    def stated(*inputs):
        heads_first = (x.transpose(0, 1) for x in inputs)
        return attention(
            *heads_first, lambda row, column: column <= row and (row < 2) == (column < 2)
        ).transpose(0, 1)

    agree(fused, stated, (5, 4, 8), (5, 2, 8), (5, 2, 8))


def test_attention_drops_the_same_weights_in_both_passes():
    def fused(q, k, v):
        torch.npu.manual_seed(1)
        return torch_npu.npu_fusion_attention(q, k, v, 2, "BNSD", keep_prob=0.75)[0]

    # With equal scores and the identity as values, the result shows which weights were kept.
    zeros = torch.zeros(1, 2, 16, 16).npu()
    kept = fused(zeros, zeros, torch.eye(16).expand(1, 2, 16, 16).npu()).cpu() > 0
    assert 0.65 < kept.float().mean() < 0.85
    agree(fused, lambda q, k, v: (q @ k.mT).softmax(-1) * kept / 0.75 @ v, *[(1, 2, 16, 4)] * 3)


def test_attention_backward_of_one_block_of_a_ring():
    q, k, v, grad = (torch.randn(1, 2, 6, 4).npu().requires_grad_() for _ in range(4))
    out, maxima, sums, *_ = torch_npu.npu_fusion_attention(q, k, v, 2, "BNSD")
    assert_close((maxima + sums.log()).cpu(), (q @ k.mT).logsumexp(-1, True).expand(1, 2, 6, 8).cpu())
    whole = torch.autograd.grad(out, [k, v], grad)
    saved = {"softmax_max": maxima, "softmax_sum": sums, "attention_in": out}
    block = torch_npu.npu_fusion_attention_grad(q, k[:, :, :3], v[:, :, :3], grad, 2, "BNSD", **saved)
    assert_close([x.cpu() for x in block[1:3]], [x[:, :, :3].cpu() for x in whole])


@both_dtypes
@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": torch.eye(3, 5).bool()}])
def test_torchs_attention(options, dtype):
    def run(q, k, v):
        moved = {
            name: value.to(q.device) if name == "attn_mask" else value for name, value in options.items()
        }
        return functional.scaled_dot_product_attention(q, k, v, enable_gqa=True, **moved)

    agree(run, run, *SHAPES, dtype=dtype)


# Experts

CHOICES = [[2, 0], [0, 1], [2, 1], [0, 2]]


@both_dtypes
@pytest.mark.parametrize("limit", [None, 5, -1])
def test_tokens_go_to_their_experts_and_back(limit, dtype):
    places = sorted((expert, token, k) for token, row in enumerate(CHOICES) for k, expert in enumerate(row))[
        :limit
    ]

    def fused(tokens, factors, probs):
        rows, back = torch_npu.npu_moe_token_permute(tokens, torch.tensor(CHOICES).int().npu(), limit)
        return torch_npu.npu_moe_token_unpermute(rows * factors, back, probs)

    def stated(tokens, factors, probs):
        result = torch.zeros_like(tokens)
        for row, (_, token, k) in enumerate(places):
            result[token] += tokens[token] * factors[row] * probs[token, k]
        return result

    agree(fused, stated, (4, 3), (len(places), 3), (4, 2), dtype=dtype)


def test_unpermute_undoes_permute():
    def fused(tokens):
        return torch_npu.npu_moe_token_unpermute(
            *torch_npu.npu_moe_token_permute(tokens, torch.tensor(CHOICES).npu())
        )

    agree(fused, lambda tokens: tokens.repeat_interleave(2, 0), (4, 3))


@both_dtypes
@pytest.mark.parametrize(("kind", "groups"), [(0, [2, 2, 5]), (1, [2, 0, 3])])
def test_grouped_matmul(kind, groups, dtype):
    expert_of = torch.tensor([0, 0, 2, 2, 2])
    options = {"group_list": torch.tensor(groups).npu(), "group_list_type": kind, "split_item": 2}
    agree(
        lambda x, w, bias: torch_npu.npu_grouped_matmul([x], [w], bias=[bias], group_type=0, **options)[0],
        lambda x, w, bias: torch.einsum("mk,mkn->mn", x, w[expert_of]) + bias[expert_of],
        *[(5, 4), (3, 4, 6), (3, 6)],
        dtype=dtype,
        backward=False,
    )
    agree(
        lambda x, dy: torch_npu.npu_grouped_matmul([x.T], [dy], group_type=2, **options)[0],
        lambda x, dy: torch.einsum("me,mk,mn->ekn", functional.one_hot(expert_of).double(), x, dy),
        *[(5, 4), (5, 6)],
        dtype=dtype,
        backward=False,
    )


def test_grouped_matmul_adds_to_a_total():
    def fused(total, x, dy):
        torch_npu.npu_grouped_matmul_add_(total, x, dy, torch.tensor([2, 2, 5]).npu())
        return total

    def stated(total, x, dy):
        groups = functional.one_hot(torch.tensor([0, 0, 2, 2, 2])).double()
        return total + torch.einsum("tg,ti,tj->gij", groups, x, dy).flatten(0, 1)

    agree(fused, stated, (12, 3), (5, 4), (5, 3), backward=False)


def test_batched_product_and_transpose():
    agree(
        lambda a, b: torch_npu.npu_bmmV2(a, b, []), lambda a, b: (a[..., None] * b).sum(2), (2, 3, 4), (4, 5)
    )
    agree(
        lambda x: torch_npu.npu_transpose(x, [2, 0, 1]), lambda x: x.movedim(2, 0), (2, 3, 4), backward=False
    )


@pytest.mark.parametrize(("repeats", "dim"), [(2, None), (3, -1), (torch.tensor([2, 0, 1]), 1)])
def test_repeat_interleave_keeps_torch_npus_derivative(repeats, dim):
    def repeat(x):
        repeated = x.repeat_interleave(repeats if isinstance(repeats, int) else repeats.to(x.device), dim)
        assert repeated.grad_fn.name().startswith("RepeatInterleave") == x.is_npu
        return repeated

    agree(repeat, repeat, (2, 3, 4))


def test_conv2d():
    geometry = ([2, 1], [1, 0], [1, 2], 2)
    x, weight, bias = inputs = [
        torch.randn(shape, requires_grad=True) for shape in ((2, 4, 5, 6), (6, 2, 3, 2), 6)
    ]
    expected = functional.conv2d(x.double(), weight.double(), bias.double(), *geometry).float()
    x, weight, bias, grad = (tensor.detach().npu() for tensor in (*inputs, expected))
    found = [
        torch_npu.npu_conv2d(x, weight, bias, *geometry),
        *torch_npu.npu_conv2d_backward(x, grad, weight, *geometry, [True] * 3),
    ]
    gradients = torch.autograd.grad(expected, inputs, expected)
    assert_close([tensor.cpu() for tensor in found], [expected, *gradients], atol=1e-4, rtol=1e-4)


def test_grouped_matmul_of_lists():
    xs, weights = [torch.randn(2, 3), torch.randn(4, 5)], [torch.randn(3, 2), torch.randn(5, 1)]
    found = torch_npu.npu_grouped_matmul([x.npu() for x in xs], [w.npu() for w in weights], group_type=-1)
    assert_close([y.cpu() for y in found], [x @ w for x, w in zip(xs, weights)])


# Optimizers


@pytest.mark.parametrize("maximize", [False, True])
def test_adam_w_is_torchs(maximize):
    parameter = torch.randn(9)
    optimizer = torch.optim.AdamW([parameter], 0.1, (0.8, 0.9), 1e-2, 0.3, maximize=maximize)
    state = (parameter.npu(), torch.zeros(9).npu(), torch.zeros(9).npu())
    for step in range(3):
        parameter.grad = torch.randn(9)
        optimizer.step()
        settings = (
            0.8**step,
            0.9**step,
            0.1,
            0.3,
            0.8,
            0.9,
            1e-2,
            parameter.grad.npu(),
            None,
            False,
            maximize,
        )
        results = torch_npu.npu_apply_adam_w(*settings, out=state)
    assert [x.data_ptr() for x in results] == [x.data_ptr() for x in state]
    assert_close(state[0].cpu(), parameter)


@pytest.mark.parametrize("nesterov", [False, True])
def test_adam(nesterov):
    var, m, v, grad = numpy.random.default_rng(0).random((4, 9), numpy.float32)
    state = tuple(torch.tensor(x).npu() for x in (var, m, v))
    torch_npu.npu_apply_adam(
        0.5, 0.75, 0.1, 0.8, 0.9, 0.01, torch.tensor(grad).npu(), False, nesterov, out=state
    )
    m, v = m + 0.2 * (grad - m), v + 0.1 * (grad * grad - v)
    var = var - 0.1 * (m + 0.2 * (grad - m) if nesterov else m) / (
        0.01 + v**0.5
    )  # sqrt(1 - 0.75) / (1 - 0.5) is 1
    assert_close([x.cpu().numpy() for x in state], [var, m, v])


@pytest.mark.parametrize(("count", "rows"), [(16, 1), (16, 2), (27, 1), (27, 2)])
def test_sign_bits(count, rows):
    x = torch.randn(count).index_fill(0, torch.tensor(3), 0)
    packed = torch_npu.npu_sign_bits_pack(x.npu(), rows)
    assert packed.tolist() == numpy.packbits(x.numpy() >= 0, bitorder="little").reshape(rows, -1).tolist()
    signs = torch_npu.npu_sign_bits_unpack(packed.flatten(), rows, torch.float32)
    assert (len(signs), signs.flatten()[:count].tolist()) == (rows, torch.where(x < 0, -1, 1).tolist())


def test_check_for_overflow():
    finite = torch.ones(3).npu()
    assert not torch_npu._amp_foreach_non_finite_check([finite])
    assert torch_npu._amp_foreach_non_finite_check([finite, finite / 0])


def test_statistics_of_two_batches_are_those_of_both():
    parts, running = [torch.randn(2, 3, 4), torch.randn(5, 3, 4)], [torch.zeros(3).npu(), torch.ones(3).npu()]
    means, invstds = map(torch.stack, zip(*(torch.batch_norm_stats(part.npu(), 0.1) for part in parts)))
    counts = torch.tensor([8.0, 20.0]).npu()
    found = torch.batch_norm_gather_stats_with_counts(
        parts[0].npu(), means, invstds, *running, 0.2, 0.1, counts
    )
    expected = [torch.zeros(3), torch.ones(3)]
    _, *statistics = torch.native_batch_norm(torch.cat(parts), None, None, *expected, True, 0.2, 0.1)
    assert_close([x.cpu() for x in (*found, *running)], [*statistics, *expected])
