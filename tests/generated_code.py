"""Digests of the source that is generated for some groups. As a program, which `make digests` runs, it records them."""

import hashlib
import json
import sys
from pathlib import Path

import onnx

from cinn_ray.backends.registry import backend_for
from cinn_ray.formats.versions import REVISION
from tests.helpers import parse, planned, random

RELEASED_REVISION = 4
RECORDED = Path(__file__).with_suffix(".json")
WORKLOADS = sorted((Path(__file__).parents[1] / "benchmarks" / "workloads").glob("*.onnx"))
TARGETS = ("cpu:x86-64-v3", "cuda:sm_90")
PRODUCT = "(float[n, 96] x) => (float[n, 80] y) { p = Gemm(x, w, bias)  y = Relu(p) }"
ATTENTION = """(float[b, 4, n, 32] q, float[b, 4, m, 32] k, float[b, 4, m, 32] v) => (float[b, 4, n, 32] y) {
    t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)
}"""
DIM_SIZE = 100


def digests():
    """Each covers all of a model's groups, with the generic schedule and with the default at one shape."""
    models = {path.stem: onnx.load(path) for path in WORKLOADS}
    models |= {"product": parse(PRODUCT, w=random(96, 80), bias=random(80)), "attention": parse(ATTENTION)}
    found = {}
    for name, model in models.items():
        whole = planned(model)
        for target in TARGETS:
            digest = hashlib.sha256()
            for group in whole.groups:
                info = group.unsplit.info
                backend = backend_for(target, info)
                default = next(iter(backend.defaults(backend.measure(info, (DIM_SIZE,) * len(info.body.symbols)))))
                for schedule in (backend.generic, default):
                    digest.update(backend.generate(info, schedule).encode())
            found[f"{name} {target}"] = digest.hexdigest()[:16]
    return found


def record(revision=REVISION, file=RECORDED):
    if revision <= RELEASED_REVISION:
        sys.exit(
            f"Revision {revision} is released, so `warm` would not rebuild the kernels that users have stored. "
            "Raise REVISION in cinn_ray/formats/versions.py first."
        )
    file.write_text(json.dumps({"revision": revision, "digests": digests()}, indent=2) + "\n")


if __name__ == "__main__":
    record()
