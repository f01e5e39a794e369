import os
import pickle
from itertools import pairwise

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import cinn_ray
from cinn_ray.errors import CheckError, InputError, ModelError, OutOfBoundsError, UsageError
from cinn_ray.frontends.opening import open_model
from cinn_ray.planning.planner import plan_model
from cinn_ray.runtime import executor
from cinn_ray.runtime.binding import Binder
from cinn_ray.runtime.cpu.stepper import CpuStepper
from tests.frontends.contrib import contrib, in_onnxruntime
from tests.helpers import EXHAUSTIVE, LAYER_NORM, parse, random
from tests.runtime.decoders import all_at_once, causal_decoder, encoder_decoder, tokens

DECODER, LOADED = causal_decoder(), {}
ON_CPU = pytest.mark.parametrize("target", ["cpu"], indirect=True)


def assert_close(actual, wanted):
    assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


def session_plan(model, precision=""):
    return plan_model(open_model(model, precision=precision).for_session())


@pytest.fixture(scope="module")
def shared_db(tmp_path_factory):
    return tmp_path_factory.mktemp("sessions") / "kernels.db"


@pytest.fixture(params=["cpu", *(["gpu-cuda", "gpu-any-family"] if EXHAUSTIVE else [])])
def target(request, monkeypatch):
    """The last has the executor for other families run on CUDA's launcher."""
    if request.param == "cpu":
        return "cpu"
    request.getfixturevalue("gpu")
    if request.param == "gpu-any-family":
        monkeypatch.setattr("cinn_ray.runtime.assembly.CUDA", "")
    return "cuda"


@pytest.fixture
def model(request, shared_db, target):
    if (name := request.node.callspec.params["target"]) not in LOADED:
        LOADED[name] = cinn_ray.load(DECODER, shared_db, target)
    return LOADED[name]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.lists(st.integers(-40, 40), min_size=1, max_size=8))
def test_any_run_of_additions_and_cuts_gives_the_logits_of_the_whole_sequence(model, batch, moves):
    session, held = model.session(), tokens(batch, 0)
    for seed, move in enumerate(moves):
        if move <= 0:
            held = held[:, : max(held.shape[1] + move, 0)]
            session.truncate(held.shape[1])
            continue
        new = tokens(batch, move if move % 2 else 1, seed)
        outputs, held = session.run({"input_ids": new}), np.hstack([held, new])
        assert list(outputs) == ["logits"]
        assert session.length == held.shape[1]
        assert_close(outputs["logits"], all_at_once(DECODER, input_ids=held)[:, -new.shape[1] :])


def test_padded_sequences_decode_as_each_does_alone(model):
    ids, mask = tokens(2, 9), np.array([[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]])
    for is_whole in (False, True):
        session = model.session()
        session.run({"input_ids": ids[:, :5], "attention_mask": mask})
        for at in range(5, 9):
            fed = {"attention_mask": np.hstack([mask, np.ones((2, at - 4), int)])} if is_whole else {}
            logits = session.run({"input_ids": ids[:, at : at + 1], **fed})["logits"]
        assert_close(logits[0, 0], all_at_once(DECODER, input_ids=ids[:1, 3:])[0, -1])
        assert_close(logits[1, 0], all_at_once(DECODER, input_ids=ids[1:])[0, -1])


def test_fed_positions_are_used(model):
    ids, positions = tokens(1, 3), np.array([[7, 9, 30]])
    logits = model.session().run({"input_ids": ids.tolist(), "position_ids": positions})["logits"]
    assert_close(logits, all_at_once(DECODER, input_ids=ids, position_ids=positions))


