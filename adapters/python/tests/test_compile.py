"""`torch.compile` and `torch.export`."""

import sys
from pathlib import Path

import opforge
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, StatelessSymbolicContext
from torch.testing import assert_close


@pytest.fixture(autouse=True)
def forget_graphs():
    torch.compiler.reset()


def with_gradients(function, *args):
    result = function(*args)
    leaves = [arg for arg in args if torch.is_tensor(arg) and arg.requires_grad]
    return result, torch.autograd.grad(result.square().sum(), leaves)


def test_one_inductor_graph_serves_every_size_forward_and_backward(ops, device):
    def model(img, gain, k):
        small = ops.shrink(img.transpose(1, 2), k=k)
        _, _, cubes = ops.moments(ops.gate(small.flatten(1).t(), gain))
        result = ops.gate(cubes, ops.ramp(len(cubes), 0.01, T=torch.float32, device=img.device))
        # A kernel of Inductor's own takes half a minute to compile for the CPU.
        return result.sin() if device == "cuda" else result

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for *shape, k in [(3, 8, 10, 2), (5, 13, 9, 3), (2, 17, 21, 4)]:
        args = torch.randn(shape, device=device).requires_grad_(), torch.randn(shape[0], device=device).requires_grad_()
        assert_close(with_gradients(compiled, *args, k), with_gradients(model, *args, k), rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 1


def test_sizes_that_come_from_callees_stay_symbolic(ops):
    def model(x, filters):
        return ops.decode(x, filters).flatten(1)

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    filters = torch.randn(6, 2, 3, 3, requires_grad=True)
    for shape in [(4, 2, 5, 7), (3, 2, 4, 4)]:
        x = torch.randn(shape)
        assert_close(with_gradients(compiled, x, filters), with_gradients(model, x, filters))
    assert counter.frame_count == 1


def test_a_size_with_no_formula_is_specialised(ops):
    compiled = torch.compile(lambda x: len(ops.head(x)), fullgraph=True, dynamic=True, backend="aot_eager")
    assert [compiled(torch.ones(length)) for length in (10, 17)] == [3, 4]


def test_options_autocast_and_reals_that_change(ops, device):
    def model(x, scale):
        with torch.autocast(device, torch.bfloat16):
            y = ops.gate(x.bfloat16(), x)
        return opforge.ops.leaky_relu(ops.slice(y, len=3, walk=(3, -2), edge="Clamp", negate=True, scale=scale), 0.1)

    x, compiled = torch.randn(4, device=device), torch.compile(model, fullgraph=True, backend="aot_eager")
    for scale in (0.5, 2.0, 3):
        assert_close(compiled(x, scale), model(x, scale))


def test_a_graph_is_not_reused_for_another_op_of_its_name():
    compiled = torch.compile(lambda op, x: op(x), fullgraph=True, backend="aot_eager")
    source = "#[op] fn scale(x: [f32; [L]]) -> [f32; [L]] {{ |i| {}.0 * x[[i]] }}"
    assert [compiled(opforge.parse(source.format(by)).scale, torch.ones(1)).item() for by in (2, 3)] == [2, 3]


def test_an_op_compiles_alone_and_with_a_size_from_data(ops):
    x = torch.randn(6)
    assert_close(torch.compile(ops.copy, fullgraph=True, backend="aot_eager")(x), x)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_close(torch.compile(lambda x: ops.copy(x[x > 0]), fullgraph=True, backend="aot_eager")(x), x[x > 0])


def test_export_keeps_sizes_and_gradients(ops):
    class Model(torch.nn.Module):
        def forward(self, img):
            return ops.shrink(img, 2)

    sizes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    exported = torch.export.export(Model(), (torch.randn(3, 8, 8),), dynamic_shapes=sizes).module()
    img = torch.randn(5, 11, 8, requires_grad=True)
    assert_close(with_gradients(exported, img), with_gradients(lambda img: F.avg_pool2d(img, 2), img))


def test_every_standard_op_has_formulas_for_its_sizes():
    sys.path.append(str(Path(__file__).parents[3] / "tests" / "pytorch"))
    from seeded import GENERATORS, Dice

    for name in opforge.ops.__all__:
        op, dice, compared = getattr(opforge.ops, name), Dice(name), 0
        while compared < 4:
            args = GENERATORS[name](dice)
            tensors = {key: arg for key, arg in args.items() if torch.is_tensor(arg)}
            try:
                wanted = op(**{**args, **{key: tensor.to("meta") for key, tensor in tensors.items()}})
            except ValueError:
                continue
            with FakeTensorMode(shape_env=(sizes := ShapeEnv())) as mode:
                got = op(**{**args, **{key: symbolic(mode, tensor) for key, tensor in tensors.items()}})
            for fake, real in zip(outputs(got), outputs(wanted), strict=True):
                hints = [size.node.hint if isinstance(size, torch.SymInt) else size for size in fake.shape]
                assert (hints, fake.dtype) == (list(real.shape), real.dtype), name
            assert not sizes.replacements, f"{name} has specialised a size"
            compared += 1


def outputs(result):
    return () if result is None else result if isinstance(result, tuple) else (result,)


def symbolic(mode, tensor):
    context = StatelessSymbolicContext([DimDynamic.DYNAMIC] * tensor.dim())
    return mode.from_tensor(tensor, symbolic_context=context)
