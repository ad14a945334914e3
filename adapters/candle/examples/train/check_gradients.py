"""Compares the gradients of the training example's first step with PyTorch's, in float64.

usage: check_gradients.py FIRST_STEP
"""

import json
import sys
from pathlib import Path

import torch
from torch.nn import functional

TOLERANCE = 1e-4


def load(path: Path) -> dict[str, torch.Tensor]:
    """Reads a safetensors file of float32 tensors."""
    blob = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(blob[:8], "little")
    tensors = {}
    for name, entry in json.loads(blob[8:start]).items():
        first, end = (start + offset for offset in entry["data_offsets"])
        values = torch.frombuffer(blob[first:end], dtype=torch.float32)
        tensors[name] = values.reshape(entry["shape"]).double()
    return tensors


def main() -> int:
    saved = load(Path(sys.argv[1]))
    names = [f"{kind}{place}" for place in range(4) for kind in ("filters", "bias")]
    for name in names:
        saved[name].requires_grad_()

    def conv(place: int, x: torch.Tensor) -> torch.Tensor:
        filters, bias = saved[f"filters{place}"], saved[f"bias{place}"]
        groups = x.shape[1] // filters.shape[1]
        return functional.conv2d(x, filters, bias, padding=1, groups=groups)

    x = functional.max_pool2d(conv(0, saved["pictures"]).relu(), 2)
    x = functional.interpolate(conv(2, conv(1, x).relu()).relu(), scale_factor=2)
    loss = functional.mse_loss(conv(3, x), saved["discs"])
    gradients = torch.autograd.grad(loss, [saved[name] for name in names])

    errors = []
    for name, expected in zip(names, gradients):
        difference = (saved[f"grad_{name}"] - expected).abs().max()
        errors.append((difference / expected.abs().max()).item())
        print(f"{name}: off by {errors[-1]:.1e} of its largest element")
    return 0 if all(error <= TOLERANCE for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
