import math

import pytest

from cinn_ray import KernelDatabase
from cinn_ray.errors import UsageError
from cinn_ray.storage import queries
from cinn_ray.storage.connection import Database
from cinn_ray.storage.recording import Miss, add_misses
from tests.storage.samples import TARGET, add, add_model, backdate, execute, hash_of

SMALL, LARGE = "S=5..16,R=1", "S=17..64,R=1"


def fill(db):
    """Each kernel that was tuned is known by its gain."""
    add(db, "1", ops="exp sum -> float32[d0]")
    add(db, "1", LARGE, 1.25, ops="exp sum -> float32[d0]", pinned=True)
    add(db, "1", SMALL, 2.0, ops="exp sum -> float32[d0]", hardware="8 threads")
    add(db, "2", SMALL, 3.0, ops="expm1 -> float32[d0]", target="cuda:sm_90")
    add(db, "3", SMALL, 4.0, target="cuda:sm_90~fold_ifs", revision=1)
    add_model(db, "a.onnx", "1", "2")
    backdate(db, "kernels", 10, "revision = 1")
    return KernelDatabase(db)


def test_each_filter(any_db):
    store = fill(any_db)
    for filters, gains in [
        ({"model": "a.onnx"}, {None, 1.25, 2, 3}),
        ({"model": store.models()[0]["id"], "target": "CUDA"}, {3}),
        ({"group": hash_of("2")[:6].upper()}, {3}),
        ({"op": "Exp"}, {None, 1.25, 2}),
        ({"op": "tanh"}, set()),
        ({"target": "cuda:sm_90"}, {3, 4}),
        ({"target": ["cpu:x86-64-v2", "cuda:sm_90~fold_ifs"]}, {4}),
        ({"status": "untuned"}, {None}),
        ({"pinned": True}, {1.25}),
        ({"min_gain": 2, "max_gain": 3.5}, {2, 3}),
        ({"older_than": "9d"}, {4}),
        ({"newer_than": "1h", "target": "cuda"}, {3}),
    ]:
        assert {row["gain"] for row in store.ls(**filters)} == gains, filters


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ({"model": "b.onnx"}, "Did you mean 'a.onnx'"),
        ({"model": "m" * 300}, "is no file"),
        ({"op": "softmax"}, "made of these"),
        ({"status": "fast"}, "one of tuned"),
        ({"older_than": "yesterday"}, "such as 90s"),
        ({"limit": -1}, "0 or more"),
        ({"target": "cuda:sm_9"}, "Unknown target"),
    ],
)
def test_a_filter_that_can_match_nothing_is_an_error(db, filters, message):
    with pytest.raises(UsageError, match=message):
        fill(db).ls(**filters)


def test_pages_are_slices_of_the_whole_list(any_db, monkeypatch):
    store = fill(any_db)
    whole = store.ls()
    assert [row["bucket"] for row in whole if row["target"] == TARGET] == ["generic", SMALL, LARGE]
    monkeypatch.setattr(queries, "_ROWS_PER_READ", 2)
    for filters in ({}, {"status": "tuned"}, {"model": "a.onnx"}):
        rows = store.ls(**filters)
        assert filters or rows == whole
        for offset in range(7):
            assert store.ls(**filters, offset=offset, limit=3) == rows[offset : offset + 3]


def test_stats_say_what_rows_were_tuned_on(any_db):
    stats = fill(any_db).stats()
    assert [stats[name] for name in ("models", "groups", "kernels", "binaries", "trials")] == [1, 3, 5, 5, 4]
    row = stats["targets"][1]
    assert [row[name] for name in ("target", "device", "threads", "tuned", "pinned")] == [TARGET, "A CPU", 2, 2, 1]
    assert row["gain"] == pytest.approx(math.sqrt(1.25 * 2))


