"""Recording the shapes that run untuned, and tuning them."""

import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import get_context

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cinn_ray
from cinn_ray import KernelDatabase
from cinn_ray.errors import DatabaseError, UsageError
from cinn_ray.planning.demand import collect_demands
from cinn_ray.planning.restoring import restore_model
from cinn_ray.serving import shape_recorder
from cinn_ray.storage.raw_sql import digest
from tests.fuzz.cases import random_model
from tests.helpers import LAYER_NORM, assert_within_reference, parse, planned, random
from tests.storage.samples import execute
from tests.without_ray import InProcessJob


def serve(model, *sizes):
    for size in sizes:
        model.run({"x": random(size, 24), "w": random(24)})
    return model


def counts(db):
    return [(row["dims"]["n"], row["calls"]) for row in KernelDatabase(db).misses()]


def test_untuned_shapes_are_counted_and_tuned_without_the_model(without_ray, tuned, db, any_db):
    KernelDatabase(any_db).import_(db)
    for _ in range(2):
        serve(cinn_ray.load(tuned, any_db, on_miss="record"), 9, 100, 200, 200, 3).flush()
    assert counts(any_db) == [(200, 4), (100, 2), (3, 2)]
    summary = cinn_ray.warm(db=any_db, misses=True, trials=1)
    assert (summary.compiled, summary.dims, counts(any_db)) == (2, {"n": (3, 200)}, [])
    points = {row["bucket"]: row["points"] for row in KernelDatabase(any_db).ls()}
    (nearby,), (busiest,) = points["S=65..256,R=24"]
    assert (nearby % 2, busiest) == (1, 200)
    assert serve(cinn_ray.load(tuned, any_db, on_miss="error"), 100, 200, 3).stats.untuned_calls == 0


def test_a_database_that_lacks_the_plan_gets_it_with_the_counts(tuned, db, tmp_path, postgres_url):
    for place in (tmp_path / "misses.db", postgres_url):
        serve(cinn_ray.load(tuned, db, on_miss="record", misses_file=place), 100).flush()
        assert counts(place) == [(100, 1)]
        assert KernelDatabase(place).verify() == []
        assert cinn_ray.warm(db=place, misses=True, dry_run=True).left == 2


def test_the_most_used_goes_first_and_only_its_leaf_is_built(db, monkeypatch):
    tasks, honest = [], InProcessJob.send
    monkeypatch.setattr("cinn_ray.warming.run.RayJob", InProcessJob)
    monkeypatch.setattr(InProcessJob, "send", lambda *arguments: (tasks.append(arguments[2]), honest(*arguments)))
    model = parse("(float[n] a, float[m] b) => (float[k] y) { y = Sub(a, b) }")
    served = cinn_ray.load(model, db, on_miss="record")
    calls = [{"a": random(n), "b": random(m)} for n, m in ((50_000, 50_000), (1, 9), (1, 9))]
    for feeds in calls:
        served.run(feeds)
    assert cinn_ray.warm(db=db, misses=True, trials=1).compiled == 2
    assert [bucket.label for task in tasks for bucket in task.buckets] == ["S=5..16,R=1", "S=16385..65536,R=1"]
    served = cinn_ray.load(model, db, on_miss="error")
    for feeds in calls:
        assert_within_reference(model, feeds, served.run(feeds))
    assert served.stats.untuned_calls == 0


@settings(max_examples=8)
@given(st.randoms(use_true_random=True))
def test_a_stored_plan_asks_for_the_same_kernels_as_its_model(rng):
    def wishes(model):
        ranges = dict.fromkeys(model.plan["dims"], (1, 6))
        return {demand.info.hash: set(demand.labels) for demand in collect_demands([model], ranges)}

    model = planned(random_model(rng))
    records = {digest(text): text for text in model.records}
    assert wishes(restore_model("", model.key, model.constants, model.plan, 1, records)) == wishes(model)


