"""Serve the warmed transformer block at a few shapes, and print each one's time and error.

python examples/serve_block.py block.onnx kernels.db
"""

import statistics
import sys
import timeit
from functools import partial

import numpy as np
from transformer_block import evaluate_in_float64, make_feeds

import cinn_ray

model = cinn_ray.load(sys.argv[1], db=sys.argv[2], on_miss="error")
all_feeds = [make_feeds(batch, seq) for batch, seq in ((1, 7), (2, 50), (8, 128), (20, 200))]
# Timing comes first, since numpy's threads stay busy for a while after it has multiplied matrices.
times = [statistics.median(timeit.repeat(partial(model.run, feeds), number=1, repeat=30)) for feeds in all_feeds]

print(f"\nLoaded {model.stats.hits} groups from the database and compiled {model.stats.compiles}.")
print(f"{'batch x seq':>12}{'time':>12}{'max error':>12}  kernels")
for feeds, seconds in zip(all_feeds, times, strict=True):
    untuned_before = model.stats.untuned_calls
    error = np.abs(model.run(feeds)["y"] - evaluate_in_float64(feeds)).max()
    kernels = "tuned" if model.stats.untuned_calls == untuned_before else "generic: outside the warmed ranges"
    print(f"{' x '.join(map(str, feeds['mask'].shape)):>12}{seconds * 1e3:>9.3f} ms{error:>12.1e}  {kernels}")
    if not error < 1e-4:
        sys.exit("That is further from the float64 result than rounding explains.")
