"""Tensor ops for PyTorch, declared by their index math.

>>> import opforge, torch
>>> ops = opforge.parse("#[op] fn scale(x: [f32; [L]], by: f32) -> [f32; [L]] { |i| by * x[[i]] }")
>>> ops.scale(torch.tensor([1.0, 2.0]), by=3)
tensor([3., 6.])
"""

from opforge import ops
from opforge._native import VERSION, DeclarationError, Fault, check_faults
from opforge._op import Op
from opforge._source import Ops, load, parse

__version__ = VERSION
__all__ = ["DeclarationError", "Fault", "Op", "Ops", "check_faults", "load", "ops", "parse"]

del VERSION
