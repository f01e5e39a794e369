"""A lone float32 matrix product with its default schedule, beside numpy's OpenBLAS.

python -m benchmarks.products
"""

import statistics
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import numpy as np

import cinn_ray
from tests.helpers import parse, random

# Rows, terms and columns.
SHAPES = (
    (1, 768, 3072), (16, 768, 3072), (128, 768, 768), (77, 333, 1001), (1024, 1024, 1024), (2048, 2048, 2048),
    (4096, 64, 4096), (20000, 256, 10), (64, 20000, 64),
)  # fmt: skip


def seconds_in_turns(calls: list[partial]) -> list[float]:
    def sample(call: partial) -> float:
        time.sleep(0.15)  # Until the other's threads have stopped spinning.
        return statistics.median(timeit.repeat(call, number=1, repeat=7))

    return [min(times) for times in zip(*([sample(call) for call in calls] for _ in range(3)), strict=True)]


def main() -> None:
    print(f"{'M x K x N':20}{'OpenBLAS, us':>14}{'with an input':>15}{'with a weight':>15}")
    with tempfile.TemporaryDirectory() as folder:
        load = partial(cinn_ray.load, db=Path(folder, "kernels.db"))
        any_shape = load(parse("(float[m, k] x, float[k, n] w) => (y) { y = MatMul(x, w) }"))
        for rows, terms, columns in SHAPES:
            x, w, y = random(rows, terms), random(terms, columns), np.empty((rows, columns), np.float32)
            packed = load(parse(f"(float[m, {terms}] x) => (y) {{ y = MatMul(x, w) }}", w=w))
            calls = [partial(any_shape.run, {"x": x, "w": w}), partial(packed.run, {"x": x})]
            for call in calls:
                np.testing.assert_allclose(call()["y"], x @ w, atol=1e-6 * terms)
            blas, *ours = seconds_in_turns([partial(np.matmul, x, w, out=y), *calls])
            speeds = "".join(f"{blas / each:14.2f}x" for each in ours)
            print(f"{f'{rows}x{terms}x{columns}':20}{1e6 * blas:14.0f}{speeds}", flush=True)


if __name__ == "__main__":
    main()