@ON_CPU
def test_a_token_binds_nothing_and_the_cache_survives_its_growth(model, monkeypatch):
    monkeypatch.setattr("cinn_ray.runtime.cpu.stepper._MIN_STATE_BYTES", 4096)
    binds, bind, growths, grow = [], Binder.bind, [], CpuStepper._grow
    monkeypatch.setattr(Binder, "bind", lambda *arguments: binds.append(1) or bind(*arguments))
    monkeypatch.setattr(CpuStepper, "_grow", lambda *arguments: growths.append(1) or grow(*arguments))
    session, ids = model.session(), tokens(1, 300)
    logits = [session.run({"input_ids": ids[:, at : at + 1]})["logits"] for at in range(300)]
    assert_close(np.hstack(logits), all_at_once(DECODER, input_ids=ids))
    assert len(binds) <= 6
    assert 2 <= len(growths) <= 4


def test_no_kernel_of_a_token_writes_more_than_its_new_rows():
    planned = session_plan(DECODER)
    assert planned.plan["session"]["caches"] == 4
    written = [node for group in planned.groups for node in group.unsplit.outputs if node.dtype.is_float]
    assert written
    assert not [node for node in written if any("p" in str(dim) for dim in node.shape)]


def test_a_precision_makes_the_cache_that_small(db, target):
    plan = session_plan(DECODER, "bfloat16").plan
    assert {plan["buffers"][number]["dtype"] for number in plan["outputs"][1:]} == {"bfloat16"}
    model, ids = cinn_ray.load(DECODER, db, target, precision="bfloat16"), tokens(2, 6)
    session, wanted = model.session(), all_at_once(DECODER, input_ids=ids)
    logits = np.hstack([session.run({"input_ids": ids[:, a:b]})["logits"] for a, b in pairwise((0, 4, 5, 6))])
    assert np.linalg.norm(logits - wanted) < 0.02 * np.linalg.norm(wanted)


def test_caches_whose_lengths_have_names_of_their_own(shared_db, target):
    session, ids = cinn_ray.load(causal_decoder("{}_p"), shared_db, target).session(), tokens(2, 5)
    session.run({"input_ids": ids[:, :4]})
    assert_close(session.run({"input_ids": ids[:, 4:]})["logits"], all_at_once(DECODER, input_ids=ids)[:, 4:])


@pytest.mark.parametrize(
    ("feeds", "error", "words"),
    [
        ({"input_ids": [[99], [0]]}, OutOfBoundsError, "out of bounds"),
        ({"input_ids": [[1]]}, InputError, "holds 2 sequences, but 'input_ids' has 1. Call reset"),
        ({"input_ids": [1, 2]}, InputError, r"must have shape \[b, s\]"),
        ({"input_ids": np.ones((2, 1), np.int32)}, InputError, "must be int64"),
        ({"input_ids": [[1], [2]], "attention_mask": [[1, 1], [1, 1]]}, InputError, r"\[2, 1\] for the new.*\[2, 4\]"),
        ({"input_ids": [[1], [2]], "attention_mask": [[1], [5]]}, InputError, "1 for a token and 0 for padding"),
        ({"input_ids": [[1], [2]], "past_k0": 0}, InputError, "no input 'past_k0'"),
        ({}, InputError, "'input_ids' is missing"),
        ([1], InputError, "takes a dict"),
    ],
)
def test_a_call_that_raises_leaves_the_session_as_it_was(model, feeds, error, words):
    session, ids = model.session(), tokens(2, 4)
    session.run({"input_ids": ids[:, :3]})
    with pytest.raises(error, match=words):
        session.run(feeds)
    assert_close(session.run({"input_ids": ids[:, 3:]})["logits"], all_at_once(DECODER, input_ids=ids)[:, 3:])


@ON_CPU
def test_sessions_are_apart_from_each_other_and_from_a_forked_child(model):
    first, second, ids = model.session(), model.session(), tokens(1, 4)
    first.run({"input_ids": ids[:, :3]})
    second.run({"input_ids": tokens(3, 5, seed=1)})
    if not (child := os.fork()):
        first.reset()
        first.run({"input_ids": tokens(1, 3, seed=2)})
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    assert_close(first.run({"input_ids": ids[:, 3:]})["logits"], all_at_once(DECODER, input_ids=ids)[:, 3:])
    with pytest.raises(UsageError, match="holds 4 tokens, so it cannot be cut back to 5"):
        first.truncate(5)
    with pytest.raises(TypeError, match="Send the model"):
        pickle.dumps(first)


