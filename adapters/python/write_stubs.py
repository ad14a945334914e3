#!/usr/bin/env python3
"""Rewrites `python/opforge/ops.pyi` from the standard ops of the package as it is built."""

import inspect
from pathlib import Path

import opforge

HEADER = """# Written by write_stubs.py.
from typing import Literal

import torch
from torch import Tensor

from opforge._op import Op
"""


def stubs() -> str:
    text = HEADER
    for name, op in inspect.getmembers(opforge.ops, lambda member: isinstance(member, opforge.Op)):
        signature = str(inspect.signature(op)).replace("'", '"')
        text += f"\nclass _{name}(Op):\n    def __call__(self, {signature[1:]}: ...\n\n{name}: _{name}\n"
    return text


if __name__ == "__main__":
    Path(__file__).with_name("python").joinpath("opforge", "ops.pyi").write_text(stubs())
