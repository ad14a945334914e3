"""Gradients of every order, and PyTorch's own checks of an operator."""

import opforge
import pytest
import torch
import torch.nn.functional as F
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

# The op, its positional arguments, and its keywords. A tuple of sizes stands for a random tensor.
SAMPLES = [
    ("shrink", [(2, 4, 5), 2], {}),
    ("gate", [(2, 3), (3,), (3,)], {}),
    ("gate", [(2, 3), (3,), None], {}),
    ("moments", [(2, 3)], {}),
    ("slice", [(4,)], {"len": 3, "walk": (1, 2), "edge": "Clamp", "scale": 1.5}),
    ("conv2d", [(1, 2, 4, 3), (2, 2, 2, 2), (2,)], {"stride": (2, 1), "pad": (1, 0)}),
    ("max_pool2d_with_indices", [(1, 2, 4, 4)], {"kernel": (2, 2)}),
    ("softmax", [(2, 3), 0], {}),
    ("layer_norm", [(2, 4), (4,), None, 1e-3], {}),
    ("embedding", [(4, 2), torch.tensor([1, 3, 1])], {}),
]


@pytest.fixture(params=SAMPLES, ids=[name for name, _, _ in SAMPLES])
def sample(request, ops, device):
    def made(arg):
        if isinstance(arg, tuple):
            return torch.randn(arg, dtype=torch.float64, device=device, requires_grad=True)
        return arg.to(device) if torch.is_tensor(arg) else arg

    name, args, kwargs = request.param
    return vars(ops).get(name) or getattr(opforge.ops, name), [made(arg) for arg in args], kwargs


def test_gradcheck_and_gradgradcheck(sample):
    def floats(*args):
        results = op(*args, **kwargs)
        # `gradcheck` loses count at an integer output that is not the last.
        return tuple(y for y in results if y.is_floating_point()) if isinstance(results, tuple) else results

    op, args, kwargs = sample
    assert gradcheck(floats, args, check_forward_ad=True)
    assert gradgradcheck(floats, args)


def test_opcheck(sample):
    op, args, kwargs = sample
    assert set(torch.library.opcheck(op.operator, op.operands(*args, **kwargs)).values()) == {"SUCCESS"}


def test_opcheck_with_no_tensor_and_with_defaults(ops, device):
    ramp = ops.ramp.operands(3, 0.5, T=torch.float32, device=device)
    assert set(torch.library.opcheck(ops.ramp.operator, ramp).values()) == {"SUCCESS"}
    img = torch.randn(1, 4, 4, device=device)
    assert set(torch.library.opcheck(ops.shrink.operator, (img, 2)).values()) == {"SUCCESS"}


def test_a_fourth_derivative(ops, device):
    def fourth(function):
        x = torch.tensor([0.3, -0.8], dtype=torch.float64, device=device, requires_grad=True)
        y = function(x)
        for _ in range(4):
            (y,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        return y

    assert_close(fourth(lambda x: ops.gate(x, x)), fourth(lambda x: (x * x).tanh()))


def test_only_the_gradients_that_are_needed_are_computed(ops):
    x, gain, bias = torch.randn(2, 3), *torch.randn(2, 3)
    y = ops.gate(x, gain.clone().requires_grad_(), bias)
    given = []
    y.grad_fn.register_hook(lambda gradients, _: given.extend(g.shape for g in gradients if g is not None))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        y.backward(x)
    allocated = [event.concrete_inputs[0] for event in profile.events() if event.name == "aten::empty"]
    assert given == [(3,)] and [3] in allocated and [2, 3] not in allocated


def test_unused_and_integer_outputs(ops, device):
    x = torch.randn(2, 3, device=device, requires_grad=True)
    _, places, cubes = ops.moments(x)
    assert not places.requires_grad
    assert_close(torch.autograd.grad(cubes.sum(), x)[0], 3 * x**2)


def test_gradients_come_in_the_inputs_type_and_from_any_cotangent(ops, device):
    x = torch.randn(3, device=device, requires_grad=True)
    cotangent = torch._neg_view(torch.ones(3, dtype=torch.float16, device=device))
    assert_close(torch.autograd.grad(ops.convert(x, T=torch.float16), x, cotangent)[0], -torch.ones_like(x))
    rows = F.embedding(torch.tensor([1], device=device), ops.copy(x[:, None].expand(3, 2)), sparse=True)
    assert torch.autograd.grad(rows.sum(), x)[0].tolist() == [0, 2, 0]
    empty = torch.zeros(0, 3, device=device)
    assert_close(torch.autograd.grad(ops.gate(empty, x).sum(), x)[0], torch.zeros_like(x))


def test_an_input_changed_in_place_is_pytorchs_error(ops, device):
    x, gain = torch.randn(3, device=device), torch.randn(3, device=device, requires_grad=True)
    y = ops.gate(x, gain)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_result_may_be_changed_in_place(ops, device):
    x = torch.randn(3, device=device, requires_grad=True)
    assert_close(torch.autograd.grad(ops.copy(x).mul_(2).sum(), x)[0], torch.full_like(x, 2))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(ops, device, reentrant):
    x = torch.randn(3, device=device, requires_grad=True)
    checkpoint(lambda x: ops.gate(ops.gate(x, x), x), x, use_reentrant=reentrant).sum().backward()
    assert_close(x.grad, torch.autograd.grad(((x * x).tanh() * x).tanh().sum(), x)[0])


def test_function_transforms(ops, device):
    x, gain = torch.randn(4, 3, dtype=torch.float64, device=device), torch.randn(3, dtype=torch.float64, device=device)
    for transform in (lambda f: torch.func.vmap(torch.func.grad(f, 1), (0, None)), torch.func.hessian):
        assert_close(transform(lambda x, gain: ops.gate(x, gain).sum())(x, gain),
                     transform(lambda x, gain: (x * gain).tanh().sum())(x, gain))
    imgs = torch.randn(1, 4, 3, 4, device=device)
    assert_close(torch.vmap(ops.shrink, 2)(imgs, k=2), F.avg_pool2d(imgs.movedim(2, 0), 2))
