"""Prints one library's best rate on a large float32 matrix product, in GFLOP/s.

python -m harness.peak numpy|jax|torch cpu|gpu
"""

import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

SECONDS = 1.0


def product(library: str, a: np.ndarray, gpu: bool) -> Callable[[], Any]:
    b = a.T.copy()
    if library == "jax":
        import jax

        multiply, pair = jax.jit(jax.numpy.matmul), jax.device_put((a, b))
        return lambda: multiply(*pair).block_until_ready()
    if library == "torch":
        import torch

        if gpu:
            torch.set_float32_matmul_precision("high")  # as in training
        x, y, out = (torch.tensor(array, device="cuda" if gpu else "cpu") for array in (a, b, a))
        return lambda: torch.mm(x, y, out=out)[0, 0].item()
    out = np.empty_like(a)
    return lambda: np.matmul(a, b, out=out)


def gigaflops(library: str, gpu: bool) -> float:
    size = 8192 if gpu and library != "numpy" else 1536
    run = product(library, np.random.default_rng(0).random((size, size), np.float32), gpu)
    run()
    times: list[float] = []
    while sum(times) < SECONDS:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times) / 1e9


if __name__ == "__main__":
    print(gigaflops(sys.argv[1], sys.argv[2] == "gpu"))
