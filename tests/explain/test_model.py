import json
import shlex
import warnings

import onnx
import pytest
from typer.testing import CliRunner

import cinn_ray
from cinn_ray.backends.cpu.compiler import compile_launcher
from cinn_ray.cli.main import app
from cinn_ray.errors import DatabaseError, MissError, TrustError
from cinn_ray.explain.model import explain_model
from cinn_ray.formats.records import Binary, KernelRecord, Timing
from cinn_ray.formats.versions import REVISION
from cinn_ray.fusion.rules import MAX_OPS
from cinn_ray.storage import tuning_results
from cinn_ray.storage.connection import Database
from cinn_ray.storage.plans import save_plan
from cinn_ray.storage.serving import PlanEntry
from cinn_ray.util.keys import read_signing_key
from examples.transformer_block import make_model
from tests.helpers import HOST, parse, planned, save
from tests.storage.keys import write_key
from tests.storage.released import MODELS, model_file, unpack
from tests.storage.samples import execute

NORM = "(float[n, {1}] x, float[{1}] w) => (float[n, {1}] y) {{ y = LayerNormalization<epsilon = {0}>(x, w) }}"
NEGATE = "(float[4] x) => (float[4] y) { y = Neg(x) }"
SUBTRACT = "(float[m] x, float[n] y) => (float[k] z) { z = Sub(x, y) }"

GENERIC = KernelRecord("generic", "untuned", {}, Binary(b"generic"))


def norm(epsilon="1e-5", width=24):
    return NORM.format(epsilon, width)


def tuned(threads=8, bucket="S=5..16,R=24"):
    return KernelRecord(bucket, "tuned", {}, Binary(b"tuned"), Timing(1.0, 2.0, ((7,),), threads, "A CPU"), 4)


def put(db, model, kernels=(GENERIC,), target=HOST.name, hardware=""):
    """Rows that are never run, so that nothing is compiled."""
    infos = [group.unsplit.info for group in planned(model).groups]
    for info in infos:
        result = tuning_results.GroupResult(info.text, info.summary, target, kernels, (), hardware)
        tuning_results.save_groups(Database(db), [result])
    tuning_results.save_launcher(Database(db), HOST.machine, compile_launcher())
    return infos[0].hash


def put_plan(db, model, name, plan_of=None):
    own, other = planned(model), planned(plan_of or model)
    save_plan(Database(db), PlanEntry(name, own.key, own.constants, other.plan), other.records)


def explained(model, db=None, target=None, disabled=(), **options):
    return explain_model(parse(model) if isinstance(model, str) else model, target, db, disabled, False, **options)


def only(*args, **options):
    (group,) = explained(*args, **options).groups
    return group


def cli(*words):
    result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def miss(model, db, **options):
    with pytest.raises(MissError) as caught:
        cinn_ray.load(model, db, on_miss="error", **options)
    return str(caught.value)


def chain(step, count, start="float[40] x0", constants=""):
    steps = " ".join(step.format(n=n, next=n + 1) for n in range(count))
    return f"({start}) => (float[k] x{count}) {constants} {{ {steps} }}"


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (
            "(float[n, n] x) => (y) { a = Exp(x)  b = MatMul(a, a)  c = Softmax(b)  y = Add(a, c) }",
            [
                [("writes", "Exp node 'a'", "product"), ("writes", "Exp node 'a'", "cycle")],
                [("reads", "Exp node 'a'", "product"), ("writes", "MatMul node 'b'", "product")],
                [("reads", "Exp node 'a'", "cycle"), ("reads", "MatMul node 'b'", "product")],
            ],
        ),
        (
            "(float[n, m] x, float[m] w) => (float[n, m] y) { a = Exp(w)  y = Mul(x, a) }",
            [[("writes", "Exp node 'a'", "recompute")], [("reads", "Exp node 'a'", "recompute")]],
        ),
        (
            """(float[n, m] x) => (float[1, m] down, float[n, 1] along) <int64[1] a = {0}, int64[1] b = {1}> {
            down = ReduceMax(x, a)  along = ReduceSum(x, b) }""",
            [[("shares", "input 'x'", "loops")]] * 2,
        ),
        (
            chain("x{next} = Neg(x{n})", MAX_OPS + 1),
            [[("writes", "Neg node 'x1'", "op_limit")], [("reads", "Neg node 'x1'", "op_limit")]],
        ),
        (
            "(float[n, n] x) => (float[n, n] y) { a = Exp(x)  b = MatMul(a, a)  y = Add(a, b) }",
            [[("writes", "Exp node 'a'", "product")], [("reads", "Exp node 'a'", "product")]],
        ),
        (NEGATE, [[]]),
    ],
    ids=["cycle", "recompute", "siblings", "op-limit", "product", "whole"],
)
def test_each_border_has_the_refusal_that_made_it(model, expected):
    groups = explained(model).groups
    assert [[(each.side, *each.tensors, each.reason) for each in group.borders] for group in groups] == expected


