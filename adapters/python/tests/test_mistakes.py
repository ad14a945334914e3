"""Bad input gets an error that names the op and the cause."""

import re

import opforge
import pytest
import torch

IMG = torch.ones(1, 4, 4)


def freed():
    img = torch.ones(2, 4, 4)[1:]
    img.untyped_storage().resize_(0)
    return img


def misaligned():
    return torch.frombuffer(bytearray(68), dtype=torch.float32, offset=1, count=16).view(1, 4, 4)


MISTAKES = [
    (lambda ops: ops.shrink(IMG[0], 2), ValueError, "shrink: `img` has shape [4, 4], but must have rank 3"),
    (lambda ops: ops.shrink(IMG.long(), 2), ValueError, "shrink: `img` is i64"),
    (lambda ops: ops.shrink(IMG.cfloat(), 2), TypeError, "shrink: `img` is torch.complex64"),
    (lambda ops: ops.shrink(IMG.cfloat().conj(), 2), TypeError, "shrink: `img` is torch.complex64"),
    (lambda ops: ops.shrink(IMG.to_sparse(), 2), TypeError, "shrink: `img` is a torch.sparse_coo tensor"),
    (lambda ops: ops.copy(IMG[0].to_sparse_csr().requires_grad_()), TypeError, "copy: `x` is a torch.sparse_csr"),
    (lambda ops: ops.shrink(torch.nested.nested_tensor([IMG[0]]), 2), TypeError, "shrink: `img` is a nested"),
    (lambda ops: ops.shrink(freed(), 2), TypeError, "shrink: `img` has no"),
    (lambda ops: ops.shrink(misaligned(), 2), ValueError, "shrink: `img` does not fit: its address is not"),
    (lambda ops: ops.shrink(IMG.numpy(), 2), TypeError, "shrink: `img` must be a tensor, not ndarray"),
    (lambda ops: ops.shrink(None, 2), TypeError, "shrink: `img` must be a tensor, not NoneType"),
    (lambda ops: ops.shrink(IMG), TypeError, "shrink: `k` is missing"),
    (lambda ops: ops.shrink(IMG, 2, 3), TypeError, "shrink: 3 arguments are given by position"),
    (lambda ops: ops.shrink(IMG, 2, k=2), TypeError, "shrink: `k` is given twice"),
    (lambda ops: ops.shrink(IMG, size=2), TypeError, "shrink: there is no parameter `size`; there are: img, k"),
    (lambda ops: ops.shrink(IMG, 2.0), TypeError, "shrink: `k` must be an int, not float"),
    (lambda ops: ops.shrink(IMG, True), TypeError, "shrink: `k` must be an int, not bool"),
    (lambda ops: ops.shrink(IMG, -2), ValueError, "shrink: `k` must not be negative"),
    (lambda ops: ops.shrink(IMG, 1 << 70), ValueError, "shrink: `k` does not fit in 64 bits"),
    (lambda ops: ops.shrink(IMG, 0), ValueError, "shrink: division by zero (H = 4, k = 0)"),
    (lambda ops: ops.shrink(IMG, 2, T=torch.half), ValueError, "shrink: `img` is f32, but `T` is f16"),
    (lambda ops: ops.shrink(IMG, 2, device="meta"), ValueError, "shrink: `img` is on cpu, but `device` is on meta"),
    (lambda ops: ops.gate(IMG, IMG[0, 0].to("meta")), ValueError, "gate: `gain` is on meta, but `x` is on cpu"),
    (lambda ops: ops.gate(IMG, IMG[0, 0].half()), ValueError, "gate: `gain` is f16, but `T` is f32"),
    (lambda ops: ops.gate(IMG.to("meta"), torch.ones(3, device="meta")), ValueError, "gate: `gain` has shape [3]"),
    (lambda ops: ops.ramp(3, torch.tensor(1.0), T=torch.half), TypeError, "ramp: `step` must be a float, not Tensor"),
    (lambda ops: ops.ramp(3, 10**400, T=torch.half), ValueError, "ramp: `step` is too large for a float"),
    (lambda ops: torch.vmap(ops.copy)(IMG[:0]), ValueError, "copy: `vmap` needs a batch that is not empty"),
    (lambda ops: ops.ramp(3, 1.0), ValueError, "ramp: no input settles the type `T`"),
    (lambda ops: ops.ramp(3, 1.0, T="f16"), TypeError, "ramp: `T` must be a torch.dtype, not str"),
    (lambda ops: ops.ramp(3, 1.0, T=torch.half, device="moon"), ValueError, "ramp: `device` cannot be 'moon'"),
    (lambda ops: ops.slice(IMG[0, 0], len=1, edge="Wrap"), ValueError, "slice: `edge` must be one of Zero, Clamp"),
    (lambda ops: ops.slice(IMG[0, 0], len=1, walk=1), TypeError, "slice: `walk` must be a tuple of 2, not int"),
    (lambda ops: ops.slice(IMG[0, 0], len=1, walk=(1,)), ValueError, "slice: `walk` must have 2 items, not 1"),
    (lambda ops: ops.slice(IMG[0, 0], len=1, negate=1), TypeError, "slice: `negate` must be a bool, not int"),
    (lambda ops: ops.shrunk, AttributeError, "there is no op `shrunk`; there are: shrink, gate"),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("call", "error", "message"), MISTAKES, ids=[message for _, _, message in MISTAKES])
def test_a_wrong_call_is_named(ops, call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call(ops)


def test_a_mistake_in_a_declaration_is_shown_with_a_caret(tmp_path):
    file = tmp_path / "ops.rs"
    file.write_text("#[op]\nfn f(x: [f32; [L]]) -> [f32; [L]] {\n    |i| x[[i]] + oops\n}\n")
    with pytest.raises(opforge.DeclarationError, match="ops.rs:3:18") as caught:
        opforge.load(file)
    line, carets = str(caught.value).splitlines()[-2:]
    assert carets.index("^") == line.index("oops")
    with pytest.raises(FileNotFoundError):
        opforge.load(tmp_path / "absent.rs")


def test_a_fault_is_raised_once(device):
    table = torch.ones(3, 2, device=device)
    with pytest.raises(opforge.Fault, match="embedding: fault: .* out of range"):
        opforge.ops.embedding(table, torch.tensor([3], device=device))
        opforge.check_faults()
    assert opforge.ops.embedding(table, torch.tensor([2], device=device)).tolist() == [[1, 1]]
    opforge.check_faults()


def test_a_result_too_large_is_refused(ops, device):
    with pytest.raises(RuntimeError, match="memory"):
        ops.ramp(1 << 50, 1.0, T=torch.float32, device=device)


def test_a_panic_is_an_ordinary_exception():
    with pytest.raises(RuntimeError, match="bug in opforge: on purpose"):
        opforge._native.provoke_panic("on purpose")
