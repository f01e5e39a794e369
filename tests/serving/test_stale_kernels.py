"""Kinds of fault that other compilers' caches have had, each from the model's file to its results."""

import os
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from shutil import copy

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cinn_ray
from cinn_ray import KernelDatabase
from cinn_ray.errors import DatabaseError, MissError
from cinn_ray.formats.buckets import GENERIC
from cinn_ray.storage import tuning_results
from tests.helpers import HOST, LAYER_NORM, assert_within_reference, parse, random, save
from tests.serving.test_loader import X, affine
from tests.storage.samples import TUNED, execute, stored
from tests.storage.samples import save as save_kernels

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
FEEDS, RANGES = {"x": random(9, 24), "w": random(24)}, {"n": (5, 64)}
SQUARE = "(float[n, 2] a, float[n, 2] b) => (float[n, 2] y) "
NORM = SQUARE + "<float[2] w = {1, 1}> { y = LayerNormalization<epsilon = %s>(a, w) }"


def python(code, *arguments, **environment):
    command = [sys.executable, "-c", "if True:" + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


@pytest.mark.parametrize(
    "cases",
    [
        {NORM % "3.0": [-0.5, 0.5], NORM % "15.0": [-0.25, 0.25]},
        {SQUARE + "{ y = Softmax<axis = 0>(b) }": [1, 1], SQUARE + "{ y = Softmax<axis = 1>(b) }": [0.5, 0.5]},
        {
            SQUARE + "<float c = {0.0}> { y = Div(b, c) }": [np.inf] * 2,
            SQUARE + "<float c = {-0.0}> { y = Div(b, c) }": [-np.inf] * 2,
        },
        {
            SQUARE + "{ d = Sub(a, b)  y = Mul(d, a) }": [-4, -6],
            SQUARE + "{ d = Sub(a, b)  y = Mul(d, b) }": [-20, -10],
        },
    ],
    ids=["epsilon", "axis", "negative zero", "wiring"],
)
def test_what_changes_the_result_changes_the_key(db, cases):
    for text, expected in cases.items():
        model = cinn_ray.load(parse(text), db)
        assert (model.stats.hits, model.stats.compiles) == (0, 1)
        assert_allclose(model.run({"a": [[1, 3]], "b": [[5, 5]]})["y"], [expected], rtol=1e-6)


def test_other_weights_in_a_file_of_the_same_name_size_and_date(db, tmp_path):
    path, loaded = tmp_path / "model.onnx", []
    for seed in (0, 1):
        onnx.save(affine(seed)[0], path)
        os.utime(path, (0, 0))
        loaded.append(cinn_ray.load(path, db=db, on_miss="error" if seed else "compile"))
    for seed, model in enumerate(loaded):
        assert_array_equal(model.run({"x": X})["y"], affine(seed)[1])


def test_an_older_cpu_or_another_thread_count_is_served_and_told(tuned, db):
    execute(db, "UPDATE kernels SET threads = 8 WHERE threads > 0")
    model = cinn_ray.load(tuned, db, on_miss="error", threads=6)
    assert_within_reference(LAYER_NORM, FEEDS, model.run(FEEDS))
    assert (model.stats.untuned_calls, model.stats.tuned_on) == (0, ("8 threads",))
    cinn_ray.load(affine()[0], db=db, target="cpu:x86-64-v2")
    assert cinn_ray.load(affine()[0], db=db, on_miss="error").stats.hits == 1


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("target = 'cpu:x86-64-v9'", f"target {HOST.name}, stored cpu:x86-64-v9"),
        ("target = 'cuda:sm_90'", f"target {HOST.name}, stored cuda:sm_90"),
        ("system = 'darwin'", "OS linux, stored darwin"),
        ("abi = 99", "kernel ABI 1 or 2, stored 99"),
    ],
)
def test_code_that_cannot_run_here_is_a_miss_that_says_why(tuned, db, change, reason):
    execute(db, f"UPDATE kernels SET {change}")
    with pytest.raises(MissError, match=reason):
        cinn_ray.load(tuned, db, on_miss="error")


def test_the_key_moves_with_neither_hash_seed_path_node_order_nor_names(db, tmp_path):
    first = "(float[n] a, float[n] b) => (float[n] y) { e = Exp(a)  t = Tanh(b)  y = Add(e, t) }"
    second = "(float[len] q, float[len] p) => (float[len] out) { u = Tanh(q)  v = Exp(p)  out = Add(u, v) }"
    cinn_ray.load(save(tmp_path, first), db)
    code = """
        import sys, cinn_ray
        print(cinn_ray.load(*sys.argv[1:], on_miss="error").run({"p": [0], "q": [99]})["out"])"""
    assert python(code, save(tmp_path, second, "other name.onnx"), db, PYTHONHASHSEED="7").stdout == "[2.]\n"


