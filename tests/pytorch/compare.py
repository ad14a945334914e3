#!/usr/bin/env python3
"""Compare every standard op, and its gradients, with PyTorch and torchvision.

The arguments are PyTorch's OpInfo samples and seeded random ones, in four float types. PyTorch
computes on the CPU in f64 from the same rounded inputs. What it refuses, opforge must refuse.
It needs the Python package `opforge`.
"""

import argparse
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import opforge
import opinfo
import torch
from references import REFERENCES, WRITES, Args, documented_difference
from seeded import GENERATORS, Dice
from torch import Tensor

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
# Relative to an element plus the mean magnitude, and absolute for what cancels to nothing.
TOLERANCES = {"f16": (2e-3, 3e-5), "bf16": (1.6e-2, 3e-5), "f32": (3e-5, 3e-5), "f64": (1e-10, 1e-10)}
# In 16 bits these round the factors of their sums, as PyTorch's own do, so errors follow the largest magnitude.
ROUNDS_FACTORS = ("attention", "paged_attention", "linear_cross_entropy", "quantized_linear", "scaled_linear")
VERDICTS = ("agree", "both refuse", "documented", "MISMATCH")


class Case(NamedTuple):
    op: str
    source: str
    number: int
    dtype: str
    args: Args


def is_float(value: Any) -> bool:
    """Those that take the case's type. Any other keeps its own, and gets no gradient."""
    return torch.is_tensor(value) and value.dtype == torch.float64


def gather_cases(options: argparse.Namespace) -> tuple[list[Case], int]:
    samples, untranslated = opinfo.samples()
    cases = []
    for op in options.only or REFERENCES:
        for dtype in Dice(f"{options.seed} {op}").sample(list(DTYPES), options.types):
            dice = Dice(f"{options.seed} {op} {dtype}")
            given = list(enumerate(samples.get(op, [])))
            chosen = dice.sample(given, min(len(given), options.samples))
            cases += [Case(op, "OpInfo", number, dtype, args) for number, args in chosen]
            cases += [Case(op, "random", number, dtype, GENERATORS[op](dice)) for number in range(options.random)]
    return cases, untranslated


def evaluate(function: Callable[..., Any], case: Case, device: str, computed: torch.dtype) -> list[Tensor]:
    """The outputs, and then the gradients of the first by every float argument; or else what is written."""
    dtype = DTYPES[case.dtype]
    tensors = {name: arg.detach().to(device) for name, arg in case.args.items() if torch.is_tensor(arg)}
    leaves = {name: arg.to(dtype).to(computed).requires_grad_() for name, arg in tensors.items() if is_float(arg)}
    if case.op in WRITES:
        copies = {name: leaf.detach().clone() for name, leaf in leaves.items()}
        function(**{**case.args, **tensors, **copies})
        return [copies[name].cpu() for name in WRITES[case.op]]
    results = function(**{**case.args, **tensors, **leaves})
    outputs = list(results) if isinstance(results, tuple) else [results]
    cotangent = Dice(case.number).normal(*outputs[0].shape).to(dtype).to(device, computed)
    grads = torch.autograd.grad(outputs[0], list(leaves.values()), cotangent, materialize_grads=True)
    return [tensor.cpu() for tensor in (*outputs, *grads)]


def theirs(case: Case) -> list[Tensor] | str:
    try:
        return evaluate(REFERENCES[case.op], case, "cpu", torch.float64)
    except (RuntimeError, IndexError, ValueError, AssertionError) as refusal:
        return str(refusal)


def ours(case: Case, device: str) -> list[Tensor] | str:
    try:
        results = evaluate(getattr(opforge.ops, case.op), case, device, DTYPES[case.dtype])
        opforge.check_faults()
    except (ValueError, opforge.Fault) as refusal:
        return str(refusal)
    return results


