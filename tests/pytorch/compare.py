#!/usr/bin/env python3
"""Compare every standard op, and its gradients, with PyTorch and torchvision.

The arguments are PyTorch's OpInfo samples and seeded random ones, in four float types. PyTorch
computes on the CPU in f64 from the same rounded inputs. What it refuses, opforge must refuse.
PROGRAM is what `cargo bench --bench ops --no-run` builds.
"""

import argparse
import multiprocessing
import os
import sys
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import driver
import opinfo
import torch
from references import REFERENCES, Args, documented_difference
from seeded import GENERATORS, Dice
from torch import Tensor

# Relative to an element plus the mean magnitude, and absolute for what cancels to nothing.
TOLERANCES = {"f16": (2e-3, 3e-5), "bf16": (1.6e-2, 3e-5), "f32": (3e-5, 3e-5), "f64": (1e-10, 1e-10)}
VERDICTS = ("agree", "both refuse", "documented", "MISMATCH")


class Case(NamedTuple):
    op: str
    source: str
    number: int
    dtype: str
    args: Args


def is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.is_floating_point()


def gather_cases(options: argparse.Namespace) -> tuple[list[Case], int]:
    samples, untranslated = opinfo.samples()
    cases = []
    for op in options.only or REFERENCES:
        for dtype in TOLERANCES:
            dice = Dice(f"{options.seed} {op} {dtype}")
            given = list(enumerate(samples.get(op, [])))
            chosen = dice.sample(given, min(len(given), options.samples))
            cases += [Case(op, "OpInfo", number, dtype, args) for number, args in chosen]
            cases += [Case(op, "random", number, dtype, GENERATORS[op](dice)) for number in range(options.random)]
    return cases, untranslated


def expect(case: Case) -> tuple[driver.Call, list[Tensor] | str]:
    """The call for opforge, and PyTorch's outputs and gradients, or its reason for refusing."""
    dtype = driver.DTYPES[case.dtype]
    args = {name: arg.detach().to(dtype) if is_float(arg) else arg for name, arg in case.args.items()}
    leaves = {name: arg.double().requires_grad_() for name, arg in args.items() if is_float(arg)}
    try:
        results = REFERENCES[case.op](**{**args, **leaves})
    except (RuntimeError, IndexError, ValueError, AssertionError) as refusal:
        return driver.Call(case.op, args, None, []), str(refusal)
    outputs = list(results) if isinstance(results, tuple) else [results]
    cotangent = Dice(case.number).normal(*outputs[0].shape).to(dtype)
    grads = torch.autograd.grad(outputs[0], list(leaves.values()), cotangent.double(), materialize_grads=True)
    return driver.Call(case.op, args, cotangent, list(leaves)), [*outputs, *grads]


def difference(got: Tensor, wanted: Tensor, dtype: str) -> str | None:
    if got.shape != wanted.shape:
        return f"has shape {list(got.shape)}, not {list(wanted.shape)}"
    got, wanted = got.double().flatten(), wanted.detach().flatten()
    relative, absolute = TOLERANCES[dtype] if wanted.is_floating_point() else (0, 0)
    wanted = wanted.double()
    typical = wanted[wanted.isfinite()].abs().mean().nan_to_num().item()
    wrong = ~torch.isclose(got, wanted, relative, relative * typical + absolute, equal_nan=True)
    if not wrong.any():
        return None
    first = int(wrong.nonzero()[0])
    return f"differs in {int(wrong.sum())} of {len(wrong)}: element {first} is {got[first]}, not {wanted[first]}"


def judge(case: Case, call: driver.Call, wanted: list[Tensor] | str, result: dict[str, Any]) -> tuple[str, str]:
    if isinstance(wanted, str):
        return ("both refuse", "") if "error" in result else ("MISMATCH", f"only PyTorch refuses: {wanted[:150]}")
    excused = documented_difference(case.op, case.args)
    if "error" in result:
        return ("documented", "") if excused == "refusal" else ("MISMATCH", f"only opforge refuses: {result['error']}")
    names = ["out"] * (len(wanted) - len(call.grads)) + [f"grad of {name}" for name in call.grads]
    for name, got, expected in zip(names, result["tensors"], wanted, strict=True):
        if wrong := difference(got, expected, case.dtype):
            return ("documented", "") if excused and name.startswith(excused) else ("MISMATCH", f"{name} {wrong}")
    return "agree", ""


def work(share: int) -> list[tuple[str, str]]:
    cases = CASES[share :: OPTIONS.jobs]
    expected = [expect(case) for case in cases]
    results = driver.run(OPTIONS.program, "run", OPTIONS.device, [call for call, _ in expected])
    return [judge(case, *pair, result) for case, pair, result in zip(cases, expected, results, strict=True)]


def report(verdicts: list[list[tuple[str, str]]], untranslated: int) -> int:
    counts: Counter[tuple[str, str]] = Counter()
    for share, outcomes in zip(range(OPTIONS.jobs), verdicts, strict=True):
        for case, (verdict, why) in zip(CASES[share :: OPTIONS.jobs], outcomes, strict=True):
            counts.update([(case.op, verdict), (case.source, verdict)])
            if why:
                shown = {name: list(arg.shape) if torch.is_tensor(arg) else arg for name, arg in case.args.items()}
                print(f"{case.op} {case.dtype} {case.source} {case.number} {shown}: {why}")
    print(f"{OPTIONS.device:34}" + "".join(f"{verdict:>13}" for verdict in VERDICTS))
    for row in [*(OPTIONS.only or REFERENCES), "OpInfo", "random"]:
        print(f"{row:34}" + "".join(f"{counts[row, verdict]:13}" for verdict in VERDICTS))
    print(f"{untranslated} OpInfo samples use a feature that opforge does not have")
    return int(counts["OpInfo", "MISMATCH"] + counts["random", "MISMATCH"] > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path, metavar="PROGRAM")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="OpInfo samples per op and type (all)")
    parser.add_argument("--random", type=int, default=25, help="random cases per op and type (25)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", action="append", choices=REFERENCES, metavar="OP")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    OPTIONS = parser.parse_args()
    warnings.simplefilter("ignore")
    # The workers inherit the cases by forking, which PyTorch's own threads would not survive.
    torch.set_num_threads(1)
    CASES, skipped = gather_cases(OPTIONS)
    with multiprocessing.get_context("fork").Pool(OPTIONS.jobs) as workers:
        sys.exit(report(workers.map(work, range(OPTIONS.jobs)), skipped))
