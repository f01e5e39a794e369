"""Signed bundles and jobs, and what is refused under $CINN_RAY_TRUSTED_KEYS."""

import gzip
import json
import random
import shutil
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import cinn_ray
from cinn_ray import KernelDatabase
from cinn_ray.errors import DatabaseError, TrustError, UsageError
from cinn_ray.formats.records import Binary
from cinn_ray.kernel_lookup import probing
from cinn_ray.storage import seals
from cinn_ray.storage.raw_sql import digest
from cinn_ray.storage.signatures import is_harmless
from cinn_ray.submission.job_archive import pack, unpack
from cinn_ray.tuning.builder import Builder
from cinn_ray.warming.job import make_job
from tests.helpers import EXHAUSTIVE, HOST, parse, save
from tests.kernel_lookup.test_probing import elsewhere
from tests.storage import released
from tests.storage.keys import KeyFiles, write_key
from tests.storage.samples import add, add_model, contents, execute
from tests.without_ray import InProcessJob

pytestmark = [pytest.mark.usefixtures("without_ray"), pytest.mark.filterwarnings("error")]

X, DIMS = np.linspace(-1, 1, 3, dtype="f"), {"n": 3}
SUBTRACT = "(float[n] x) => (float[n] y) { y = Sub(x, one) }"


class Site(NamedTuple):
    """Two models, their unsigned database, and the bundle of it that `ours` signed."""

    model: Path
    other: Path
    unsigned: Path
    bundle: Path
    ours: KeyFiles
    theirs: KeyFiles


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signed")
    model = save(folder, SUBTRACT, one=np.float32(1.5))
    other = save(folder, "(float[n] x) => (float[n] y) { y = Neg(x) }", "other.onnx")
    keys = write_key(folder, "ours"), write_key(folder, "theirs")
    site = Site(model, other, folder / "unsigned.db", folder / "bundle.db", *keys)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cinn_ray.warming.run.RayJob", InProcessJob)
        patch.delenv("CINN_RAY_TRUSTED_KEYS", raising=False)
        cinn_ray.warm([model, other], DIMS, HOST.name, site.unsigned, trials=0)
        KernelDatabase(site.unsigned).export(site.bundle, sign=site.ours.private)
    return site


@pytest.fixture
def site(built, tmp_path):
    return built._replace(
        **{name: Path(shutil.copy(getattr(built, name), tmp_path)) for name in ("unsigned", "bundle")}
    )


@pytest.fixture
def trust(monkeypatch):
    def set_keys(*keys):
        monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", ":".join(key.public for key in keys))
        if not keys:
            monkeypatch.delenv("CINN_RAY_TRUSTED_KEYS")

    return set_keys


@pytest.fixture(autouse=True)
def stored_launcher(built, monkeypatch):
    """Compiling one would take most of these tests' time."""
    ((code,),) = execute(built.unsigned, "SELECT code FROM binaries JOIN runners ON hash = binary_hash")
    monkeypatch.setattr("cinn_ray.warming.run.build_launcher", lambda _: code)


def assert_serves(model, db, on_miss="error"):
    loaded = cinn_ray.load(model, db, on_miss=on_miss)
    np.testing.assert_array_equal(loaded.run({"x": X})["y"], X - 1.5)
    return loaded


def assert_refused(site, db, match, on_miss="error"):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        patch.setattr("ctypes.CDLL.__init__", lambda *_, **__: pytest.fail("Native code was loaded."))
        with pytest.raises(TrustError, match=match):
            cinn_ray.load(site.model, db, on_miss=on_miss)


def imported(site, db):
    KernelDatabase(db).import_(site.bundle)
    return db


def signers(db):
    return len(execute(db, "SELECT DISTINCT signer FROM signatures"))


def test_a_signed_bundle_serves_with_and_without_the_variable(site, trust):
    before = site.bundle.read_bytes()
    assert_serves(site.model, site.bundle)
    trust(site.theirs, site.ours)
    assert assert_serves(site.model, site.bundle).stats.generic_calls == 0
    assert KernelDatabase(site.bundle).verify() == []
    KernelDatabase(site.bundle).gc()
    assert site.bundle.read_bytes() == before