def test_an_encoder_runs_once(shared_db, target):
    seq2seq = encoder_decoder()
    spec = session_plan(seq2seq).plan["session"]
    assert (spec["tokens"], spec["context"], spec["mask"]) == ("decoder_input_ids", ["features", "attention_mask"], "")
    assert spec["context_steps"] >= 2
    session, ids = cinn_ray.load(seq2seq, shared_db, target).session(), tokens(2, 4)
    for mask in (np.array([[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]]), None):
        source = {"features": random(2, 5 if mask is not None else 70, 16)}
        wanted = all_at_once(
            seq2seq, **source, decoder_input_ids=ids, attention_mask=np.ones((2, 70), int) if mask is None else mask
        )
        source |= {} if mask is None else {"attention_mask": mask}
        session.reset()
        logits = [session.run({**source, "decoder_input_ids": ids[:, :2]})["logits"]]
        logits.append(session.run({**source, "decoder_input_ids": ids[:, 2:3]})["logits"])
        source["features"] += 1  # The session holds a copy.
        with pytest.raises(InputError, match=r"'features' differs.*Call reset"):
            session.run({**source, "decoder_input_ids": ids[:, 3:]})
        logits.append(session.run({"decoder_input_ids": ids[:, 3:]})["logits"])
        assert_close(np.hstack(logits), wanted)
    session.truncate(0)
    with pytest.raises(InputError, match="out of bounds"):
        session.run({"features": -source["features"], "decoder_input_ids": ids + 10**6})
    assert_close(session.run({"decoder_input_ids": ids})["logits"], wanted)
    session.reset()
    with pytest.raises(InputError, match="'features' is missing"):
        session.run({"decoder_input_ids": ids})


def test_group_query_attention_appends_in_place(db, target):
    gqa = contrib("""(float[b, s, 32] q, float[b, s, 16] k, float[b, s, 16] v, float[b, 1, p, 16] pk,
        float[b, 1, p, 16] pv, int64[b, t] mask) => (y, nk, nv) <int64[1] axes = {1}, int64 one = {1}> {
        count = ReduceSum(mask, axes)  last = Sub(count, one)  seqlens = Cast<to = 6>(last)
        shape = Shape(mask)  width = Gather(shape, one)  total = Cast<to = 6>(width)
        y, nk, nv = ms.GroupQueryAttention<num_heads = 2, kv_num_heads = 1>(q, k, v, pk, pv, seqlens, total) }""")
    whole = {
        name: random(2, 5, size, seed=seed) for seed, (name, size) in enumerate({"q": 32, "k": 16, "v": 16}.items())
    }
    empty = dict.fromkeys(("pk", "pv"), random(2, 1, 0, 16))
    wanted = in_onnxruntime(gqa, whole | empty | {"mask": np.ones((2, 5), int)})["y"]
    session = cinn_ray.load(gqa, db, target).session()
    parts = [session.run({name: it[:, a:b] for name, it in whole.items()})["y"] for a, b in pairwise((0, 3, 4, 5))]
    assert_close(np.hstack(parts), wanted)
    session.reset()
    session.run({name: it[:, :3] for name, it in whole.items()} | {"mask": [[1, 1, 0], [1, 1, 1]]})
    with pytest.raises(CheckError, match="Give each sequence a session of its own"):
        session.run({name: it[:, 3:4] for name, it in whole.items()})


