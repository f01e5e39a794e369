"""Servers that load a model and then fork their workers, as gunicorn's --preload does."""

import subprocess
import sys

import pytest

from tests.helpers import save

# A child ends as any program does, so that what it frees at exit counts too. The alarm ends one that hangs.
PRELUDE = """
import gc, os, signal, sys, threading, numpy as np, cinn_ray
path, db = sys.argv[1:]

def in_child(work):
    if not (pid := os.fork()):
        signal.alarm(60)
        work()
        sys.exit()
    assert (status := os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])) == 0, status

def beside(work):
    threading.Thread(target=work, daemon=True).start()
"""


def serve(code, path, db):
    done = subprocess.run([sys.executable, "-c", PRELUDE + code, path, db], capture_output=True, text=True, timeout=240)
    assert (done.returncode, "Traceback" in done.stderr) == (0, False), done.stderr


def test_a_child_runs_drops_or_ignores_a_partition_of_onnxruntime(tmp_path, db):
    path = save(tmp_path, "(float[n, 8, 8] x) => (float[n] y) { d = Det(x)  y = Neg(d) }")
    code = """
models, feeds = [cinn_ray.load(path, db, threads=3)], {"x": np.tile(2 * np.eye(8, dtype="f"), (500, 1, 1))}
def run():
    assert (models[0].run(feeds)["y"] == -256).all()
run()
threading.Event().wait(0.2)  # Its idle threads go to sleep.
for work in run, lambda: None, lambda: (models.clear(), gc.collect()), lambda: (run(), in_child(run)):
    in_child(work)
stop = threading.Event()
(busy := threading.Thread(target=lambda: [run() for _ in iter(stop.is_set, True)], daemon=True)).start()
for _ in range(3):
    in_child(run)
stop.set()
busy.join()
"""
    serve(code, path, db)


def test_a_child_runs_a_partition_of_pytorch_although_the_parent_started_its_threads(tmp_path, db):
    pytest.importorskip("torch")
    code = """
import torch
torch.set_num_threads(2)
class Model(torch.nn.Module):
    def forward(self, x):
        return x.lgamma()
x = torch.rand(64, 4096) + 1
torch.export.save(torch.export.export(Model(), (x,)), path)
expected = x.lgamma().numpy()
def run(model):
    assert np.array_equal(model.run({"x": x.numpy()})["output_0"], expected)
in_child(lambda: run(cinn_ray.load(path, db)))
run(model := cinn_ray.load(path, db))
in_child(lambda: (run(model), in_child(lambda: run(model))))
"""
    serve(code, tmp_path / "model.pt2", db)


def test_a_fork_waits_for_a_thread_that_is_making_a_plan_or_writing(tmp_path, db):
    text = "(float[16] x, int64[2] s) => (y) { r = Reshape(x, s)  t = Squeeze(r)  y = Softmax(t) }"
    path = save(tmp_path, text)
    code = """
import logging
from cinn_ray.util import forking
from cinn_ray.planning import planner
from cinn_ray.storage.connection import Database

model, is_inside = cinn_ray.load(path, db), threading.Semaphore(0)
def run(width):
    assert (model.run({"x": np.ones(16, "f"), "s": [-1, width]})["y"] == 1 / width).all()

def await_fork():
    is_inside.release()
    with forking._changed:
        assert forking._changed.wait_for(lambda: forking._forking, 60)
    logging.getLogger("Its own hook must not have taken this lock yet")

def plan_once(source, plan=planner.plan_model):
    planner.plan_model = plan
    await_fork()
    return plan(source)
planner.plan_model = plan_once
beside(lambda: run(2))
is_inside.acquire()
in_child(lambda: (run(2), run(4)))

def write():
    with Database(db).writing():
        await_fork()
beside(write)
is_inside.acquire()
in_child(lambda: run(8))
"""
    serve(code, path, db)