def test_the_limits_on_views_and_buffers_are_told_apart(monkeypatch):
    def reasons(model):
        return {border.reason for group in explained(model).groups for border in group.borders}

    step = "l{n} = Slice(x{n}, zero, back)  r{n} = Slice(x{n}, one, end)  x{next} = Add(l{n}, r{n})"
    constants = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-1}, int64[1] end = {99}>"
    assert reasons(chain(step, 5, constants=constants)) == {"view_limit"}
    monkeypatch.setattr("cinn_ray.fusion.rules.MAX_BUFFERS", 3)
    sums = "(float[n] a, float[n] b, float[n] c) => (float[n] y) { s = Add(a, b)  y = Sub(s, c) }"
    assert reasons(sums) == {"buffer_limit"}


def test_borders_that_repeat_are_told_once(tmp_path):
    path = save(tmp_path, chain("m{n} = MatMul(x{n}, x0)  x{next} = Tanh(m{n})", 6, "float[n, n] x0"))
    assert [line for line in cli("explain", path).splitlines() if "another use" in line] == [
        "    reads float32[n, n] of Tanh node 'x2' and 3 more, from another use of this group",
        "    writes float32[n, n] of Tanh node 'x2' and 3 more, for another use of this group",
    ]


def test_every_value_between_two_steps_has_a_border():
    plan = planned(make_model())
    stored = {node for group in plan.groups for node in group.unsplit.outputs}
    for group in plan.groups:
        between = {node for node in group.unsplit.inputs if node in stored}
        assert {border.value for border in group.borders if border.side == "reads"} == between


def test_an_absent_leaf_is_no_miss_of_its_group(db, tmp_path):
    put(db, SUBTRACT)
    put(db, "(float[s] x, float[s] y) => (float[s] z) { z = Sub(x, y) }", [tuned(3, "S=5..16,R=1")])
    line = ("explain", save(tmp_path, SUBTRACT), "--db", db, "--threads", 3)
    group, *leaves = json.loads(cli(*line, "--json"))
    assert (group["kind"], group["stored"], group["buckets"], group["model_loads"]) == (
        "group",
        "hit",
        ["generic"],
        True,
    )
    assert [(leaf["condition"], leaf["stored"], leaf["buckets"]) for leaf in group["leaves"]] == [
        ("m == n", "hit", ["S=5..16,R=1"]),
        ("n == 1", "miss", []),
        ("m == 1", "miss", []),
    ]
    assert [(row["kind"], row["fusion_hash"]) for row in leaves] == [
        ("leaf", it["fusion_hash"]) for it in group["leaves"]
    ]
    assert "where m == 1: miss, which stops no load: the group's generic kernel serves these shapes" in cli(*line)


def test_a_miss_names_the_nearest_group_that_has_kernels(any_db):
    put(any_db, NEGATE)
    put(any_db, norm("1e-3", 32))
    put(any_db, norm("1e-4"), target="cuda:sm_90")
    nearest = put(any_db, norm("1e-12"))
    put_plan(any_db, norm(width=32), "planned.onnx")  # As near, and its group has a record but no kernel.
    group = only(norm(), any_db)
    assert (group.stored, group.nearest.fusion_hash) == ("miss", nearest)
    assert group.nearest.differences == ["epsilon 1e-05, stored 1e-12"]
    message = miss(parse(norm()), any_db)
    assert f"the nearest entry is {nearest[:12]}: epsilon 1e-05, stored 1e-12." in message
    if Database(any_db).is_server:
        assert "PGPASSWORD" in message
        assert any_db.partition("@")[0].rpartition(":")[2] not in message


