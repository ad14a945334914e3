"""Eager calls: arguments, layouts, and the states that PyTorch can be in."""

import copy
import inspect
import io
import pickle
import re
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import opforge
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

SCALE = "#[op] fn scale(x: [f32; [L]]) -> [f32; [L]] {{ |i| {} * x[[i]] }}"
LAYOUTS = {
    "permuted": lambda x: x.permute(2, 0, 1),
    "offset": lambda x: x[1:, 1:, 1:],
    "stepped": lambda x: x[:, ::2, 1::3],
    "expanded": lambda x: x[:1, :, :1].expand(3, 8, 6),
    "overlapping": lambda x: x.flatten()[3:].as_strided((2, 4, 4), (1, 2, 1)),
    "negated": lambda x: torch._neg_view(x),
    "imaginary": lambda x: torch.complex(x, 2 * x).conj().imag,
    "zero": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_is_read(ops, device, layout):
    img = LAYOUTS[layout](torch.randn(4, 8, 12, device=device))
    assert_close(ops.shrink(img, 2), F.avg_pool2d(img.resolve_neg().clone(), 2))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (2, 3)])
def test_every_element_type_at_small_shapes(ops, device, shape):
    floats = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
    for dtype in [*floats, torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32, torch.int64]:
        x = torch.randint(1, 100, shape).to(dtype)
        y = ops.copy(x.to(device))
        assert (y.dtype, y.shape, y.device.type, y.tolist()) == (dtype, shape, device, x.tolist())


def test_arguments_by_position_or_name(ops, device):
    x, gain, bias = torch.randn(2, 3, device=device), *torch.randn(2, 3, device=device)
    assert_close(ops.gate(x, gain, bias), (x * gain + bias).tanh())
    assert_close(ops.gate(bias=bias, gain=gain, x=x), (x * gain + bias).tanh())
    assert_close(ops.gate(x, gain, None), (x * gain).tanh())
    assert_close(ops.gate(x, gain), (x * gain).tanh())


def test_options_enums_and_arrays(ops, device):
    x = torch.arange(1.0, 5.0, device=device)
    assert ops.slice(x, len=5).tolist() == [1, 2, 3, 4, 0]
    assert ops.slice(x, len=3, walk=(3, -2), edge="Clamp", negate=True, scale=2).tolist() == [-8, -4, -2]
    assert ops.slice(x, len=np.int64(2), walk=[1, 2], scale=np.float32(0.5)).tolist() == [1, 2]
    img, filters = torch.randn(1, 2, 7, 7, device=device).double(), torch.randn(3, 2, 3, 3, device=device).double()
    assert_close(opforge.ops.conv2d(img, filters, None, stride=(2, 2)), F.conv2d(img, filters, stride=2))


def test_several_outputs_are_a_tuple(ops, device):
    x = torch.randn(3, 5, device=device)
    results = ops.moments(x)
    assert type(results) is tuple
    assert_close(results, (x.sin().sum(1), x.argmax(1), x.pow(3).sum(1)))


def test_types_and_devices_are_named_where_no_tensor_tells(ops, device):
    x = torch.randn(4, device=device)
    assert_close(ops.convert(x, T=torch.float16), x.half())
    wanted = torch.tensor([0, 0.5, 1], dtype=torch.float64, device=device)
    assert_close(ops.ramp(3, 0.5, T=torch.float64, device=device), wanted)
    assert_close(ops.ramp(3, 0.5, T=torch.float64), wanted.cpu())
    with torch.device(device):
        assert_close(ops.ramp(3, 0.5, T=torch.float64), wanted)
    with torch.device("meta"):
        assert ops.ramp(3, 0.5, T=torch.float64).is_meta
        assert_close(ops.copy(x), x)


def test_the_declared_names_win(ops):
    x, places = torch.tensor([1.0, 2.0]), torch.tensor([1, 1])
    assert ops.inner.copy(x, device=1).tolist() == [2, 3]
    assert getattr(ops, "pass")(x, to=places, **{"from": places}).tolist() == [0, 4]
    odd = opforge.parse("#[op] fn größe(r#in: [f32; [L]], λ: [f64; 2]) -> [f32; [L]] { |i| λ[1] * r#in[[i]] }").größe
    assert odd.operator(*odd.operands(λ=(0, 3), **{"in": x})).tolist() == [3, 6]


def test_meta_tensors_give_shapes_and_gradients(ops):
    img = torch.empty(3, 9, 8, device="meta", dtype=torch.bfloat16, requires_grad=True)
    small = ops.shrink(img, 2)
    small.sum().backward()
    assert (small.is_meta, small.shape, small.dtype, img.grad.shape) == (True, (3, 4, 4), torch.bfloat16, (3, 9, 8))