@pytest.mark.parametrize("kind", ["bundle", "standby"])
def test_a_database_that_takes_no_counts_leaves_them_to_a_file(without_ray, tuned, db, tmp_path, kind, request):
    place = tmp_path / "served.db"
    if kind == "bundle":
        KernelDatabase(db).export(place)
    else:
        KernelDatabase(url := request.getfixturevalue("postgres_url")).import_(db)
        place = url + "?options=-c%20default_transaction_read_only%3Don"
    before = kind == "standby" or place.read_bytes()
    with pytest.warns(UserWarning, match="counted in .*misses.db instead"):
        serve(cinn_ray.load(tuned, place, on_miss="record"), 100).flush()
    assert kind == "standby" or place.read_bytes() == before
    file = tmp_path / "cache" / "misses.db"
    assert counts(file) == [(100, 1)]
    for other, left in ((db, 1), (tmp_path / "unrelated.db", 0)):
        assert cinn_ray.warm(db=other, misses=True, dry_run=True).left == left
    shutil.move(file, tmp_path / "copied.db")
    assert cinn_ray.warm(db=tmp_path / "new.db", misses_file=tmp_path / "copied.db", dry_run=True).left == 2


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_no_call_is_lost_or_counted_twice_among_threads_and_forks(tuned, db, monkeypatch):
    monkeypatch.setattr(shape_recorder, "FLUSH_SECONDS", 0.01)
    model = cinn_ray.load(tuned, db, on_miss="record")
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda size: serve(model, *[size] * 300), (1, 1, 1, 2)))
    monkeypatch.setattr(shape_recorder, "FLUSH_SECONDS", 600)  # The child's end is what makes it write.
    child = get_context("fork").Process(target=serve, args=(model, 2))
    child.start()
    child.join()
    deadline = time.monotonic() + 30
    while counts(db) != [(1, 900), (2, 301)]:
        assert time.monotonic() < deadline, counts(db)
        model.flush()


def test_a_process_ends_while_a_daemon_thread_still_serves(tuned, db):
    code = """if True:
        import sys, threading, time, numpy, cinn_ray
        model, feeds = cinn_ray.load(*sys.argv[1:], on_miss="record"), {"x": numpy.ones((1, 24), "f"), "w": [1] * 24}
        def serve():
            while model.run(feeds): time.sleep(0.002)
        model.run(feeds)
        threading.Thread(target=serve, daemon=True).start()"""
    subprocess.run([sys.executable, "-c", code, tuned, db], check=True, timeout=60)
    assert [size for size, _ in counts(db)] == [1]


def test_a_server_that_is_down_is_not_waited_for(tuned, db, postgres_server, postgres_url, monkeypatch):
    KernelDatabase(postgres_url).import_(db)
    model = serve(cinn_ray.load(tuned, postgres_url, on_miss="record"), 100)
    postgres_server.stop()
    with monkeypatch.context() as patch, pytest.raises(DatabaseError, match="Cannot connect"):
        patch.setattr("cinn_ray.storage.connection.time", None)  # Retrying would need the clock.
        model.flush()
    postgres_server.start()
    model.flush()
    assert counts(postgres_url) == [(100, 1)]


def test_counts_that_cannot_be_written_are_kept(tuned, db, tmp_path):
    (obstacle := tmp_path / "folder").touch()
    model = serve(cinn_ray.load(tuned, db, on_miss="record", misses_file=obstacle / "misses.db"), 100)
    with pytest.raises(DatabaseError):
        model.flush()
    obstacle.unlink()
    model.flush()
    assert (counts(obstacle / "misses.db"), counts(db)) == ([(100, 1)], [])


def test_with_nothing_to_tune(tuned, db, tmp_path):
    summary = cinn_ray.warm(db=tmp_path / "absent.db", misses=True)
    assert (summary.kernels, "recorded no shapes" in summary.notes[0]) == (0, True)
    assert not (tmp_path / "absent.db").exists()
    with pytest.raises(UsageError, match="No shapes were recorded"):
        cinn_ray.warm(db=db, misses_file=tmp_path / "absent.db")
    serve(cinn_ray.load(tuned, db, on_miss="record"), 100).flush()
    execute(db, "UPDATE fusion_groups SET record = ''")
    assert "need its file" in cinn_ray.warm(db=db, misses=True).failures[0]
    assert cinn_ray.warm(parse(LAYER_NORM), db=db, misses=True, dry_run=True).left == 1
