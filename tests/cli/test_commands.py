import json
import os
import signal
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

from cinn_ray.explain.model import explain_model
from tests.helpers import LAYER_NORM, SOFTMAX, assert_within_reference, random, save

PROGRAM = [sys.executable, "-m", "cinn_ray"]


def cli(folder, line, code=0, **environment):
    done = subprocess.run(
        [*PROGRAM, *line.split()], cwd=folder, capture_output=True, text=True, env=os.environ | environment
    )
    assert done.returncode == code, done.stderr
    return done


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    save(folder, LAYER_NORM)
    save(folder, "(float[n] x) => (float[n] y) { y = Det(x) }", "det.onnx")
    np.savez(folder / "in.npz", x=random(9, 24), w=random(24))
    np.savez(folder / "double.npz", x=np.zeros((9, 24)), w=random(24))
    summary = json.loads(cli(folder, "warm model.onnx --dim n=5..64 --trials 2 --workers 1 --db k.db --json").stdout)
    assert {
        "groups": 1,
        "kernels": 3,
        "compiled": 3,
        "cached": 0,
        "failed": 0,
        "trials": 2,
        "library_ops": {},
    }.items() <= summary.items()
    return folder


def test_warm_prints_each_groups_gain(folder):
    heading, row, *_ = cli(folder, "warm model.onnx --dim n=9 --db k.db").stdout.splitlines()
    assert float(dict(zip(heading.split(), row.split(), strict=False))["gain"].rstrip("x")) >= 1


def test_explain_lists_groups_and_shows_each_pass_that_changed_the_ir(folder):
    heading, row, *rest = cli(folder, "explain model.onnx --db k.db --bucket S=5..16,R=24").stdout.splitlines()
    assert dict(zip(heading.split(), row.split(), strict=False)).items() >= {"stored": "hit", "kernels": "3"}.items()
    assert any(line.endswith("after vectorize_loops ==") for line in rest)
    line = "explain model.onnx --passes --json --target cuda:sm_90 --disable-pass narrow-indices"
    (without,) = json.loads(cli(folder, line).stdout)
    (whole,) = explain_model(folder / "model.onnx", "cuda:sm_90", None, (), shows_passes=True).groups
    assert all(before.ir != after.ir for before, after in pairwise(whole.passes))
    assert [step.name for step in whole.passes] == [*(step["name"] for step in without["passes"]), "narrow_indices"]


def test_run(folder):
    assert (
        "on tuned kernels" in cli(folder, "run model.onnx --inputs in.npz --outputs out.npz", CINN_RAY_DB="k.db").stdout
    )
    assert_within_reference(LAYER_NORM, dict(np.load(folder / "in.npz")), np.load(folder / "out.npz"))


def test_db_ls_and_show(folder):
    generic, *tuned = json.loads(cli(folder, "db ls --db k.db --json").stdout)
    assert [row["bucket"] for row in (generic, *tuned)] == ["generic", "S=5..16,R=24", "S=17..64,R=24"]
    assert all(row["status"] == "tuned" and row["time_us"] for row in tuned)
    prefix = generic["fusion_hash"][:12]
    assert prefix in cli(folder, "db ls --db k.db").stdout
    assert "float32[d0, 24] = input" in cli(folder, f"db show {prefix} --db k.db --save saved").stdout
    assert sorted(path.suffix for path in (folder / "saved").iterdir()) == [".c"] * 3 + [".so"] * 3
    assert all("cinn_kernel" in path.read_text() for path in (folder / "saved").glob("*.c"))


@pytest.mark.parametrize(
    ("line", "code", "message"),
    [
        ("warm det.onnx --no-fallback", 2, "does not compile: Det (1 node)"),
        ("warm model.onnx --dim nn=1..4", 2, "has no dim 'nn'. Did you mean 'n'?"),
        ("warm model.onnx --dim [bold]", 2, "not '[bold]'"),
        ("warm model.onnx --target cpu:x86-64-v33", 2, "Did you mean 'cpu:x86-64-v3'?"),
        ("explain model.onnx --disable-pass fuse_if", 2, "Did you mean 'fuse_ifs'"),
        ("warm model.onnx --disable-pass bind_values", 2, "without bind_values"),
        ("warm absent.onnx", 2, "absent.onnx: No such file"),
        ("warm model.onnx --db in.npz", 2, "not a database"),
        ("run model.onnx --inputs double.npz --outputs no.npz --db k.db", 2, "'x' must be float32, but is float64"),
        ("run model.onnx --inputs model.onnx --outputs no.npz", 2, "not an .npz file"),
        ("run model.onnx --inputs in.npz --outputs no.npz --on-miss error", 1, "Warm it first"),
        ("db ls --db absent.db", 2, "There is no kernel database"),
        ("db show 0123456789 --db k.db", 2, "No group"),
    ],
)
def test_a_mistake_gets_one_line_and_changes_nothing(folder, program, monkeypatch, line, code, message):
    monkeypatch.chdir(folder)
    before = {path: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    (complaint,) = program(*line.split(), code=code).err.splitlines()
    assert complaint.startswith("error: ")
    assert message in complaint
    assert {path: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before
    assert not Path(os.environ["CINN_RAY_DB"]).exists()


def test_a_group_that_fails_to_build_fails_the_job(folder, tmp_path):
    (tmp_path / "k.db").write_bytes((folder / "k.db").read_bytes())
    save(tmp_path, SOFTMAX)
    # It compiles the empty kernel that a job tries first, and no other.
    (tmp_path / "cc").write_text('grep -qs "return f->status" -- "$@" && echo "no luck" >&2 && exit 1; cc "$@"')
    done = cli(tmp_path, "warm model.onnx --dim n=1 --dim m=1 --db k.db --json", code=1, CC=f"sh {tmp_path}/cc")
    assert json.loads(done.stdout)["failed"] == 2
    assert "no luck" in done.stderr


def processes_with(marker):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [path.parent.name] * (marker.encode() in path.read_bytes())
        except OSError:
            continue
    return found


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_a_stopped_job_leaves_no_process_behind(tmp_path, stop):
    save(tmp_path, SOFTMAX)
    marker = str(tmp_path / "marker")
    with subprocess.Popen(
        [*PROGRAM, "warm", "model.onnx"], cwd=tmp_path, env=os.environ | {"MARKER": marker}, stderr=subprocess.PIPE
    ) as job:
        while len(processes_with(marker)) < 6:
            assert job.poll() is None
            time.sleep(0.1)
        job.send_signal(stop)
        assert b"Traceback" not in job.stderr.read()
    deadline = time.monotonic() + 60
    while processes_with(marker) and time.monotonic() < deadline:
        time.sleep(0.2)
    assert not processes_with(marker)


def test_a_command_that_has_imported_triton_ends_quietly():
    pytest.importorskip("triton")
    script = "import triton, cinn_ray.__main__ as program; program.main()"
    done = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