def test_a_writer_killed_half_way_leaves_no_partial_entry_and_the_next_job_resumes(without_ray, any_db):
    def warm():
        return cinn_ray.warm(parse(LAYER_NORM), RANGES, "cpu", any_db, trials=0)

    def die_at_the_last_bucket():
        honest = tuning_results.put_rows

        def put_rows(connection, table, rows, stored_keys):
            honest(connection, table, rows, stored_keys)
            if any(row["bucket"] == "S=17..64,R=24" for row in rows):
                os.kill(os.getpid(), signal.SIGKILL)

        tuning_results.put_rows = put_rows
        warm()

    job = get_context("fork").Process(target=die_at_the_last_bucket)
    job.start()
    job.join()
    assert job.exitcode == -signal.SIGKILL
    assert [row["bucket"] for row in KernelDatabase(any_db).ls()] == [GENERIC]
    assert KernelDatabase(any_db).verify() == []
    summary = warm()
    assert (summary.cached, summary.compiled) == (1, 2)


@pytest.mark.parametrize("damage", ["substr(code, 1, 3000)", "code || x'00'"], ids=["truncated", "altered"])
@pytest.mark.parametrize("is_repaired", [False, True])
def test_a_damaged_binary_is_found_before_loading_and_rebuilt_from_its_schedule(
    without_ray, tuned, db, damage, is_repaired
):
    def rows():
        kept = "bucket", "status", "schedule", "time_us", "pinned"
        return [[row[name] for name in kept] for row in KernelDatabase(db).ls()]

    execute(
        db,
        "UPDATE kernels SET schedule = json_set(schedule, '$.grain', 777), pinned = bucket LIKE 'S=5%' WHERE time_us",
    )
    before = rows()
    execute(db, f"UPDATE binaries SET code = {damage} WHERE source != ''")
    with pytest.raises(DatabaseError, match="has been altered"):
        cinn_ray.load(tuned, db)
    if is_repaired:
        KernelDatabase(db).verify(repair=True)
        assert rows() == []
        with pytest.raises(MissError):
            cinn_ray.load(tuned, db, on_miss="error")
    summary = cinn_ray.warm(tuned, RANGES, db=db)
    assert (summary.failed, summary.trials, rows()) == (0, 0, before)
    assert KernelDatabase(db).verify() == []
    assert_within_reference(LAYER_NORM, FEEDS, cinn_ray.load(tuned, db, on_miss="error").run(FEEDS))


def test_writers_racing_on_an_empty_database_all_succeed_with_one_row(any_db):
    writers = [get_context("fork").Process(target=save_kernels, args=(any_db, TUNED)) for _ in range(6)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert ([writer.exitcode for writer in writers], stored(any_db)) == ([0] * 6, [TUNED])


def test_a_locked_file_is_waited_for(tuned, db):
    with closing(sqlite3.connect(db, isolation_level=None, check_same_thread=False)) as other:
        other.execute("BEGIN EXCLUSIVE")
        release = threading.Timer(0.3, other.execute, ["COMMIT"])
        release.start()
        assert cinn_ray.load(affine()[0], db).stats.compiles == 1
        release.join()
    assert cinn_ray.load(affine()[0], db, on_miss="error").stats.hits == 1


def test_a_read_only_store_serves_and_its_misses_go_to_a_file(tuned, db):
    # Root may write anywhere, so the child gives that up once it has imported what it needs.
    code = """
        import os, sys, cinn_ray, numpy, alembic.command
        model, db = sys.argv[1:]
        def serve(**options):
            served = cinn_ray.load(model, db, on_miss="record", **options)
            served.run({"x": numpy.ones((99, 24), "f"), "w": numpy.ones(24, "f")})
            served.flush()
            return served.stats.hits
        serve(misses_file=os.environ["XDG_CACHE_HOME"] + "/cinn-ray/misses.db")
        os.system("chmod -R a+rwx $XDG_CACHE_HOME")
        if not os.getuid(): os.seteuid(65534)
        assert not os.access(os.path.dirname(db), os.W_OK, effective_ids=True)
        print(serve())"""
    with tempfile.TemporaryDirectory(dir="/tmp") as name, tempfile.TemporaryDirectory(dir="/tmp") as cache:
        paths = [Path(copy(each, name)) for each in (tuned, db)]
        for each in (*paths, Path(name)):
            each.chmod(0o555)
        done = python(code, *paths, XDG_CACHE_HOME=cache)
        assert (done.stdout, f"counted in {cache}" in done.stderr) == ("1\n", True), done.stderr
        assert [row["calls"] for row in KernelDatabase(f"{cache}/cinn-ray/misses.db").misses()] == [2]


def test_a_child_that_is_forked_after_the_first_run_runs(tuned, db):
    model, feeds = cinn_ray.load(tuned, db, threads=2), {"x": random(20_000, 24), "w": random(24)}
    expected = model.run(feeds)["y"]
    child = os.fork()
    if not child:
        os._exit(0 if np.array_equal(model.run(feeds)["y"], expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_one_database_gives_the_same_bits_each_time(tuned, db, tmp_path):
    code = """
        import sys, cinn_ray, numpy
        x = numpy.random.default_rng(0).standard_normal((20000, 24), "f")
        for threads in 1, 2, 5:
            model = cinn_ray.load(*sys.argv[1:], on_miss="error", threads=threads)
            print(sum(int(model.run({"x": x[:n], "w": x[0]})["y"].view("u4").sum()) for n in (7, 33, 20000)))"""
    KernelDatabase(db).export(bundle := tmp_path / "bundle.db")
    printed = [
        python(code, tuned, each, PYTHONHASHSEED=seed).stdout.split() for each, seed in ((db, "1"), (bundle, "2"))
    ]
    assert printed == [[printed[0][0]] * 3] * 2