def test_rows_that_have_a_place_already_and_a_past_that_others_read(db, target):
    text = """(float[b, s, 4] x, float[b, p, 4] first, float[b, p, 4] second, float[b, p, 4] third)
        => (y, before, both, a, b, c) <int64[1] axes = {1}> {
        y = Neg(x)  a = Concat<axis = 1>(first, x)  b = Concat<axis = 1>(second, y)  c = Concat<axis = 1>(third, y)
        before = ReduceSum(third, axes)  both = Mul(a, b) }"""
    session, x = cinn_ray.load(parse(text.replace("[b,", "[1,")), db, target).session(), np.float32(tokens(5, 4))[None]
    for a, b in pairwise((0, 3, 4, 5)):
        outputs = session.run({"x": x[:, a:b]})
        assert_array_equal(outputs["y"], -x[:, a:b])
        assert_array_equal(outputs["before"], -x[:, :a].sum(1, keepdims=True))
        assert_array_equal(outputs["both"], -(x[:, :b] ** 2))


def test_an_output_may_be_the_cache_in_the_order_that_it_is_stored_in(db, target):
    text = """(float[1, s, 4] x, float[1, p, 4] past) => (y, present) {
        present = Concat<axis = 1>(past, x)  y = Transpose<perm = [1, 0, 2]>(present) }"""
    session, x = cinn_ray.load(parse(text), db, target).session(), random(1, 3, 4)
    for a, b in pairwise((0, 2, 3)):
        assert_array_equal(session.run({"x": x[:, a:b]})["y"], x[:, :b].transpose(1, 0, 2))


def test_an_output_may_be_an_op_on_the_whole_cache_in_the_order_that_it_is_stored_in(db, target):
    text = """(float[1, s, 4] x, float[1, p, 4] past) => (y, present) {
        present = Concat<axis = 1>(past, x)  stored = Transpose<perm = [1, 0, 2]>(present)  y = Neg(stored) }"""
    session, x = cinn_ray.load(parse(text), db, target).session(), random(1, 3, 4)
    for a, b in pairwise((0, 2, 3)):
        assert_array_equal(session.run({"x": x[:, a:b]})["y"], -x[:, :b].transpose(1, 0, 2))


def test_a_past_is_kept_although_its_present_only_feeds_a_cache_that_nothing_reads(db, target):
    text = """(float[1, s, 4] x, float[1, p, 4] first, float[1, p, 4] second) => (y, a, b) <int64[1] axes = {1}> {
        y = ReduceSum(first, axes)  a = Concat<axis = 1>(first, x)
        total = ReduceSum(a, axes)  rows = Add(x, total)  b = Concat<axis = 1>(second, rows) }"""
    session, x = cinn_ray.load(parse(text), db, target).session(), np.float32(tokens(4, 4))[None]
    for a, b in pairwise((0, 2, 3, 4)):
        assert_array_equal(session.run({"x": x[:, a:b]})["y"], x[:, :a].sum(1, keepdims=True))


@ON_CPU
def test_warm_prepares_sessions_and_a_refresh_reaches_an_open_one(without_ray, tmp_path, shared_db, model):
    db, ids = tmp_path / "own.db", tokens(1, 3)
    onnx.save(DECODER, tmp_path / "decoder.onnx")
    model.session()
    cinn_ray.KernelDatabase(shared_db).export(db.with_suffix(".bundle"))
    cinn_ray.KernelDatabase(db).import_(db.with_suffix(".bundle"))
    served = cinn_ray.load(tmp_path / "decoder.onnx", db, "cpu", on_miss="error")
    session = served.session()
    session.run({"input_ids": ids[:, :1]})
    assert served.stats.generic_calls == 1
    cinn_ray.warm(tmp_path / "decoder.onnx", {"b": (1, 1), "s": (1, 1), "p": (1, 2), "t": (2, 3)}, "cpu", db, trials=0)
    assert served.refresh()
    stored = cinn_ray.KernelDatabase(db)
    assert sum("decoder.onnx" in each["names"] for each in stored.models()) == 1
    assert stored.lookup("decoder.onnx", {"b": 1, "s": 1, "p": 1, "t": 2})
    logits = [session.run({"input_ids": ids[:, at : at + 1]})["logits"] for at in (1, 2)]
    assert served.stats.generic_calls == 1
    assert_close(np.hstack(logits), all_at_once(DECODER, input_ids=ids)[:, 1:])


