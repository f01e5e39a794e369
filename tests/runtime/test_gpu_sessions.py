"""What is particular to sessions on a GPU. With all cases, test_sessions.py runs on one too."""

import gc
from collections import Counter
from copy import copy
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cinn_ray.backends.cuda import nodes
from cinn_ray.backends.cuda.cublaslt import cublaslt_in
from cinn_ray.backends.cuda.driver import bindings, call, primary_context
from cinn_ray.backends.gpu.families import gpu_target
from cinn_ray.backends.gpu.launches import SizedKernel
from cinn_ray.backends.gpu.library import gemm_at
from cinn_ray.backends.registry import backend_of
from cinn_ray.conformance.uniform import uniform_model
from cinn_ray.errors import InputError, OutOfBoundsError, UsageError
from cinn_ray.formats.formulas import evaluate
from cinn_ray.formats.gpu_manifest import library_gemm
from cinn_ray.formats.manifest import read_manifest
from cinn_ray.frontends.opening import open_model
from cinn_ray.lowering.gpu.schedule import GpuSchedule
from cinn_ray.runtime.binding import Binder
from cinn_ray.runtime.cuda.stepper import CudaStepper
from cinn_ray.runtime.host import find_host
from cinn_ray.runtime.sessions.models import SessionModel
from tests.gpu_arrays import ByDlpack, OnGpu, new_stream
from tests.helpers import EXHAUSTIVE, GPU_FAMILIES, HAS_GPU, compile_source, fitted, parse, random
from tests.runtime.decoders import all_at_once, causal_decoder, encoder_decoder, tokens
from tests.runtime.test_cuda_model import callers_capture
from tests.runtime.test_cuda_model import counted as counted_by_emulator
from tests.runtime.test_out import Writable

pytestmark = pytest.mark.usefixtures("gpu")

DECODER, GENERIC = causal_decoder(), GpuSchedule()
BINARIES = {}
WORK = "cuGraphLaunch", "cuLaunchKernel", "cuStreamBeginCapture", "cuMemAlloc"
# Rows of 8 bytes are aligned for a vector at every second length, so the two stores take turns with their variants.
SUMS = parse(
    """(float[1, s, 2] x, float[1, p, 2] first, float[1, p, 2] second) => (y, z, a, b) <int64[1] axes = {1}> {
    minus = Neg(x)  a = Concat<axis = 1>(first, minus)  y = ReduceSum(a, axes)
    plus = Neg(y)  rows = Add(x, plus)  b = Concat<axis = 1>(second, rows)  z = ReduceSum(b, axes) }"""
)


def sessions_of(model, schedule=GENERIC, precision="", choose=None):
    host = find_host("cuda", 0, ())
    target = gpu_target(host.targets[0])

    def binary(info):
        backend = backend_of(target, info)
        chosen = (choose and choose(backend, info)) or fitted(schedule, info, target)
        key = info.hash, chosen
        return BINARIES.get(key) or BINARIES.setdefault(key, compile_source(backend.generate(info, chosen), target))

    return SessionModel(uniform_model(open_model(model, precision=precision).for_session(), host, binary))


@pytest.fixture
def counted(monkeypatch):
    """Makes a function that gives the driver's calls since it was last asked. It counts on a real GPU too."""

    def start(*names):
        counts = Counter()

        def count(name, function, *arguments):
            counts[name] += 1
            return function(*arguments)

        for name in names:
            monkeypatch.setattr(bindings(), name, partial(count, name, getattr(bindings(), name)))
        return lambda: [counts.pop(name, 0) for name in names]

    return start


@pytest.fixture
def updated(monkeypatch):
    """The names of the functions that graphs' nodes have been given."""
    names, update = set(), nodes.NodeArguments.update
    monkeypatch.setattr(nodes.NodeArguments, "update", lambda *given: names.add(given[-1].name) or update(*given))
    return names


@cache
def decoder():
    return sessions_of(DECODER)


def decode(session, ids, start=0, **options):
    steps = (session.run({"input_ids": ids[:, at : at + 1]}, **options) for at in range(start, ids.shape[1]))
    return np.hstack([outputs["logits"] for outputs in steps])