def test_the_views(any_db):
    fill(any_db)
    entry = add_model(any_db, "a.onnx", "1", "2")
    add_misses(Database(any_db), entry, {}, [Miss(entry.key, TARGET, {"n": 7}, 3)] * 2)
    joined = "cinn_models JOIN cinn_model_groups USING (model_id) JOIN cinn_kernels USING (fusion_hash)"
    assert execute(any_db, f"SELECT model, hardware, gain, schedule FROM {joined} WHERE gain > 1.5 ORDER BY gain") == [
        ("a.onnx", "8 threads", 2.0, '{"unroll": 2.0}'),
        ("a.onnx", "", 3.0, '{"unroll": 3.0}'),
    ]
    assert execute(any_db, "SELECT hardware FROM cinn_trials ORDER BY position") == [
        ("",),
        ("8 threads",),
        ("",),
        ("",),
    ]
    missed = "SELECT model, dims, calls FROM cinn_misses JOIN cinn_models USING (model_id)"
    assert execute(any_db, missed) == [("a.onnx", '{"n": 7}', 6)]


def test_diff_of_two_databases(db, any_db, tmp_path):
    old, other = fill(any_db), tmp_path / "other.db"
    old.export(other, target="cpu")
    assert old.diff(other, target="cpu") == []
    add(other, "1", SMALL, 2.5, time=0.5, hardware="8 threads")
    add(other, "4")
    rows = {row["fusion_hash"]: row for row in old.diff(other, source=True)}
    assert [rows[hash_of(name)]["change"] for name in "1234"] == ["changed", "removed", "removed", "added"]
    changed = rows[hash_of("1")]
    assert (changed["schedule"], changed["old_time_us"], changed["new_time_us"]) == ({"unroll": [2, 2.5]}, 1, 0.5)
    assert [line[:3] for line in changed["source_diff"].splitlines()[3:]] == [" //", "-//", "+//"]
    assert changed["times_compare"]
    execute(other, "UPDATE kernels SET threads = 64")
    assert not old.diff(other, group=hash_of("1"))[0]["times_compare"]


def test_diff_of_a_model_covers_its_groups_on_both_sides(db, tmp_path):
    other = tmp_path / "other.db"
    for database, record in ((db, "1"), (other, "2")):
        add(database, record)
        add_model(database, "a.onnx", record)
    add(other, "3")
    add_model(other, "b.onnx", "3")

    def changes(old, new, model):
        return {row["fusion_hash"]: row["change"] for row in KernelDatabase(old).diff(new, model=model)}

    assert changes(db, other, "a.onnx") == {hash_of("1"): "removed", hash_of("2"): "added"}
    assert changes(db, other, "b.onnx") == {hash_of("3"): "added"}
    assert changes(other, db, "b.onnx") == {hash_of("3"): "removed"}


def test_diff_of_two_revisions(db):
    add(db, "1", SMALL, 2.0, revision=1)
    with pytest.raises(UsageError, match="no two revisions"):
        KernelDatabase(db).diff()
    add(db, "1", SMALL, 3.0, revision=2)
    assert [(row["old_gain"], row["new_gain"]) for row in KernelDatabase(db).diff()] == [(2, 3)]
    assert KernelDatabase(db).diff(revisions=(2, 1))[0]["new_gain"] == 2


def test_a_pin_stays_where_it_is_until_it_is_moved(any_db):
    store = KernelDatabase(any_db)

    def pinned():
        return [(row["revision"], row["gain"]) for row in store.ls(pinned=True)]

    add(any_db, "1", SMALL, 2.0, revision=1)
    assert store.pin(hash_of("1")) == {"kernels": 1}
    add(any_db, "1", SMALL, 9.0, revision=1)
    add(any_db, "1", SMALL, 3.0, revision=2)
    store.pin(hash_of("1"))
    assert pinned() == [(1, 2)]
    store.pin(hash_of("1"), revision=2)
    assert pinned() == [(2, 3)]
    assert (store.pin(remove=True), pinned()) == ({"kernels": 1}, [])