@pytest.mark.parametrize("on_miss", ["error", "compile", "record"])
def test_no_signature_and_a_strangers_are_refused_whatever_on_miss_is(site, trust, on_miss, db):
    stripped = imported(site, db)
    trust(site.theirs)
    assert_refused(site, site.unsigned, "no key in .CINN_RAY_TRUSTED_KEYS signed", on_miss)
    assert_refused(site, stripped, "no key in .CINN_RAY_TRUSTED_KEYS signed", on_miss)
    assert_refused(site, site.bundle, "its signer, SHA256:", on_miss)


def test_an_import_of_what_is_not_all_trusted_writes_nothing(site, trust, tmp_path, db):
    partly = imported(site, tmp_path / "partly.db")
    add(partly)
    for source, key in ((site.unsigned, site.ours), (site.bundle, site.theirs), (partly, site.ours)):
        trust(key)
        with pytest.raises(TrustError):
            KernelDatabase(db).import_(source)
        with pytest.raises(TrustError):
            KernelDatabase(source).verify(repair=True)
    assert not db.exists()


def test_a_source_that_changes_during_an_import_is_checked_again(site, trust, db, monkeypatch):
    trust(site.ours)
    monkeypatch.setattr("cinn_ray.storage.bundles.require_signed", lambda *_: None)
    with pytest.raises(TrustError, match="was stopped"):
        KernelDatabase(db).import_(site.unsigned)
    assert execute(db, "SELECT count(*) FROM binaries") == [(0,)]


def test_a_bundle_with_any_one_byte_changed_is_refused(site, trust, db):
    data = site.bundle.read_bytes()
    # The header says whether there is a seal, and the last bytes are the seal.
    edges = [*range(110), *range(len(data) - 100, len(data))]
    chance = random.Random(0)
    positions = [*edges, *chance.sample(range(len(data)), 20_000 if EXHAUSTIVE else 300)]
    changes = ((at, at + 1, bytes([data[at] ^ chance.randrange(1, 256)])) for at in positions)
    for start, end, new in (*changes, (len(data) - 1, len(data), b""), (len(data), len(data), b"\0")):
        site.bundle.write_bytes(data[:start] + new + data[end:])
        trust(*[site.ours] * (start % 2))
        with pytest.raises((TrustError, DatabaseError)):
            KernelDatabase(db).import_(site.bundle)
        if start < 110 or start % 8 == 0:
            trust(site.ours)
            with pytest.raises((TrustError, DatabaseError)):
                cinn_ray.load(site.model, site.bundle)
    assert not db.exists()
    with pytest.raises(TrustError, match="has been changed since it was signed"):
        KernelDatabase(site.bundle).export(db)


def test_a_bundle_that_changes_after_it_was_checked_is_checked_again(site, trust, monkeypatch):
    monkeypatch.setattr(seals, "_SETTLED_SECONDS", -1)
    trust(site.ours)
    assert_serves(site.model, site.bundle)
    with site.bundle.open("ab") as file:
        file.write(b"\0")
    assert_refused(site, site.bundle, "has been changed")


def forge_binary(db, table):
    forged = Binary(b"forged")
    execute(db, f"INSERT INTO binaries VALUES ('{forged.hash}', x'{forged.code.hex()}', '')")
    execute(db, f"UPDATE {table} SET binary_hash = '{forged.hash}'")


def forge_plan(db):
    for graph, text in execute(db, "SELECT graph_hash, plan FROM plans"):
        plan = json.loads(text)
        plan["steps"][0]["generic"]["buffers"].reverse()
        text = json.dumps(plan)
        execute(db, f"UPDATE plans SET plan = '{text}', checksum = '{digest(text)}' WHERE graph_hash = '{graph}'")


def swap(db, table, column):
    first, second = (name for (name,) in execute(db, f"SELECT DISTINCT {column} FROM {table}"))
    for old, new in ((first, "third"), (second, first), ("third", second)):
        execute(db, f"UPDATE {table} SET {column} = '{new}' WHERE {column} = '{old}'")