@pytest.mark.parametrize("name", ["first.onnx", "'; DROP TABLE plans; --"])
def test_a_models_earlier_version_is_found_whatever_its_ops(any_db, tmp_path, monkeypatch, name):
    monkeypatch.setattr("cinn_ray.storage.similar_groups._MAX_GROUPS_SCANNED", 0)
    put(any_db, NEGATE)
    for each in ("first.onnx", name):
        put_plan(any_db, NEGATE, each)
    model = NEGATE.replace("Neg", "Abs")
    assert only(save(tmp_path, model, name), any_db).nearest.differences == ["op abs, stored neg"]
    assert only(save(tmp_path, model, "stranger.onnx"), any_db).nearest is None


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("target = 'cuda:sm_90'", f"target {HOST.name}, stored cuda:sm_90"),
        (f"target = '{HOST.name}~fold_ifs'", "disabled passes none, stored fold_ifs"),
        ("system = 'darwin'", "OS linux, stored darwin"),
        ("abi = 7", "kernel ABI 1 or 2, stored 7"),
        ("abi = 0", "binary intact, stored damaged"),
        ("bucket = 'S=4,R=1'", "kernel generic, stored only for some buckets"),
    ],
)
def test_a_group_that_is_stored_but_cannot_run_here_says_why(db, change, expected):
    put(db, NEGATE)
    execute(db, f"UPDATE kernels SET {change}")
    assert (only(NEGATE, db).stored, only(NEGATE, db).nearest.differences) == ("miss", [expected])
    assert f"the nearest entry is the same group: {expected}." in miss(parse(NEGATE), db)


def test_a_hit_says_how_its_rows_differ_from_this_machine(db):
    put(db, norm(), [GENERIC, tuned(8)], "cpu:x86-64-v2", "8 threads")
    execute(db, "UPDATE kernels SET revision = 1, pinned = (bucket != 'generic')")
    group = only(norm(), db, threads=6)
    assert (group.stored, group.buckets) == ("hit", ["generic", "S=5..16,R=24"])
    assert group.notes == [
        f"2 of 2 kernels: built for cpu:x86-64-v2, and this machine runs {HOST.name}",
        f"2 of 2 kernels: from compiler revision 1, and this release has {REVISION}",
        "1 of 2 kernels: tuned on 8 threads, and served on 6",
        "1 of 2 kernels: pinned",
    ]
    assert only(norm(), db, HOST.name).stored == "miss"  # A named target takes no other's rows.


def test_a_gpu_target_is_explained_without_a_gpu(db):
    put(db, norm(), [GENERIC, tuned()], "cuda:sm_90", "NVIDIA H100")
    found = explained(norm(), db, "cuda:sm_90")
    assert (found.loads, found.groups[0].notes) == (True, ["1 of 2 kernels: tuned on NVIDIA H100"])
    assert found.conclusion[0].startswith("This machine cannot run cuda:sm_90")


def test_with_no_target_it_follows_load_to_the_gpu(emulator, db):
    put(db, norm(), [GENERIC, tuned()], "cuda:sm_90", "NVIDIA H100")
    put_plan(db, norm(), "model.onnx")
    found = explained(norm(), db)
    assert (found.target, found.loads) == ("cuda:sm_90", True)
    assert found.groups[0].notes == ["1 of 2 kernels: tuned on NVIDIA H100, and this machine has Emulated GPU"]
    assert not explained(norm(), db, "cpu").loads


@pytest.mark.parametrize(
    ("damage", "verdict", "error", "words"),
    [
        ("UPDATE binaries SET code = 'x' WHERE source != ''", "damaged", DatabaseError, "lost, so load raises"),
        ("UPDATE binaries SET code = 'x' WHERE code = CAST('tuned' AS blob)", "hit", UserWarning, "over it, and warns"),
        ("DELETE FROM runners", "hit", MissError, "The launcher, which every model for this target needs, is missing"),
    ],
)
def test_damage_is_reported_with_what_load_does_about_it(db, tmp_path, damage, verdict, error, words):
    path = save(tmp_path, NEGATE)
    cinn_ray.load(path, db)
    put(db, NEGATE, [tuned(bucket="S=4,R=1")], hardware="8 threads")
    execute(db, damage)
    (row,) = json.loads(cli("explain", path, "--db", db, "--json"))
    assert (row["stored"], row["model_loads"]) == (verdict, error is UserWarning)
    assert words in cli("explain", path, "--db", db)
    with warnings.catch_warnings(action="error", category=UserWarning), pytest.raises(error):
        cinn_ray.load(path, db, on_miss="error")