def assert_logits(actual, ids, **feeds):
    wanted = all_at_once(DECODER, input_ids=ids, **feeds)[:, -actual.shape[1] :]
    assert_allclose(actual, wanted, rtol=1e-4, atol=1e-4)


def assert_sums(session, counts):
    """Feed SUMS so many rows in each call. Small integers keep it exact."""
    held, rows = np.zeros((1, 0, 2), np.float32), np.zeros((1, 1, 2), np.float32)
    for seed, count in enumerate(counts):
        x = np.float32(tokens(count, 2, seed))[None]
        held = np.hstack([held, x])
        rows += (x + held.sum(1, keepdims=True)).sum(1, keepdims=True)
        outputs = session.run({"x": x})
        assert_array_equal(outputs["y"], -held.sum(1, keepdims=True))
        assert_array_equal(outputs["z"], rows)


def test_each_token_after_the_first_few_is_one_graph_launch_that_was_prepared_ahead(counted, monkeypatch):
    session, ids = decoder().session(), tokens(1, 40)
    logits = [session.run({"input_ids": ids[:, :5]})["logits"], decode(session, ids[:, :8], 5)]
    work, updates = counted(*WORK), counted("cuGraphExecKernelNodeSetParams")
    late, launch = [], nodes.Graph.launch
    monkeypatch.setattr(nodes.Graph, "launch", lambda *arguments: late.extend(updates()) or launch(*arguments))
    for at in range(8, 40):
        logits.append(session.run({"input_ids": ids[:, at : at + 1]})["logits"])
        assert work() == [1, 0, 0, 0]
        assert 0 < updates()[0] < len(decoder()._executor.plan["steps"])
    assert late == [0] * 32
    assert_logits(np.hstack(logits), ids)


def test_a_call_other_than_the_one_that_was_prepared():
    session, ids = decoder().session(), tokens(2, 9)
    decode(session, tokens(2, 6, seed=1))
    session.truncate(0)
    decode(session, ids[:, :5])
    session.run({"input_ids": tokens(2, 3, seed=1)})
    session.truncate(4)
    assert_logits(decode(session, ids, 4), ids)


def test_tokens_and_a_mask_on_the_gpu_give_outputs_there_that_later_calls_leave_alone(counted):
    session, ids, mask = decoder().session(), tokens(2, 9), np.array([[0, 1, 1], [1, 1, 1]])
    prompt = {"input_ids": OnGpu(ids, lambda ids: ids[:, :3]), "attention_mask": ByDlpack(mask)}
    kept, stream = [session.run(prompt)["logits"]], new_stream()
    downloads = counted("cuMemcpyDtoHAsync")
    for at in range(3, 9):
        given = OnGpu(ids[:, at : at + 1].copy(), stream=new_stream())  # Its upload is still pending.
        kept.append(session.run({"input_ids": given}, stream=stream if at % 2 else None)["logits"])
    assert downloads() == [0]
    logits = np.hstack([each.numpy() for each in kept])
    assert_logits(logits[:, 1:], ids, attention_mask=np.hstack([mask, np.ones((2, 6), int)]))
    assert_array_equal(decoder().run(prompt)["logits"].numpy(), logits[:, :3])
    given, work = OnGpu(ids[:, :1].copy()), counted(*WORK)
    del kept
    for _ in range(3):
        session.run({"input_ids": given}, stream=stream)
    assert work() == [3, 0, 0, 0]
    with pytest.raises(InputError, match="'attention_mask' must be int64, but is int32"):
        session.run({"input_ids": given, "attention_mask": OnGpu(np.ones((2, 1), np.int32))})


def test_a_call_that_fails_or_is_interrupted_leaves_the_session_as_it_was(emulator, monkeypatch):
    session, ids, bad = decoder().session(), tokens(1, 8), {"input_ids": [[99]]}
    decode(session, ids[:, :4])
    with pytest.raises(OutOfBoundsError):
        session.run(bad)
    with callers_capture(stream := new_stream()), pytest.raises(UsageError, match="outside the capture"):
        session.run(bad, stream=stream)
    assert_logits(decode(session, ids[:, :6], 4), ids[:, :6])

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(CudaStepper, "_look_ahead", interrupt)
        with pytest.raises(KeyboardInterrupt):
            session.run(bad, stream=stream)
    with primary_context(0):
        assert_logits(decode(session, ids[:, :7], 6), ids[:, :7])
        call("cuStreamSynchronize", stream)
    assert_logits(decode(session, ids, 7), ids)


