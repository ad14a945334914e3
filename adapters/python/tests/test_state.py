"""Writes in place, scans, sorts and named gradients."""

import opforge
import pytest
import torch
from torch.testing import assert_close

SOURCE = """
#[op]
fn accumulate<T: Float>(total: &mut [T; [R, C]], x: [T; [R, C]]) -> [T; [R]] {
    *total = |r, c| total[[r, c]] + x[[r, c]];
    |r| sum(0..C, |c| total[[r, c]])
}

#[op]
fn mirror<T: Float>(x: &mut [T; [L]]) {
    *x = |i| x[[L - 1 - i]];
}

#[op(vjp = unless_large)]
fn rounded<T: Float>(x: [T; [L]]) -> [T; [L]] {
    |i| x[[i]].round()
}

#[op]
fn unless_large<T: Float>(x: [T; [L]], g: [T; [L]]) -> [T; [L]] {
    |i| if x[[i]].abs() < 2.0 { g[[i]] } else { 0.0 }
}

#[op]
fn keep<T: Float>(x: [T; [L]], flags: [bool; [L]]) -> ([f8e4m3; [L]], [bool; []]) {
    (|i| if flags[[i]] { x[[i]] } else { 0.0 }, || any(0..L, |i| flags[[i]]))
}
"""


@pytest.fixture(scope="module")
def own():
    return opforge.parse(SOURCE)


def test_a_strided_view_is_written_and_nothing_around_it(own, device):
    whole, x = torch.randn(6, 8, device=device), torch.randn(3, 4, device=device)
    wanted = whole.clone()
    wanted[1:5, ::3].t().add_(x)
    sums = own.accumulate(whole[1:5, ::3].t(), x)
    assert_close(whole, wanted)
    assert_close(sums, wanted[1:5, ::3].sum(0))


def test_an_op_with_no_result_gives_none(own, device):
    x = torch.arange(5.0, device=device)
    assert own.mirror(x) is None
    assert x.tolist() == [4, 3, 2, 1, 0]


def test_autograd_learns_of_a_write(own, device):
    weights = torch.randn(4, device=device, requires_grad=True)
    loss = weights.square().sum()
    with pytest.raises((ValueError, RuntimeError), match="no_grad"):
        own.mirror(weights)
    with torch.no_grad():
        own.mirror(weights)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_overlap_is_refused_and_nothing_written(own, device):
    whole = torch.randn(4, 4, device=device)
    before = whole.clone()
    for total, x in [(whole, whole), (whole, whole.t()), (whole[:3], whole[1:]), (whole[:1].expand(4, 4), before)]:
        with pytest.raises(ValueError, match="`total`"):
            own.accumulate(total, x)
    assert torch.equal(whole, before)
    own.accumulate(whole[:2], whole[2:])
    assert_close(whole[:2], before[:2] + before[2:])


def test_a_slot_out_of_range_leaves_the_others_written(device):
    cache = torch.zeros(3, 2, device=device)
    with pytest.raises(opforge.Fault):
        opforge.ops.write_rows(cache, torch.ones(3, 2, device=device), torch.tensor([2, 3, 0], device=device))
        opforge.check_faults()
    assert cache.tolist() == [[1, 1], [0, 0], [1, 1]]


def test_adamw_keeps_pace_with_pytorch(device):
    theirs = torch.randn(7, 5, device=device, dtype=torch.float64, requires_grad=True)
    ours, mean, square = theirs.detach().clone(), torch.zeros_like(theirs), torch.zeros_like(theirs)
    optimiser = torch.optim.AdamW([theirs], lr=0.1)
    for step in range(1, 6):
        theirs.grad = torch.randn_like(theirs)
        optimiser.step()
        opforge.ops.adamw(ours, theirs.grad, mean, square, step, rate=0.1)
    assert_close(ours, theirs.detach())


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_keeps_writes_in_order(own, device, dynamic):
    def model(total, x):
        before = total * 1.0
        sums = own.accumulate(total, x)
        own.mirror(total[0])
        return before, sums, total * 2.0

    torch.compiler.reset()
    total, x = torch.randn(2, 3, 4, device=device)
    total, copy = total.clone(), total.clone()
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_close(compiled(total, x), model(copy, x))
    assert_close(total, copy)


def test_a_named_gradient_serves_eager_and_compiled_code(own, device):
    x = torch.tensor([0.4, 1.6, 2.5], device=device, requires_grad=True)
    for function in (own.rounded, torch.compile(lambda x: own.rounded(x), fullgraph=True, backend="aot_eager")):
        (slope,) = torch.autograd.grad(function(x), x, torch.full_like(x, 3.0))
        assert slope.tolist() == [3, 3, 0]


def test_a_recurrence_has_second_derivatives(device):
    x, gate = (torch.randn(2, 20, device=device, dtype=torch.float64, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradgradcheck(lambda x, gate: opforge.ops.linear_recurrence(x, gate, None, 1), (x, gate))


def test_bools_and_eight_bit_floats(own, device):
    x, flags = 100 * torch.randn(64, device=device), torch.rand(64, device=device) < 0.5
    kept, found = own.keep(x, flags)
    assert torch.equal(kept.float(), (x * flags).to(torch.float8_e4m3fn).float())
    assert found.dtype == torch.bool and found.item()
