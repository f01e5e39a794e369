"""The worst error of each vector function over every float32, on each target that this machine runs.

python -m tests.fuzz.every_float [FUNCTION...]
"""

import sys

import numpy as np
import torch

from cinn_ray.backends.cpu.target import runnable_targets
from cinn_ray.graph.ops import OPS
from tests.helpers import build, parse

FUNCTIONS = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos")
_CHUNK = 1 << 16


def worst_errors(function, targets, chunks):
    """For each target, the ULPs and the argument. Results that round correctly count as half an ULP."""
    model = parse(f"(float[n] x) => (float[n] y) {{ y = {function.capitalize()}(x) }}", opset=29)
    kernels = {target.name: build(model, target=target, threads=1) for target in targets}
    worst = dict.fromkeys(kernels, (0.5, 0.0))
    for x in chunks:
        exact = getattr(torch, function)(torch.from_numpy(x).double())
        rounded, exact = exact.float().numpy(), exact.numpy()
        for name, kernel in kernels.items():
            got = kernel.run({"x": x})["y"]
            at = np.flatnonzero(got.view(np.uint32) != rounded.view(np.uint32))
            if (at := at[~(np.isnan(got[at]) & np.isnan(rounded[at]))]).size:
                errors = np.abs(got[at] - exact[at]) / np.spacing(np.abs(rounded[at]))
                # Zeros, infinities and NaN must be exactly right.
                errors[np.isnan(errors) | (exact[at] == 0)] = np.inf
                worst[name] = max(worst[name], (float(errors.max()), float(x[at[errors.argmax()]])))
    return worst


def main():
    torch.set_num_threads(1)
    steps, is_within = np.arange(_CHUNK, dtype=np.uint32), True
    for function in sys.argv[1:] or FUNCTIONS:
        chunks = ((steps + np.uint32(start)).view(np.float32) for start in range(0, 2**32, _CHUNK))
        with np.errstate(all="ignore"):
            for target, (ulps, x) in worst_errors(function, runnable_targets(), chunks).items():
                print(f"{function:6}{target:16}{ulps:6.2f} ULP at {x!r}; {OPS[function].ulps} allowed", flush=True)
                is_within &= ulps <= OPS[function].ulps
    sys.exit(0 if is_within else "Some errors are larger than the op table allows.")


if __name__ == "__main__":
    main()