def test_subclasses_behave_as_with_pytorchs_ops(ops, device):
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(1, 4, 4, device=device)
    wanted = F.avg_pool2d(x, 2)
    from_parameter = ops.shrink(torch.nn.Parameter(x), 2)
    assert type(from_parameter) is torch.Tensor and from_parameter.requires_grad
    tagged = x.as_subclass(Tagged).requires_grad_()
    with torch.device(device):
        result = ops.shrink(tagged, 2)
    assert type(result) is Tagged and torch.allclose(result, wanted)
    assert torch.autograd.grad(result.sum(), tagged)[0].unique().tolist() == [0.25]
    both = ops.shrink(TwoTensor(x, 2 * x), 2)
    assert_close((both.a, both.b), (wanted, 2 * wanted))


def test_modes_and_tracers_see_the_operator(ops):
    seen = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    x, other = torch.randn(2, 1, 4, 4)
    with Spy():
        ops.shrink(x, 2)
    assert seen == [ops.shrink.operator]
    for traced in (torch.jit.trace(lambda x: ops.shrink(x, 2), x), torch.fx.symbolic_trace(lambda x: ops.shrink(x, 2))):
        assert_close(traced(other), F.avg_pool2d(other, 2))


def test_no_grad_and_inference_mode(ops, device):
    x = torch.randn(3, device=device, requires_grad=True)
    with torch.no_grad():
        assert not ops.copy(x).requires_grad
    with torch.inference_mode():
        y = ops.copy(ops.copy(x))
    assert y.is_inference() and not y.requires_grad
    assert_close(ops.copy(y), x.detach())


def test_autocast_widens_tensors_that_must_share_a_type(ops, device):
    x, gain = torch.randn(2, 3, device=device).bfloat16(), torch.randn(3, device=device, requires_grad=True)
    with torch.autocast(device, torch.bfloat16):
        mixed, narrow = ops.gate(x, gain), ops.gate(x, x[0])
        declared = ops.inner.copy(x[0], 1.0)
    assert_close(mixed, (x.float() * gain).tanh())
    assert (narrow.dtype, declared.dtype) == (torch.bfloat16, torch.float32)
    assert torch.autograd.grad(mixed.sum(), gain)[0].dtype == torch.float32


def test_ops_of_one_name_stay_apart():
    x = torch.ones(2)
    double, triple, again = (opforge.parse(SCALE.format(by)).scale for by in ("2.0", "3.0", "2.0"))
    assert (double(x).tolist(), triple(x).tolist()) == ([2, 2], [3, 3])
    assert double.operator is again.operator and double.operator is not triple.operator
    caller = "#[op] fn outer(x: [f32; [L]]) -> [f32; [L]] { scale(x) }"
    assert [opforge.parse(SCALE.format(by) + caller).outer.operator(x)[0] for by in ("2.0", "3.0")] == [2, 3]


class Holder(torch.nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.ops, self.op, self.standard = ops, ops.scale, opforge.ops.leaky_relu

    def forward(self, x):
        return self.standard(self.ops.scale(self.op(x)), 0.5)


def test_a_module_that_holds_ops_is_copied_and_saved(tmp_path):
    file, saved = tmp_path / "ops.rs", io.BytesIO()
    file.write_text(SCALE.format("2.0"))
    module = Holder(opforge.load(file))
    file.write_text(SCALE.format("5.0"))
    torch.save(module, saved)
    file.unlink()
    for twin in (copy.deepcopy(module), torch.load(io.BytesIO(saved.getvalue()), weights_only=False)):
        assert twin(torch.tensor([1.0, -1.0])).tolist() == [4, -2]


def test_an_op_from_several_files_is_pickled_by_its_path(tmp_path):
    (tmp_path / "ops.rs").write_text("mod part;")
    (tmp_path / "part.rs").write_text(SCALE.format("7.0"))
    assert pickle.loads(pickle.dumps(opforge.load(tmp_path / "ops.rs").part.scale))(torch.ones(1)).item() == 7


def test_threads_call_and_differentiate_at_once(ops, device):
    def work(seed):
        x = torch.full((2, 4 + seed % 3, 6), float(seed), device=device, requires_grad=True)
        y = ops.shrink(x, 2)
        return y.unique().item(), torch.autograd.grad(y.sum(), x)[0].sum().item() / y.numel()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(24))) == [(seed, 1) for seed in range(24)]


