"""Very many calls with changing shapes from eight threads, beside PyTorch and across forks.

python -m tests.fuzz.endurance [CALLS]
"""

import os
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256
from pathlib import Path
from random import Random

import numpy as np
import torch

import cinn_ray
from tests.helpers import parse, random

THREADS, ROUNDS, WIDTH = 8, 10, 48
WEIGHTS = {"table": random(100, WIDTH), "w": random(WIDTH, WIDTH) / 7, "gain": random(WIDTH)}
MODEL = f"""(int64[n] ids, float[m, {WIDTH}] memory) => (y, logs) {{
    e = Gather(table, ids)  h = LayerNormalization(e, gain)  q = MatMul(h, w)  k = Transpose(memory)
    s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, memory)  logs = LogSoftmax<axis = 0>(q) }}"""
_IDS, _MEMORY = np.random.default_rng(0).integers(0, 100, 400), random(60, WIDTH)
# More than a model remembers, and with outputs on both sides of the size that is pooled.
SHAPES = [(n, m) for n in (*range(1, 30), 341, 342, 400) for m in range(1, 40)]


def feeds_at(n, m):
    return {"ids": _IDS[:n], "memory": _MEMORY[:m]}


def by_pytorch(ids, memory):
    table, w, gain, memory = (torch.from_numpy(each).double() for each in (*WEIGHTS.values(), memory))
    q = torch.layer_norm(table[ids], [WIDTH], gain) @ w
    return {"y": (q @ memory.T).softmax(1) @ memory, "logs": q.log_softmax(0)}


def digest(outputs):
    return [sha256(array).digest() for array in outputs.values()]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def endure(calls, db):
    """The process's memory after each round. Every call must give the bits that PyTorch agreed with at first."""
    model, expected = cinn_ray.load(parse(MODEL, **WEIGHTS), db, "cpu", threads=4), {}
    for shape in SHAPES:
        outputs = model.run(feeds_at(*shape))
        for name, wanted in by_pytorch(**feeds_at(*shape)).items():
            np.testing.assert_allclose(outputs[name], wanted, atol=1e-4)
        expected[shape] = digest(outputs)

    def call(seed, count):
        """An answer is checked after the next call, which must not have touched it."""
        earlier = None
        for shape in Random(seed).choices(SHAPES, k=count + 1):
            latest = shape, model.run(feeds_at(*shape))
            assert not earlier or digest(earlier[1]) == expected[earlier[0]], f"wrong values at {earlier[0]}"
            earlier = latest

    def keep_pytorch_busy(square=torch.ones(256, 256)):  # noqa: B008
        while not is_over.wait(0.001):
            assert (square @ square).exp_().isinf().all()

    is_over, memory = threading.Event(), []
    with ThreadPoolExecutor(THREADS + 1) as pool:
        neighbour = pool.submit(keep_pytorch_busy)
        try:
            for number in range(ROUNDS):
                callers = [pool.submit(call, f"{number} {each}", calls // ROUNDS // THREADS) for each in range(THREADS)]
                in_a_child(call, number, 100)  # While the other threads are in the middle of their calls.
                for caller in callers:
                    caller.result()
                memory.append(resident_bytes())
        finally:
            is_over.set()
        neighbour.result()
    return memory


def in_a_child(function, *arguments):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            function(*arguments)
            os._exit(0)
        finally:
            os._exit(1)
    assert not (code := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])), f"the forked child ended with {code}"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sizes = endure(int(sys.argv[1]) if sys.argv[1:] else 1_000_000, Path(folder, "kernels.db"))
    print("All calls were right. Memory after each tenth, in MB:", *(f"{size / 1e6:.1f}" for size in sizes))
    sys.exit(0 if sizes[-1] < 1.02 * sizes[1] else "The memory grew.")
