"""Times a warm small call of PyTorch eager, by the method of `runtime.rs`."""

import statistics
import time

import torch

CALLS = 10_000


def microseconds_per_call(x: torch.Tensor) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        torch.nn.functional.leaky_relu(x, 0.5)
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e6 / CALLS


def main() -> None:
    x = torch.full((1024,), -2.0, device="cuda")
    median = statistics.median(microseconds_per_call(x) for _ in range(9))
    print(f"warm call, PyTorch {torch.__version__} eager: {median:.2f} µs")


if __name__ == "__main__":
    main()
