import pytest

from cinn_ray import KernelDatabase
from cinn_ray.errors import DatabaseError
from cinn_ray.formats.records import Binary, Check, KernelRecord
from cinn_ray.storage import tuning_results
from cinn_ray.storage.connection import Database
from tests.storage.samples import add, add_model, contents, execute, hash_of

UNCHECKED = KernelRecord("generic", "untuned", {}, Binary(b"unchecked"))
VICTIM = f"fusion_hash = '{hash_of('1')}'"
ITS_BINARY = f"hash IN (SELECT binary_hash FROM kernels WHERE {VICTIM})"


def fill(db):
    add(db, "1", "S=2..4,R=1", 2.0)
    add(db, "2")
    add_model(db, "model.onnx", "1", "2")
    tuning_results.save_launcher(Database(db), "x86_64", b"launcher")
    return KernelDatabase(db)


def check(db, damage, tables, kernels_left):
    database = fill(db)
    assert database.verify() == []
    execute(db, damage)
    assert [row["table"] for row in database.verify()] == tables
    assert [row["table"] for row in database.verify(repair=True)] == tables
    assert (database.verify(), len(database.ls())) == ([], kernels_left)


@pytest.mark.parametrize(
    ("damage", "tables", "kernels_left"),
    [
        (f"UPDATE binaries SET code = substr(code, 2) WHERE {ITS_BINARY}", ["kernels", "binaries"], 1),
        ("UPDATE binaries SET code = 'text' WHERE source = ''", ["runners", "binaries"], 2),
        (f"UPDATE fusion_groups SET record = '3' WHERE {VICTIM}", ["fusion_groups"], 2),
        ("UPDATE plans SET plan = plan || ' '", ["plans", "aliases"], 2),
    ],
)
def test_what_was_altered_is_found_and_dropped(any_db, damage, tables, kernels_left):
    check(any_db, damage, tables, kernels_left)


@pytest.mark.parametrize(
    ("damage", "tables", "kernels_left"),
    [
        (f"DELETE FROM binaries WHERE {ITS_BINARY}", ["kernels"], 1),
        (f"DELETE FROM fusion_groups WHERE {VICTIM}", ["kernels", "trials"], 1),
        (f"UPDATE kernels SET schedule = '{{' WHERE {VICTIM}", ["kernels"], 1),
        ("UPDATE plans SET constants = 'x'", ["plans", "aliases"], 2),
    ],
)
def test_what_only_sqlite_lets_happen(db, damage, tables, kernels_left):
    check(db, damage, tables, kernels_left)


def test_a_row_that_cannot_be_read_names_the_remedy(db):
    database = fill(db)
    execute(db, "UPDATE kernels SET schedule = '{'")
    with pytest.raises(DatabaseError, match="db verify --repair"):
        database.ls()


def test_recorded_dims_that_cannot_be_read_name_the_remedy_which_works(any_db):
    database = fill(any_db)
    columns = "graph_hash, constants_hash, target, dims, calls, seen_at"
    values = "graph_hash, constants_hash, 'cpu', '{', 1, created_at"
    execute(any_db, f"INSERT INTO misses ({columns}) SELECT {values} FROM plans LIMIT 1")
    with pytest.raises(DatabaseError, match="db verify --repair"):
        database.misses()
    assert [row["table"] for row in database.verify(repair=True)] == ["misses"]
    assert database.misses() == []


def test_verifying_changes_nothing(db):
    database = fill(db)
    execute(db, "UPDATE binaries SET code = 'text'")
    before = contents(db)
    assert len(database.verify()) == 6
    assert contents(db) == before


def test_corrupt_pages_are_reported_and_left_alone(db):
    database = fill(db)
    ((page,),) = execute(db, "SELECT rootpage FROM sqlite_master WHERE name = 'kernels'")
    data = bytearray(db.read_bytes())
    data[(page - 1) * 4096 : page * 4096] = b"\xff" * 4096
    db.write_bytes(data)
    assert database.verify()
    with pytest.raises(DatabaseError, match="dropping rows cannot mend"):
        database.verify(repair=True)
    assert db.read_bytes() == data


def add_unchecked(db, record, probe):
    checks = {UNCHECKED.binary.hash: Check("unchecked", "")}
    result = tuning_results.GroupResult(record, "neg", "cuda:sm_90", [UNCHECKED], (), checks=checks, probe=probe)
    tuning_results.save_groups(Database(db), [result])
    add_model(db, f"{record}.onnx", record, generic=True)
    return KernelDatabase(db)


@pytest.mark.parametrize(
    ("damage", "tables"),
    [("UPDATE probes SET cases = 'x'", ["kernels", "probes"]), ("DELETE FROM probes", ["kernels"])],
)
def test_an_unchecked_kernel_needs_its_probe(any_db, damage, tables):
    database = add_unchecked(any_db, "1", b"probe")
    assert (database.verify(), database.models()[0]["targets"]) == ([], ["cuda:sm_90"])
    execute(any_db, damage)
    assert database.models()[0]["targets"] == []
    assert [[row["table"] for row in database.verify(repair=True)] for _ in range(2)] == [tables, []]


def test_a_probe_counts_towards_the_size_and_goes_with_its_group(any_db):
    for record in "12":
        database = add_unchecked(any_db, record, bytes(500_000))
    assert len(database.gc(max_size="900kB")["models"]) == 1
    assert execute(any_db, "SELECT count(*) FROM probes") == [(1,)]
