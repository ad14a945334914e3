"""Hands batches of calls to the program built from this folder, through files."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import torch
from references import Args
from torch import Tensor

DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64,
          "u8": torch.uint8, "i32": torch.int32, "i64": torch.int64}


class Call(NamedTuple):
    op: str
    args: Args
    # For the first output. A tensor on the `meta` device stands for random values.
    cotangent: Tensor | None
    grads: list[str]


def describe(tensor: Tensor, data: BinaryIO) -> dict[str, Any]:
    name = {dtype: name for name, dtype in DTYPES.items()}[tensor.dtype]
    if tensor.is_meta:
        return {"dtype": name, "shape": tensor.shape}
    start = data.tell()
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).flatten()
    data.write(flat.view(torch.uint8).numpy().tobytes())
    return {"dtype": name, "shape": tensor.shape, "bytes": [start, data.tell()]}


def as_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(as_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def run(program: Path, mode: str, device: str, calls: list[Call]) -> list[dict[str, Any]]:
    """For each call, its `error`, or else its `runs` (mode "check"), or its `times` and `plans` (mode "time")."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        with (folder / "inputs.bin").open("wb") as data:
            entries = [{
                "op": call.op,
                "tensors": {name: describe(arg, data) for name, arg in call.args.items() if torch.is_tensor(arg)},
                "values": {name: as_text(arg) for name, arg in call.args.items()
                           if arg is not None and not torch.is_tensor(arg)},
                "cotangent": None if call.cotangent is None else describe(call.cotangent, data),
                "grads": call.grads,
            } for call in calls]
        (folder / "calls.json").write_text(json.dumps(entries))
        subprocess.run([str(program), mode, device, scratch], check=True)
        results: list[dict[str, Any]] = json.loads((folder / "results.json").read_text())
    return results
