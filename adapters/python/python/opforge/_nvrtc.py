"""Finds the NVRTC that came with PyTorch, from pip or from conda."""

import sys
from pathlib import Path

import torch


def bundled() -> Path | None:
    major = str(torch.version.cuda).partition(".")[0]
    package = Path(torch.__file__).parent
    sites = [package.parent, *(Path(site) for site in sys.path if Path(site).is_absolute())]
    wheels = [site / "nvidia" / wheel for site in sites for wheel in (f"cu{major}", "cuda_nvrtc")]
    files = (root / "lib" / f"libnvrtc.so.{major}" for root in (package, *wheels, Path(sys.prefix)))
    return next(filter(Path.is_file, files), None)