def test_a_spoilt_capture_is_tried_again(emulator, counted, monkeypatch):
    session, ids = decoder().session(), tokens(1, 5)

    def spoil(stream):
        bindings().cuCtxSynchronize()
        return nodes.last_captured_node(stream)

    work = counted("cuGraphLaunch")
    with monkeypatch.context() as patch:
        patch.setattr("cinn_ray.runtime.cuda.moving.last_captured_node", spoil)
        assert_logits(decode(session, ids[:, :3]), ids[:, :3])
    assert work() == [0]
    assert_logits(decode(session, ids, 3), ids)
    assert work() == [2]


def test_a_refresh_replaces_the_graph_and_the_call_that_was_prepared(counted):
    model, ids = decoder(), tokens(1, 8)
    session, executor = model.session(), model._executor
    decode(session, ids[:, :5])
    executor.take_kernels(copy(executor._kernels), {})
    gc.collect()
    captures = counted("cuStreamBeginCapture")
    assert_logits(decode(session, ids, 5), ids)
    assert captures() == [1]


def test_a_plain_call_and_a_profile_find_the_new_rows_behind_the_past():
    executor = sessions_of(SUMS)._executor
    x, past = np.float32(tokens(3, 2))[None], np.float32(tokens(5, 2, seed=1))[:, None]
    caches = {name: Writable(np.vstack([past, np.zeros((3, 1, 2), np.float32)])) for name in ("first", "second")}
    feeds = {"x": x} | {name: np.empty((5, 0), bool) for name in executor.input_names[1:]}
    for _ in range(3):
        y = executor.run(feeds, out=caches)["y"]
        assert_array_equal(y, past.sum(0, keepdims=True) - x.sum(1, keepdims=True))
    assert len(executor.profile(feeds)["steps"]) == len(executor.plan["steps"])


def test_variants_take_turns_in_one_graph(counted, updated):
    model = sessions_of(SUMS)
    captures = counted("cuStreamBeginCapture")
    assert_sums(model.session(), [2] + [1] + [2] * 3 + [1] + [2] * 3)
    assert captures() == [2]
    assert any("variant1" in name and name.replace("variant1", "variant0") in updated for name in updated)


@pytest.mark.parametrize("executor", ["cuda", "any family"])
def test_the_cache_and_the_scratch_grow_and_a_prompts_memory_is_given_back(counted, monkeypatch, executor):
    if executor != "cuda":
        monkeypatch.setattr("cinn_ray.runtime.assembly.CUDA", "")
    monkeypatch.setattr("cinn_ray.runtime.gpu.session_memory._MIN_BYTES", 1)
    monkeypatch.setattr("cinn_ray.runtime.gpu.session_memory.SPARE_BYTES", 64)
    model = sessions_of(SUMS, GPU_FAMILIES["gpu-grid"])
    binds, bind = [], Binder.bind
    monkeypatch.setattr(Binder, "bind", lambda *arguments: binds.append(1) or bind(*arguments))
    session = model.session()
    assert_sums(session, [1] * 9 + [30] + [1] * 25)
    assert len(binds) <= 4
    assert session._stepper._memory._capacities[0] < 30 * 8
    gc.collect()
    frees = counted("cuMemFree")
    del session
    assert frees()[0] >= 5


def test_a_changed_number_of_stages_gets_a_graph_of_its_own(counted, monkeypatch):
    launches = SizedKernel.launches

    def twice_at_odd_lengths(sized, buffers, memory):
        return launches(sized, buffers, memory) * (2 if any(address % 16 for address in buffers) else 1)

    monkeypatch.setattr(SizedKernel, "launches", twice_at_odd_lengths)
    model = sessions_of(SUMS)
    work = counted("cuStreamBeginCapture", "cuGraphLaunch")
    assert_sums(model.session(), [1] * 9)
    assert work() == [2, 8]