def test_other_threads_run_while_a_call_is_planned():
    def runs_meanwhile():
        planned = []
        planner = threading.Thread(target=lambda: planned.append(describe(operands, (), False)))
        planner.start()
        meanwhile = not planned
        planner.join()
        return meanwhile and bool(planned)

    conv, interval = opforge.ops.conv2d, sys.getswitchinterval()
    operands = conv.operands(torch.empty(8, 4, 40, 40), torch.empty(4, 1, 5, 5), groups=4)
    describe = conv._operator.declaration.describe
    runs_meanwhile()
    # Now a thread runs only when another lets it.
    sys.setswitchinterval(1000)
    try:
        assert any(runs_meanwhile() for _ in range(50))
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loaders_workers_can_call_after_their_parent(ops):
    def collate(_):
        return ops.copy(big).sum()

    big = torch.ones(1 << 19)
    wanted = collate(None)
    loader = DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork", timeout=60)
    assert list(loader) == [wanted]


def test_explain_and_cuda_source_cover_the_gradients(ops, device):
    img = torch.randn(3, 8, 8, device=device)
    assert "shrink" in ops.shrink.explain(img, k=2) and "gradients" not in ops.shrink.explain(img, k=2)
    assert ops.shrink.cuda_source(img, 2).count("__global__") == 1
    assert ops.shrink.cuda_source(img.requires_grad_(), 2).count("__global__") == 2
    assert "Its gradients" in ops.shrink.explain(img.to("meta"), 2)
    assert "__global__" in ops.ramp.cuda_source(4, 1.0, T=torch.float32)


def test_tf32_is_used_only_on_request(ops):
    x = torch.empty(256, 256, device="meta")
    exact = ops.linear.cuda_source(x, x)
    assert exact == ops.linear.cuda_source(x, x, allow_tf32=False) != ops.linear.cuda_source(x, x, allow_tf32=True)


def test_documentation_and_signatures(ops):
    assert ops.shrink.__doc__.startswith("The mean of every k×k block of an image.\n\nfn shrink<T: Float>(")
    assert str(inspect.signature(ops.ramp)) == (
        "(len: int, step: float, *, T: torch.dtype | None = None, device: torch.device | str | int | None = None, "
        "allow_tf32: bool = False) -> Tensor")
    assert inspect.signature(opforge.ops.conv2d).parameters["stride"].default == (1, 1)
    for name in opforge.ops.__all__:
        prose, _ = getattr(opforge.ops, name).__doc__.split(f"\n\nfn {name}")
        assert prose and "```" not in prose


def test_the_stubs_are_current():
    written = runpy.run_path(str(Path(__file__).parents[1] / "write_stubs.py"))["stubs"]()
    assert Path(opforge.__file__).with_name("ops.pyi").read_text() == written, "run write_stubs.py"


@pytest.mark.parametrize("page", ["adapters/python/README.md", "docs/python.md"])
def test_the_manuals_snippet_gives_its_gradient(page):
    (snippet,) = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[3] / page).read_text(), re.DOTALL)
    exec(snippet, names := {})  # noqa: S102
    assert names["img"].grad.unique().tolist() == [0.25]


@pytest.mark.parametrize(("name", "dtype"), [("f8e4m3", torch.float8_e4m3fn), ("f8e5m2", torch.float8_e5m2)])
def test_bools_and_eight_bit_floats(device, name, dtype):
    op = opforge.parse(f"""#[op] fn kept(x: [f32; [L]], on: [bool; [L]]) -> ([{name}; [L]], [bool; [L]]) {{
        (|i| if on[[i]] {{ x[[i]] }} else {{ 0.0 }}, |i| !on[[i]])
    }}""").kept
    x = (torch.randn(4000) * 8).exp().to(device).requires_grad_()
    on = torch.arange(4000, device=device) % 5 > 0
    y, off = op(x, on)
    expected = (x * on).clamp(max=torch.finfo(dtype).max).to(dtype)
    assert torch.equal(y.view(torch.uint8), expected.view(torch.uint8)) and torch.equal(off, ~on)
    assert torch.equal(torch.autograd.grad(y.float().sum(), x)[0], on.float())


def test_a_stage_is_given_by_its_name():
    q = torch.randn(1, 2, 5, 4)
    scores = opforge.ops.attention.stage("scores", q, q, q, scale=1.0)
    torch.testing.assert_close(scores, q @ q.mT)
    with pytest.raises(ValueError, match="no stage `score`; there are: scores, weights"):
        opforge.ops.attention.stage("score", q, q, q)


def test_a_profile_covers_the_gradients_and_writes_nothing():
    x = torch.randn(4, 8, requires_grad=True)
    assert opforge.ops.softmax.profile(x, -1).count("in all") == 2
    cache = torch.zeros(3, 2)
    assert "`cache`" in opforge.ops.write_rows.profile(cache, torch.ones(1, 2), torch.tensor([1]))
    assert not cache.any()
