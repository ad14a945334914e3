"""Values that the forward pass saves for the backward one."""

import opforge
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

OPS = opforge.parse("""
    #[op(dynamic(M))]
    fn mlp<T: Float>(x: [T; [M, K]], up: [T; [N, K]], down: [T; [K, N]]) -> [T; [M, K]] {
        let hidden: [T; [M, N]] = |m, n| {
            let z = sum(0..K, |k| x[[m, k]] * up[[n, k]]);
            z * z.sigmoid()
        };
        |m, k| x[[m, k]] + sum(0..N, |n| hidden[[m, n]] * down[[k, n]])
    }

    #[op]
    fn squash<T: Float>(x: [T; [M, K]], w: [T; [N, K]]) -> [T; [M, N]] {
        |m, n| sum(0..K, |k| x[[m, k]] * w[[n, k]]).tanh()
    }
""")


def mlp(x, up, down):
    return x + F.linear(F.silu(F.linear(x, up)), down)


def leaves(device, dtype=torch.float64, rows=48):
    shapes = [(rows, 256), (128, 256), (256, 128)]
    return [(torch.randn(shape, device=device) / by).to(dtype).requires_grad_() for shape, by in zip(shapes, (1, 16, 8))]


def step(function, args):
    result = function(*args)
    return result.detach(), *torch.autograd.grad(result, args, args[0].detach().cos()[:, :result.shape[1]])


def kept(function, *args):
    """The shape of each tensor that autograd keeps, other than the inputs."""
    tensors = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensors.append(tensor) or tensor, lambda tensor: tensor):
        function(*args)
    return [tuple(tensor.shape) for tensor in tensors if all(tensor is not arg for arg in args)]


def test_only_what_the_wanted_gradients_need_is_saved(device):
    x, up, down = leaves(device)
    assert kept(OPS.mlp, x, up, down) == [(48, 128)] * 2
    assert kept(OPS.mlp, x, up.detach(), down.detach()) == [(48, 128)]
    assert OPS.mlp.explain(x, up, down).split("Its gradients")[0] != OPS.mlp.explain(x.detach(), up.detach(), down.detach())
    assert kept(OPS.mlp, x[:1, :2], up[:2, :2], down[:2, :2]) == []


@pytest.mark.parametrize("rows", [48, 37, 41])
def test_a_step_is_pytorchs(device, rows):
    args = leaves(device, rows=rows)
    assert_close(step(OPS.mlp, args), step(mlp, args))
    assert_close(step(lambda *args: checkpoint(OPS.mlp, *args, use_reentrant=False), args), step(mlp, args))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_step_is_as_accurate_as_pytorchs(device, dtype):
    args = leaves(device, dtype)
    wanted = step(mlp, [arg.detach().double().requires_grad_() for arg in args])
    found = step(OPS.mlp, args)
    for ours, theirs, exact in zip(found, step(mlp, args), wanted, strict=True):
        assert (ours - exact).norm() <= 2 * (theirs - exact).norm()
    with torch.no_grad():
        assert torch.equal(OPS.mlp(*args), found[0])


def test_higher_orders_and_pytorchs_checks(device):
    args = leaves(device)
    assert gradcheck(OPS.mlp, args, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(OPS.mlp, args, fast_mode=True)
    assert set(torch.library.opcheck(OPS.mlp.operator, OPS.mlp.operands(*args)).values()) == {"SUCCESS"}


def test_an_output_is_saved_as_it_is(device):
    x, w, _ = leaves(device)
    y = OPS.squash(x, w)
    assert [tensor.data_ptr() for tensor in y.grad_fn.saved_tensors] == [tensor.data_ptr() for tensor in (x, w, y)]
    assert_close(step(OPS.squash, [x, w]), step(lambda x, w: F.linear(x, w).tanh(), [x, w]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_steps(device, dynamic):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *args: OPS.mlp(*args), fullgraph=True, dynamic=dynamic, backend=counter)
    for rows in (48, 37) if dynamic else (48,):
        args = leaves(device, rows=rows)
        assert_close(step(compiled, args), step(mlp, args))
    assert counter.frame_count == 1
    assert kept(compiled, *args).count((len(args[0]), 128)) == (0 if dynamic else 2)


def test_a_traced_step_can_be_differentiated(device):
    def second(function):
        return torch.autograd.grad(function(*args)[1].square().sum(), args)

    def first(function, create_graph):
        return lambda *args: torch.autograd.grad(function(*args).square().sum(), args, create_graph=create_graph)

    args = leaves(device)
    assert_close(second(make_fx(first(OPS.mlp, False))(*args)), second(first(mlp, True)))


@pytest.mark.gpu
def test_a_step_is_captured_in_a_graph():
    args, graph = leaves("cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(OPS.mlp, args)
    args[0].data.normal_()
    graph.replay()
    assert_close(results, step(mlp, [arg.detach().requires_grad_() for arg in args]))