FORGERIES = {
    "a kernel": lambda db: forge_binary(db, "kernels"),
    "the launcher": lambda db: forge_binary(db, "runners"),
    "a plan": forge_plan,
    "another group's kernel": lambda db: swap(db, "kernels", "fusion_hash"),
    "another model's plan": lambda db: swap(db, "plans", "graph_hash"),
    "a kernel's ABI": lambda db: execute(db, "UPDATE kernels SET abi = 1"),
    "the launcher's ABI": lambda db: execute(db, "UPDATE runners SET abi = 1"),
    "a kernel's target": lambda db: execute(db, "UPDATE kernels SET target = 'cpu:x86-64-v2'"),
    "a plan's revision": lambda db: execute(db, "UPDATE plans SET revision = 6"),
    "a schedule": lambda db: execute(db, """UPDATE kernels SET schedule = '{"unroll": 3}'"""),
    "a signature": lambda db: execute(db, "UPDATE signatures SET signature = substr(signature, 3) || '00'"),
}


@pytest.mark.parametrize("what", FORGERIES)
def test_a_forgery_with_sound_checksums_is_refused(site, trust, db, tmp_path, what):
    if what == "a kernel's target" and not HOST.name.startswith(("cpu:x86-64-v3", "cpu:x86-64-v4")):
        pytest.skip("This machine runs no second target.")
    FORGERIES[what](imported(site, db))
    trust(site.ours)
    assert_refused(site, db, "is refused")
    with pytest.raises(TrustError, match="Nothing was imported"):
        KernelDatabase(tmp_path / "new.db").import_(db)
    with pytest.raises(TrustError, match="was not written"):
        KernelDatabase(db).export(tmp_path / "new.db", sign=site.ours.private)


def test_an_unsigned_plan_of_a_session_is_refused_beside_its_decoders_signed_one(site, trust, db, tmp_path):
    decoder = parse("""(float[b, s, 4] x, float[b, p, 4] past) => (y, present) {
        present = Concat<axis = 1>(past, x)  y = ReduceMax(present) }""")
    cinn_ray.load(decoder, db)
    KernelDatabase(db).export(tmp_path / "plain.db", sign=site.ours.private)
    KernelDatabase(db).import_(tmp_path / "plain.db")
    cinn_ray.load(decoder, db).session()
    trust(site.ours)
    with pytest.raises(TrustError, match="signed the plan"):
        cinn_ray.load(decoder, db, on_miss="error").session()


def test_a_status_does_not_decide_what_code_runs(site, trust, db, monkeypatch):
    """No signature covers it. OpenBLAS would take the kernel's arguments for a product's."""
    execute(imported(site, db), "UPDATE kernels SET status = 'library'")
    monkeypatch.setattr("cinn_ray.runtime.assembly.OpenBlasCall", lambda _: pytest.fail("OpenBLAS was called."))
    trust(site.ours)
    assert_serves(site.model, db)


def test_a_forged_plan_is_passed_over_where_the_model_may_be_planned(site, trust, db):
    forge_plan(imported(site, db))
    trust(site.ours)
    with pytest.warns(UserWarning, match="stores nothing"), pytest.warns(UserWarning, match="is planned here"):
        assert assert_serves(site.model, db, "compile").stats.compiles == 0


def test_an_unsigned_bucket_is_passed_over_until_a_refresh_finds_it_signed(site, trust, db):
    execute(imported(site, db), """UPDATE kernels SET schedule = '{"unroll": 3}' WHERE bucket != 'generic'""")
    trust(site.ours)
    with pytest.warns(UserWarning, match="kernels for 1 bucket that no key"):
        loaded = assert_serves(site.model, db)
        assert (loaded.stats.generic_calls, loaded.refresh()) == (1, 0)
    imported(site, db)
    assert loaded.refresh() == 1


def test_a_refresh_takes_a_signed_bucket_beside_an_unsigned_generic_kernel_and_launcher(site, trust, db):
    execute(imported(site, db), "DELETE FROM kernels WHERE bucket != 'generic'")
    trust(site.ours)
    loaded = assert_serves(site.model, db)
    execute(imported(site, db), """UPDATE kernels SET schedule = '{"unroll": 3}' WHERE bucket = 'generic'""")
    forge_binary(db, "runners")
    with pytest.warns(UserWarning, match="kernels for 1 bucket that no key"):
        assert loaded.refresh() == 1
    np.testing.assert_array_equal(loaded.run({"x": X})["y"], X - 1.5)


