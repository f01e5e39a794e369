"""Install the serving wheel in a bare environment, and have it serve a model from a signed bundle.

Usage: serving-check.py WHEEL MODEL DB, with a full installation's Python, and a database that holds the model.
"""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import cinn_ray

MAX_BYTES = 110_000_000
SERVE = """
import sys
import numpy as np
import cinn_ray

model = cinn_ray.load(sys.argv[1], "release.db", on_miss="record", misses_file="misses.db")
np.savez("outputs.npz", **model.run(dict(np.load("inputs.npz"))))
model.flush()
assert model.refresh() == 0
"""


def feeds_for(model):
    """Return random floats, and ones for ids and masks. Every dynamic dim is 5."""
    generator, feeds = np.random.default_rng(0), {}
    for each in model.inputs:
        shape = [size if isinstance(size, int) else 5 for size in each.shape]
        is_float = np.issubdtype(each.dtype, np.floating)
        feeds[each.name] = (generator.normal(size=shape) if is_float else np.ones(shape)).astype(each.dtype)
    return feeds


def check(wheel, model_file, db, folder):
    environment = {"PATH": os.environ["PATH"], "CINN_RAY_TRUSTED_KEYS": "key.pub"}

    def run(*command, **options):
        return subprocess.run(command, cwd=folder, **{"check": True} | options)

    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(sys.executable, "-m", "pip", "--python", "env/bin/python", "install", "--quiet", wheel)
    size = sum(file.stat().st_size for file in folder.glob("env/lib/**/*") if file.is_file())
    assert size < MAX_BYTES, f"The serving wheel installs {size:,} bytes."

    run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", "key")
    cinn_ray.KernelDatabase(db).export(folder / "release.db", model=model_file, sign=folder / "key")
    model = cinn_ray.load(model_file, db, on_miss="error")
    feeds = feeds_for(model)
    np.savez(folder / "inputs.npz", **feeds)
    run("env/bin/python", "-c", SERVE, model_file, env=environment)
    served = np.load(folder / "outputs.npz")
    for name, expected in model.run(feeds).items():
        np.testing.assert_array_equal(served[name], expected)
    assert len(cinn_ray.KernelDatabase(folder / "misses.db").misses()) == model.stats.untuned_calls

    refusal = run("env/bin/cinn-ray", "doctor", env=environment, check=False, capture_output=True, text=True)
    assert refusal.returncode == 2 and "only serves" in refusal.stderr, refusal.stderr
    print(f"The serving wheel installs {size / 1e6:.1f} MB, and serves {model_file.name} from a signed bundle.")


if __name__ == "__main__":
    with TemporaryDirectory() as temporary:
        check(*(Path(argument).absolute() for argument in sys.argv[1:]), Path(temporary))
