"""Opens the NVRTC that came with PyTorch, after which it answers to its name alone."""

import contextlib
import ctypes
import sys
from pathlib import Path

import torch


def open_bundled() -> None:
    major = str(torch.version.cuda).partition(".")[0]
    package = Path(torch.__file__).parent
    sites = [package.parent, *(Path(site) for site in sys.path if Path(site).is_absolute())]
    wheels = [site / "nvidia" / wheel / "lib" for site in sites for wheel in (f"cu{major}", "cuda_nvrtc")]
    for folder in (package / "lib", *wheels, Path(sys.prefix, "lib")):
        library = folder / f"libnvrtc.so.{major}"
        # The runtime has a search of its own, and reports it if that fails too.
        with contextlib.suppress(OSError):
            ctypes.CDLL(str(library))
            for builtins in folder.glob(f"libnvrtc-builtins.so.{major}*"):
                ctypes.CDLL(str(builtins))
            return