def test_the_plan_for_sessions_holds_no_constant_a_second_time(db, monkeypatch):
    held, prepare = [], executor.prepare
    monkeypatch.setattr(executor, "prepare", lambda *arguments: held.append(prepare(*arguments)) or held[-1])
    text = """(int64[1, s] ids, float[1, p, 16] past) => (y, present) {
        x = Gather(table, ids)  present = Concat<axis = 1>(past, x)
        first = Tanh(v)  second = Tanh(w)  shift = Exp(a)  scale = Exp(b)
        inner = MatMul(present, first)  moved = Add(inner, shift)
        outer = MatMul(moved, second)  y = Mul(outer, scale) }"""
    shapes = {"table": (24, 16), "v": (16, 16), "w": (16, 16), "a": (16,), "b": (16,)}
    weights = {name: random(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    session, ids = cinn_ray.load(parse(text, **weights), db, "cpu").session(), tokens(1, 3)
    table, v, w, a, b = weights.values()
    assert_close(session.run({"ids": ids})["y"], (table[ids] @ np.tanh(v) + np.exp(a)) @ np.tanh(w) * np.exp(b))
    first, second = ({each.ctypes.data for each in constants.values()} for constants in held)
    assert len(first) >= len(weights) and second == first


def test_a_merged_decoder_takes_the_branch_with_a_past(db):
    text = """(float[1, s, 4] x, float[1, p, 4] past, bool[1] use_cache_branch) => (y, present) {
        y, present = If(use_cache_branch) <
            then_branch = later () => (a, b) { b = Concat<axis = 1>(past, x)  a = ReduceSum<keepdims = 0>(b) },
            else_branch = first () => (c, d) { d = Identity(x)  c = ReduceSum<keepdims = 0>(d) }> }"""
    session, x = cinn_ray.load(parse(text), db, "cpu").session(), np.ones((1, 2, 4), np.float32)
    assert [session.run({"x": x})["y"] for _ in range(3)] == [8, 16, 24]
    with pytest.raises(UsageError, match="needs one graph for all calls"):
        cinn_ray.load(parse(text.replace("use_cache_branch", "flag")), db, "cpu").session()


def test_an_exported_program_is_a_decoder_too(tmp_path, db):
    torch = pytest.importorskip("torch")

    class Decoder(torch.nn.Module):
        def forward(self, x, attention_mask, past):
            present = torch.cat([past, 2 * x], 1)
            return (present * attention_mask[..., None]).sum(1), present

    free = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    sample = torch.ones(2, 3, 4), torch.ones(2, 8, dtype=torch.int64), torch.ones(2, 5, 4)
    torch.export.save(torch.export.export(Decoder(), sample, dynamic_shapes=[free] * 3), tmp_path / "decoder.pt2")
    session, x = cinn_ray.load(tmp_path / "decoder.pt2", db, "cpu").session(), np.float32(tokens(6, 4)).reshape(2, 3, 4)
    session.run({"x": x[:, :2], "attention_mask": [[0, 1], [1, 1]]})
    (total,) = session.run({"x": x[:, 2:]}).values()
    assert_array_equal(total, 2 * np.stack([x[0, 1:].sum(0), x[1].sum(0)]))


def test_a_model_without_a_cache_or_with_a_fallback_says_why_it_has_no_session(db):
    with pytest.raises(UsageError, match="no key-value cache"):
        cinn_ray.load(parse(LAYER_NORM, w=random(24)), db, "cpu").session()
    with pytest.raises(ModelError, match="Attention would run in the fallback"):
        plan_model(open_model(DECODER, denied=["Attention"]).for_session())