def test_what_is_absent_is_compiled_and_not_stored(site, trust, db):
    KernelDatabase(site.bundle).export(db.with_name("other.db"), model=site.other)
    KernelDatabase(db).import_(db.with_name("other.db"))
    before = contents(db)
    trust(site.ours)
    with pytest.warns(UserWarning, match="stores nothing"):
        assert assert_serves(site.model, db, "compile").stats.compiles == 1
    assert contents(db) == before


def test_signatures_stay_through_import_export_pins_and_gc(site, trust, any_db, tmp_path):
    database = KernelDatabase(any_db)
    database.import_(site.unsigned)
    execute(any_db, "UPDATE kernels SET status = 'tuned', schedule = '{}'")  # These would win if signatures did not.
    for source in (site.bundle, site.unsigned, site.bundle):
        database.import_(source)
    count = "SELECT count(*) FROM signatures"
    assert execute(any_db, count) == execute(site.bundle, count)
    trust(site.ours)
    database.pin(model=site.model)
    assert database.gc(max_size=0)["models"] == ["other.onnx"]
    assert_serves(site.model, any_db)
    database.export(tmp_path / "again.db")
    assert_serves(site.model, tmp_path / "again.db")
    assert execute(any_db, count) == execute(tmp_path / "again.db", count) < execute(site.bundle, count)


def test_an_export_that_leaves_a_model_out_is_signed_too(site, trust, db):
    add_model(site.unsigned, "elsewhere.onnx", "{}", generic=True)
    add(site.unsigned, target="cuda:sm_90")
    assert KernelDatabase(site.unsigned).export(db, target=HOST.name, sign=site.ours.private)["models"] == 2
    trust(site.ours)
    assert_serves(site.model, db)


def test_a_write_makes_a_signed_bundle_one_with_signed_rows(site, trust):
    trust(site.ours)
    KernelDatabase(site.bundle).pin(model=site.model)
    assert_serves(site.model, site.bundle)
    KernelDatabase(site.bundle).export(site.bundle.with_name("next.db"), sign=site.ours.private)
    KernelDatabase(site.bundle.with_name("next.db")).export(site.bundle)  # It is still a bundle, so it is replaced.


def test_a_key_is_rotated_by_an_export_and_an_import(site, trust, db, program):
    imported(site, db)
    trust(site.ours)
    program("db", "export", "new.db", "--db", db, "--sign", site.theirs.private)
    trust(site.theirs)
    assert "is refused" in program("db", "import", site.bundle, "--db", db, code=1).err
    program("db", "import", "new.db", "--db", db)
    for key in (site.ours, site.theirs):
        trust(key)
        assert_serves(site.model, db)


def test_a_job_builds_again_what_it_found_unsigned_and_signs_only_that(site, trust, any_db):
    KernelDatabase(any_db).import_(site.unsigned)
    if isinstance(any_db, Path):  # PostgreSQL's foreign keys would refuse the swap.
        swap(any_db, "kernels", "fusion_hash")
    summary = cinn_ray.warm(site.model, DIMS, HOST.name, any_db, trials=0, sign=site.ours.private)
    assert summary.compiled
    trust(site.ours)
    assert_serves(site.model, any_db)
    with pytest.raises(TrustError):
        cinn_ray.load(site.other, any_db, on_miss="error")
    before = contents(any_db)
    assert cinn_ray.warm(site.model, DIMS, HOST.name, any_db, trials=0, sign=site.ours.private).compiled == 0
    assert contents(any_db) == before


def test_a_job_signs_a_tuned_database_without_a_search(site, trust, tuned, db):
    def rows():
        return [(row["bucket"], row["status"], row["time_us"], row["pinned"]) for row in KernelDatabase(db).ls()]

    KernelDatabase(db).pin(model=tuned, bucket=rows()[-1][0])
    before = rows()
    assert cinn_ray.warm(tuned, {"n": (5, 64)}, "cpu", db, sign=site.ours.private).trials == 0
    assert rows() == before
    trust(site.ours)
    assert KernelDatabase(db).verify() == []


def test_a_job_builds_on_a_trusted_keys_rows_and_leaves_their_signatures_alone(site, trust, db):
    imported(site, db)
    trust(site.ours)
    assert cinn_ray.warm(site.model, DIMS, HOST.name, db, trials=0, sign=site.theirs.private).compiled == 0
    assert signers(db) == 1
    with pytest.raises(UsageError, match="Give --sign"):
        cinn_ray.warm(site.model, DIMS, HOST.name, db, trials=0)
    assert cinn_ray.warm(site.model, DIMS, HOST.name, site.unsigned, check=True).left == 2