def difference(got: Tensor, wanted: Tensor, case: Case) -> str | None:
    if got.shape != wanted.shape:
        return f"has shape {list(got.shape)}, not {list(wanted.shape)}"
    got, wanted = got.double().flatten(), wanted.detach().flatten()
    relative, absolute = TOLERANCES[case.dtype] if wanted.is_floating_point() else (0, 0)
    wanted = wanted.double()
    sizes = wanted[wanted.isfinite()].abs()
    is_rounded = case.op in ROUNDS_FACTORS and DTYPES[case.dtype].itemsize == 2 and len(sizes) > 0
    typical = (sizes.max() if is_rounded else sizes.mean()).nan_to_num().item()
    wrong = ~torch.isclose(got, wanted, relative, relative * typical + absolute, equal_nan=True)
    if not wrong.any():
        return None
    first = int(wrong.nonzero()[0])
    return f"differs in {int(wrong.sum())} of {len(wrong)}: element {first} is {got[first]}, not {wanted[first]}"


def judge(case: Case, wanted: list[Tensor] | str, got: list[Tensor] | str) -> tuple[str, str]:
    if isinstance(wanted, str):
        return ("both refuse", "") if isinstance(got, str) else ("MISMATCH", f"only PyTorch refuses: {wanted[:150]}")
    excused = documented_difference(case.op, case.args)
    if isinstance(got, str):
        return ("documented", "") if excused == "refusal" else ("MISMATCH", f"only opforge refuses: {got}")
    grads = [f"grad of {name}" for name, arg in case.args.items() if is_float(arg) and case.op not in WRITES]
    for name, found, expected in zip(["out"] * (len(wanted) - len(grads)) + grads, got, wanted, strict=True):
        if wrong := difference(found, expected, case):
            return ("documented", "") if excused and name.startswith(excused) else ("MISMATCH", f"{name} {wrong}")
    return "agree", ""


def work(options: argparse.Namespace, share: int) -> tuple[Counter[tuple[str, str]], int]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    # Every worker must draw the same samples.
    torch.manual_seed(options.seed)
    cases, untranslated = gather_cases(options)
    counts: Counter[tuple[str, str]] = Counter()
    for case in cases[share :: options.jobs]:
        verdict, why = judge(case, theirs(case), ours(case, options.device))
        counts.update([(case.op, verdict), (case.source, verdict)])
        if why:
            shown = {name: list(arg.shape) if torch.is_tensor(arg) else arg for name, arg in case.args.items()}
            print(f"{case.op} {case.dtype} {case.source} {case.number} {shown}: {why}", flush=True)
    return counts, untranslated


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="OpInfo samples per op and type (all)")
    parser.add_argument("--random", type=int, default=25, help="random cases per op and type (25)")
    parser.add_argument("--types", type=int, choices=range(1, 5), default=4, help="float types per op (4)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", choices=REFERENCES, metavar="OP")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()
    if unreferenced := set(opforge.ops.__all__) - set(REFERENCES):
        sys.exit(f"these standard ops have no reference: {', '.join(sorted(unreferenced))}")
    # Forking saves the imports, but CUDA does not survive it.
    context = multiprocessing.get_context("fork" if options.device == "cpu" else "spawn")
    with ProcessPoolExecutor(options.jobs, context) as workers:
        shares, untranslated = zip(*workers.map(partial(work, options), range(options.jobs)))
    counts = sum(shares, Counter())
    print(f"{options.device:34}" + "".join(f"{verdict:>13}" for verdict in VERDICTS))
    for row in [*(options.only or REFERENCES), "OpInfo", "random"]:
        print(f"{row:34}" + "".join(f"{counts[row, verdict]:13}" for verdict in VERDICTS))
    print(f"{untranslated[0]} OpInfo samples use a feature that opforge does not have")
    return int(counts["OpInfo", "MISMATCH"] + counts["random", "MISMATCH"] > 0)


if __name__ == "__main__":
    sys.exit(main())