def test_a_library_fills_the_cache_for_a_long_prompt_and_our_kernel_for_a_token(emulator):
    def library(backend, info):
        if len(info.body.contractions) != 1:
            return None
        form, cublaslt = backend.library.forms(backend.generic, 8)[0][0], cublaslt_in(primary_context(0))
        manifest = read_manifest(backend.generate(info, form).encode())
        sizes = evaluate(manifest["formulas"], [128] * len(info.body.symbols))
        with primary_context(0):
            (algorithm,) = cublaslt.suggest(gemm_at(library_gemm(manifest["variants"][0]), sizes), 1)
        return replace(form, algorithm=algorithm, library_version=cublaslt.version())

    text = """(float[1, s, 8] x, float[1, p, 8] past) => (y, present) <int64[1] axes = {1}> {
        rows = MatMul(x, w)  present = Concat<axis = 1>(past, rows)  sums = ReduceSum(present, axes)
        y = MatMul(sums, v) }"""
    x, w, v = random(1, 75, 8), random(8, 8), random(8, 8, seed=1)
    session = sessions_of(parse(text, w=w, v=v), choose=library).session()
    work, counts = counted_by_emulator(emulator, "cublasLtMatmul", "cuGraphLaunch"), []
    for start, end in pairwise([0, *range(70, 76)]):
        y = session.run({"x": x[:, start:end]})["y"]
        assert_allclose(y, (x[:, :end] @ w).sum(1, keepdims=True) @ v, rtol=1e-4, atol=1e-3)
        counts.append(work())
    assert counts == [[2, 0], [1, 0], [1, 1], [0, 1], [0, 1], [0, 1]]


def test_another_familys_session_refuses_a_bad_index_and_a_stream(monkeypatch):
    monkeypatch.setattr("cinn_ray.runtime.assembly.CUDA", "")
    session, ids = sessions_of(DECODER).session(), tokens(2, 6)
    session.run({"input_ids": ids[:, :3]})
    with pytest.raises(OutOfBoundsError):
        session.run({"input_ids": [[99], [0]]})
    with pytest.raises(UsageError, match="takes no stream"):
        session.run({"input_ids": ids[:, 3:4]}, stream=0)
    assert_logits(decode(session, ids, 3), ids)


@pytest.mark.skipif(not (EXHAUSTIVE or HAS_GPU), reason="It builds a second model.")
def test_an_encoders_input_is_copied_in_once(counted):
    seq2seq, ids, features = encoder_decoder(), tokens(1, 5), random(1, 6, 16)
    session = sessions_of(seq2seq).session()
    logits = [session.run({"features": OnGpu(features), "decoder_input_ids": ids[:, :1]})["logits"]]
    uploads = counted("cuMemcpyHtoDAsync")
    logits += [session.run({"decoder_input_ids": ids[:, at : at + 1]})["logits"] for at in range(1, 5)]
    assert uploads() == [4]
    wanted = all_at_once(seq2seq, features=features, attention_mask=np.ones((1, 6), int), decoder_input_ids=ids)
    assert_allclose(np.hstack(logits), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not (EXHAUSTIVE or HAS_GPU), reason="Triton takes long to compile.")
def test_tritons_attention_reads_a_bfloat16_cache_in_parts(counted, updated):
    target = gpu_target(find_host("cuda", 0, ()).targets[0])

    def attention(backend, info):
        return len(info.body.contractions) == 2 and fitted(GPU_FAMILIES["gpu-grid"], info, target)

    session, ids = sessions_of(DECODER, precision="bfloat16", choose=attention).session(), tokens(2, 36)
    logits = [session.run({"input_ids": ids[:, :29]})["logits"], decode(session, ids[:, :31], 29)]
    work = counted(*WORK)
    logits.append(decode(session, ids, 31))
    assert any(name.startswith("attention_") for name in updated) == bool(target.mma)
    assert work() == [5, 0, 0, 0]
    wanted = all_at_once(DECODER, input_ids=ids)
    errors = np.linalg.norm(np.hstack(logits) - wanted, axis=2) / np.linalg.norm(wanted, axis=2)
    assert errors.max() < 0.03