def test_a_job_makes_no_code_from_an_unsigned_plan_or_a_schedule_that_could_spell_some(site, db, monkeypatch):
    loaded = assert_serves(site.model, site.unsigned, "record")
    loaded.flush()
    summary = cinn_ray.warm(db=site.unsigned, misses=True, sign=site.ours.private)
    assert "under a trusted key" in summary.failures[0]
    assert signers(site.unsigned) == 0

    execute(site.unsigned, """UPDATE kernels SET status = 'tuned', pinned = 1, schedule = '{"unroll": "abort()"}'""")
    sources, compile_source = [], Builder.compile
    monkeypatch.setattr(Builder, "compile", lambda *given: sources.append(given[2]) or compile_source(*given))
    assert not cinn_ray.warm(site.model, DIMS, HOST.name, site.unsigned, trials=0, sign=site.ours.private).failures
    assert sources and not any("abort" in source for source in sources)


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        ({"unroll": 4, "keep": "all", "threads": True, "fallback": None, "algorithm": ""}, True),
        ({"keep": "all); f("}, False),
        ({"keep": "all\n"}, False),
        ({"tile": -4}, False),
        ({"tile": [4]}, False),
        ({"algorithm": "00ff"}, False),
        ([], False),
    ],
)
def test_only_counts_and_words_are_harmless_in_a_schedule(schedule, expected):
    assert is_harmless(schedule) == expected


def test_a_signature_demands_the_first_check_whatever_the_verdicts_say(site, trust, db, tmp_path, monkeypatch):
    monkeypatch.setattr(probing, "_verdicts", {})
    with elsewhere(miscompiles=True):
        cinn_ray.warm(site.model, DIMS, HOST.name, db, trials=0, sign=site.ours.private)
    execute(db, "UPDATE checks SET outcome = 'passed'")
    trust(site.ours)
    KernelDatabase(db).export(tmp_path / "new.db", sign=site.theirs.private)
    trust(site.theirs)
    with pytest.warns(UserWarning, match="failed its first check"), pytest.raises(cinn_ray.errors.MissError):
        cinn_ray.load(site.model, tmp_path / "new.db", on_miss="error")

    trust(site.ours)
    execute(db, f"UPDATE probes SET cases = x'00', checksum = '{Binary(bytes(1)).hash}'")
    monkeypatch.setattr(probing, "_verdicts", {})
    with pytest.raises(cinn_ray.errors.MissError):
        cinn_ray.load(site.model, db, on_miss="error")
    assert not probing._verdicts


def test_a_signed_pass_spares_servers_the_first_check(site, trust, db, monkeypatch):
    with elsewhere():
        cinn_ray.warm(site.model, DIMS, HOST.name, db, trials=0, sign=site.ours.private)
    assert cinn_ray.warm(site.model, DIMS, HOST.name, db, trials=0, sign=site.ours.private).compiled == 0
    monkeypatch.setattr(probing, "_verdicts", {})
    trust(site.ours)
    assert_serves(site.model, db)
    assert not probing._verdicts


def test_a_released_database_is_refused_until_it_is_exported_with_a_key(site, trust, db, tmp_path):
    model = released.model_file("plain")
    KernelDatabase(released.unpack(db)).export(tmp_path / "new.db", model=model, sign=site.ours.private)
    trust(site.ours)
    with pytest.raises(TrustError):
        cinn_ray.load(model, db, on_miss="error")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Its plan is outdated.
        released.assert_serves(cinn_ray.load(model, tmp_path / "new.db", on_miss="error"), "plain", 5)


def test_only_the_path_of_a_key_travels_with_a_job(site, tmp_path):
    folder = tmp_path / "job"
    folder.mkdir()
    pack(make_job(site.model, DIMS, HOST.name, sign=site.ours.private), folder, print)
    assert unpack(folder).sign == site.ours.private
    secret = Path(site.ours.private).read_bytes().splitlines()[1]
    for file in folder.iterdir():
        assert secret not in (gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes())