def test_unsigned_kernels_are_not_called_damaged(db, tmp_path, monkeypatch):
    put(db, NEGATE)
    monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", write_key(tmp_path, "ours").public)
    found = explained(NEGATE, db)
    (group,) = found.groups
    assert group.nearest.differences == ["binary one that a trusted key signed, stored one that none did"]
    assert group.notes == [f"no key in $CINN_RAY_TRUSTED_KEYS signed the kernel of bucket generic for {HOST.name}"]
    assert not found.loads and found.conclusion[1].startswith(f"load raises: {db} is refused")
    assert "a key to sign with" in found.conclusion[2]


def test_an_unsigned_plan_stops_a_load_of_signed_kernels(db, tmp_path, monkeypatch):
    key, database = write_key(tmp_path, "ours"), Database(db)
    database.signer, info = read_signing_key(key.private), planned(NEGATE).groups[0].unsplit.info
    tuning_results.save_groups(database, [tuning_results.GroupResult(info.text, info.summary, HOST.name, [GENERIC])])
    tuning_results.save_launcher(database, HOST.machine, compile_launcher())
    monkeypatch.setenv("CINN_RAY_TRUSTED_KEYS", key.public)
    assert explained(NEGATE, db).loads
    put_plan(db, NEGATE, "model.onnx")
    found = explained(NEGATE, db)
    assert not found.loads and "signed its plan" in found.conclusion[1]
    with pytest.raises(TrustError, match="signed the plan"):
        cinn_ray.load(parse(NEGATE), db, on_miss="error")


def test_a_stored_plan_with_other_groups_still_serves(db):
    put(db, norm("1e-3"))
    put_plan(db, norm(), "model.onnx", plan_of=norm("1e-3"))
    found = explained(norm(), db)
    assert (found.loads, found.groups[0].stored) == (True, "unused")


def test_a_released_database_is_explained_and_left_alone(db):
    unpack(db, "more.db")
    found = explained(model_file("softmax"), db)
    assert (found.loads, [group.stored for group in found.groups]) == (True, ["hit"])
    assert "dim 25, stored 24" in miss(parse("(float[n, 25] x) => (float[n, 25] y) { y = Softmax(x) }"), db)
    before = unpack(db).read_bytes()
    assert all(explained(model_file(name), db).loads for name in MODELS)
    assert "Warm it first" in miss(parse("(float[n, 7] x, float[7, 5] z) => (y) { y = MatMul(x, z) }"), db)
    assert db.read_bytes() == before


def test_the_command_in_the_message_cures_the_miss(without_ray, tmp_path, monkeypatch):
    folder = tmp_path / "it's $HOME"
    folder.mkdir()
    path, db = save(folder, NEGATE, '-a "b".onnx'), folder / "k k.db"
    options = {"target": "cpu:x86-64-v2", "disable_passes": ["contract_sums"]}
    monkeypatch.chdir(folder)
    program, *words = shlex.split(miss(path.name, db.name, **options).partition("Warm it first: ")[2])
    assert (program, db.exists()) == ("cinn-ray", False)
    monkeypatch.chdir(tmp_path)
    cli(*words, "--trials", 0)
    assert cinn_ray.load(path, db, on_miss="error", **options).stats.hits == 1


def test_a_model_in_memory_is_given_the_python_call(db):
    call = f"cinn_ray.warm(model, db='{db}', targets=['{HOST.name}'], disable_passes=['contract_sums'])"
    assert miss(parse(NEGATE), db, disable_passes=["contract_sums"]).endswith(f"Warm it first: {call}")


def test_the_message_explains_only_the_first_groups(db):
    put(db, NEGATE)
    ops = ("Exp", "Sin", "Cos", "Tanh", "Abs")
    steps = " ".join(f"m{n} = MatMul(x{n}, x0)  x{n + 1} = {op}(m{n})" for n, op in enumerate(ops))
    message = miss(parse(f"(float[4, 4] x0) => (float[4, 4] x5) {{ {steps} }}"), db)
    assert "code for 5 of the 5 groups" in message
    assert message.count("the nearest entry is") == 3
    assert "`cinn-ray explain` shows the other 2." in message


def test_names_stay_plain_text(tmp_path):
    model = parse("(double[n, n] x, double[m, n, n] z) => (y) { a = Exp(x)  y = Mul(z, a) }")
    model.graph.node[0].name = "[bold]<script>=1+1"
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.dim_param = "\x1b[2J\n"
    onnx.save(model, tmp_path / "model.onnx")
    expected = r"    writes float64[\x1b[2J\n, \x1b[2J\n] of Exp node '[bold]<script>=1+1'"
    assert f"\n{expected}, for group " in cli("explain", tmp_path / "model.onnx")
