"""Products of bytes, codes and half types on a CPU, with each instruction.

Where this machine lacks an instruction or its target, the kernel runs with the instruction's twin in plain C.
"""

import ctypes
from dataclasses import replace
from functools import cache
from itertools import product
from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest

from cinn_ray.backends.cpu import contraction_backend
from cinn_ray.backends.cpu.codegen import lanes_for
from cinn_ray.backends.cpu.compiler import compile_kernel
from cinn_ray.backends.cpu.features import usable_features
from cinn_ray.backends.cpu.instructions import INSTRUCTIONS
from cinn_ray.backends.cpu.target import TARGETS, is_emulated, runnable_targets
from cinn_ray.backends.registry import backend_of
from cinn_ray.conformance.uniform import uniform_model
from cinn_ray.dtypes import DType
from cinn_ray.formats.manifest import as_last_line, read_manifest
from cinn_ray.formats.records import Binary
from cinn_ray.frontends.source import Source
from cinn_ray.graph import reference
from cinn_ray.graph.builder import GraphBuilder
from cinn_ray.graph.node import topological
from cinn_ray.lowering.contraction.cpu_methods import Method, method_of
from cinn_ray.lowering.contraction.description import describe_contraction
from cinn_ray.planning.planner import plan_model
from cinn_ray.runtime.host import find_host
from cinn_ray.runtime.memory import aligned_bytes
from tests.helpers import EXHAUSTIVE, HOST, assert_within_reference, parse, random, require_program
from tests.lowering.contractions import feeds_for

BF16 = ml_dtypes.bfloat16
AMX = "cpu:x86-64-v4"
BF16_INSTRUCTIONS = [f"{row.target}/{row.name}" for row in INSTRUCTIONS if row.operands is DType.BF16]
AT_HWCAP, AT_HWCAP2 = 16, 26
ROWS = (0, 1, 2, 3, 5, 17, 35, 140)


def ways(operands, dots_only=False):
    """Each target's own instructions, and each optional one for such operands."""
    own = TARGETS if EXHAUSTIVE else dict.fromkeys([HOST.name, runnable_targets()[-1].name])
    rows = [row for row in INSTRUCTIONS if row.operands is operands and (row.dot or not dots_only)]
    return [*(f"{name}/" for name in own), *(f"{row.target}/{row.name}" for row in rows)]


def cases(ways, first, others, also_for):
    """Each way with the first form. The other forms go with some ways only, since each case compiles a kernel."""
    return [(way, form) for way in ways for form in (first, *others) if EXHAUSTIVE or form is first or way in also_for]


@pytest.fixture(autouse=True)
def emulated_features(monkeypatch):
    """Take NEON's features from the auxiliary vector under qemu, where /proc/cpuinfo is the host's."""
    if HOST.machine == "aarch64" and is_emulated():
        bits = {"asimddp": (AT_HWCAP, 20), "i8mm": (AT_HWCAP2, 13), "bf16": (AT_HWCAP2, 14)}
        found = frozenset(name for name, (entry, bit) in bits.items() if ctypes.CDLL(None).getauxval(entry) >> bit & 1)
        monkeypatch.setattr("cinn_ray.backends.cpu.features.listed_features", lambda: found)


@cache
def compiled(source, target):
    manifest = read_manifest(source.encode())
    if target not in runnable_targets() or not usable_features().issuperset(manifest.pop("features", ())):
        if "multiply_floats" in source and target.march not in [it.march for it in runnable_targets()]:
            pytest.skip("The micro-kernels for floats have no twins.")
        manifest.pop("features", None)
        source, target = f"#define TWIN\n{source}", HOST
    return Binary(compile_kernel(source, target) + as_last_line(manifest).encode(), source)


def load(model, way, precision="", targets=TARGETS, **changes):
    name, _, instruction = way.partition("/")

    def binary(info):
        target = targets[name] if info.body.contractions else HOST
        backend = backend_of(target, info)
        schedule = replace(backend.usual_with(instruction), **changes) if info.body.contractions else backend.generic
        if EXHAUSTIVE or target.vector_bytes <= HOST.vector_bytes:
            return compiled(backend.generate(info, schedule), target)
        # gcc takes seconds over vectors that are wider than the machine's. So only a few small tiles keep them.
        if schedule.tile_m < 16:
            schedule = replace(schedule, tile_m=2, tile_panels=2)
        with patch.object(contraction_backend, "lanes_for", lambda info, _: lanes_for(info, HOST)):
            return compiled(backend.generate(info, schedule), target)

    return uniform_model(model, replace(find_host("cpu", 0, ()), threads=2), binary, precision=precision)


class Product(Source):
    """A model of one contraction, whose operands are inputs where `fed` names them and else weights."""

    label = graph_key = "product"

    def __init__(self, op, fed, **operands):
        self._op, self._fed, self._operands = op, fed, operands

    def read(self, name):
        return self._operands[name]

    def graph(self, read_weight=None):
        g, nodes = GraphBuilder(), {}
        for name, values in self._operands.items():
            dtype, shape = DType(values.dtype.name), values.shape
            if name in self._fed:
                nodes[name] = g.input(name, dtype, ("m", shape[1]) if name.startswith("a") else shape)
            else:
                nodes[name] = (
                    g.weight(name, dtype, shape) if any(values.strides) else g.const(values[0, 0], dtype, shape)
                )
        return g.finish({"y": getattr(g, self._op)(*nodes.values())})

    def feeds(self, rows):
        return {name: self.read(name)[: rows if name.startswith("a") else None] for name in self._fed}

    def bounds(self, rows):
        graph, values = self.graph(), self._operands | self.feeds(rows)
        leaves = {it: values[it.name] for it in topological(graph.outputs.values()) if it.op in ("input", "weight")}
        return reference.evaluate([graph.outputs["y"]], leaves, {graph.inputs["a"].shape[0]: rows})[0]


def integers(low, high, *shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(low, high + 1, shape).astype(dtype)


def weights_of_every_size(k, n):
    """Steps of 16 terms whose sums of 8, 4 or 2 weights reach 128, or just pass it, and steps of extremes."""
    sizes = np.resize([16, 17, 32, 33, 64, 65, 127, 128, -16, -17, -32, -33, -64, -65, -128], -(-k // 16))
    even = np.repeat(sizes, 16)[:k, None].clip(-128, 127) * np.ones(n, int)
    return np.where(np.arange(n) < n // 2, even, integers(-128, 127, k, n, dtype=int)).astype(np.int8)


@pytest.mark.parametrize(
    ("way", "form"),
    cases(ways(DType.I8), (2131, 103, "a"), [(247, 71, "ab")], [f"{HOST.name}/", f"{AMX}/tdpbusd"]),
    ids=str,
)
def test_sums_of_bytes_are_exact(way, form):
    k, n, fed = form
    a, b = integers(0, 255, max(ROWS), k), weights_of_every_size(k, n)
    a[::2] = 255
    model = Product("dot", fed, a=a, b=b)
    loaded, exact = load(model, way), a.astype(np.float64) @ b
    for rows in ROWS:
        np.testing.assert_array_equal(loaded.run(model.feeds(rows))["y"], exact[:rows])
    bounds = model.bounds(len(a))
    assert bounds.low is bounds.high and np.array_equal(bounds.low, exact)


@pytest.mark.parametrize("way", [way for way in ways(DType.I8) if way.endswith("/")])
def test_rows_that_differ_little_are_exact_where_their_sums_just_fit_16_bits_or_just_do_not(way):
    """Each panel has one size of weight and each stretch of K one range of rows, whose ends meet all its weights."""
    sizes = np.array([1, 2, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127])
    b = np.repeat([*sizes, *-sizes, -128], 16) * np.ones((1403, 1), int)
    spread = np.repeat([0, 7, 8, 15, 31, 32, 63, 64, 127, 128, 255], 128)[: len(b)]
    a = (255 - spread) // 16 * 8 + np.resize([0, 1, 1, 0, 1], max(ROWS))[:, None] * spread
    model = Product("dot", ["a"], a=a.astype(np.uint8), b=b.astype(np.int8))
    loaded = load(model, way)
    for rows in (1, 2, 17):
        np.testing.assert_array_equal(loaded.run(model.feeds(rows))["y"], a[:rows] @ b)


def test_a_sum_of_bytes_wraps():
    model = Product("dot", ["a"], a=np.full((4, 70000), 255, np.uint8), b=np.full((70000, 2), -128, np.int8))
    wrapped = np.full((4, 2), 70000 * 255 * -128 + 2**32)
    np.testing.assert_array_equal(load(model, f"{HOST.name}/").run(model.feeds(4))["y"], wrapped)
    np.testing.assert_array_equal(model.bounds(4).high, wrapped)


def quantized(bits, block, blocks, zero_points, a_type, scale_type=np.float32, n=53, fed=()):
    """Return such a product, and its exact result."""
    k, top = block * blocks, 2**bits - 1
    steps, scales = integers(0, top, k, n), random(blocks, n).astype(scale_type)
    steps[:, 0], steps[:, 1] = top, 0
    zeros = {
        "shared": np.broadcast_to(np.uint8(2 ** (bits - 1)), scales.shape),
        "bytes": integers(0, top, blocks, n),
        "floats": random(blocks, n) + 8,
    }[zero_points]
    codes = steps if bits == 8 else steps[::2] | steps[1::2] << 4
    b = (steps - np.repeat(zeros, block, 0).astype(np.float64)) * np.repeat(scales, block, 0).astype(np.float64)
    operands = {"a": random(max(ROWS), k).astype(a_type), "codes": codes, "scales": scales, "zeros": zeros}
    a = operands["a"].astype(np.float64)
    if a_type is np.int8:
        operands |= {"a": integers(-128, 127, *a.shape, dtype=np.int8), "a_scales": random(len(a), blocks)}
        operands["a"][0], operands["a"][1] = -128, 127
        a = operands["a"] * np.repeat(operands["a_scales"], block, 1).astype(np.float64)
    names = [name for name in operands if name.startswith("a") or name in fed]
    return Product("scaled_dot", names, **operands), a @ b, np.abs(a) @ np.abs(b)


def assert_right(loaded, model, exact, magnitude):
    for rows in ROWS:
        error = np.abs(loaded.run(model.feeds(rows))["y"] - exact[:rows])
        assert (error <= 8 * 2**-23 * magnitude[:rows]).all()
    bounds = model.bounds(len(exact))
    assert bounds.admits(exact).all() and (bounds.high - bounds.low <= 80 * 2**-23 * magnitude + 1e-30).all()


def method_for(model):
    (group,) = plan_model(model).groups
    info = group.unsplit.info
    return method_of(describe_contraction(info), backend_of(HOST, info).generic)


@pytest.mark.parametrize(
    ("way", "form"),
    cases(ways(DType.I8, True), (4, 32, 5, "shared"), [(8, 48, 6, "bytes")], [f"{HOST.name}/", "cpu:aarch64/sdot"]),
    ids=str,
)
def test_blocks_of_bytes_times_codes(way, form):
    model, *expected = quantized(*form, np.int8)
    assert_right(load(model, way), model, *expected)


@pytest.mark.parametrize(
    ("form", "fed", "method"),
    [
        ((4, 16, 3, "bytes", np.int8, np.float16), (), Method.BLOCKS),
        ((4, 128, 1, "bytes", np.int8), (), Method.BLOCKS),
        ((4, 32, 3, "floats", np.int8), (), Method.WIDENING),
        ((4, 32, 29, "shared", np.float32), (), Method.WIDENING),
        ((4, 24, 35, "bytes", np.float16, BF16), (), Method.WIDENING),
        ((8, 852, 1, "bytes", np.float32), (), Method.WIDENING),
        ((8, 7, 5, "shared", np.float32), (), Method.FLOATS),
        ((4, 16, 3, "bytes", np.int8), ("codes", "scales"), Method.FLOATS),
    ],
    ids=str,
)
def test_each_form_of_codes(form, fed, method):
    model, *expected = quantized(*form, fed=fed)
    assert method_for(model) is method
    for target in runnable_targets() if EXHAUSTIVE else [HOST]:
        assert_right(load(model, f"{target.name}/"), model, *expected)


@pytest.mark.parametrize("way", ways(DType.BF16))
def test_bfloat16_weights(way):
    a, b = random(max(ROWS), 1103).astype(BF16), random(1103, 71).astype(BF16)
    model, wide = Product("dot", ["a"], a=a, b=b), (a.astype(np.float64), b.astype(np.float64))
    assert_right(load(model, way), model, wide[0] @ wide[1], np.abs(wide[0]) @ np.abs(wide[1]))


@pytest.mark.parametrize("way", BF16_INSTRUCTIONS if EXHAUSTIVE else [f"{AMX}/tdpbf16ps", f"{AMX}/vdpbf16ps"])
def test_attention_in_bfloat16(way):
    model = parse(
        "(float[b, 2, m, 21] q, float[b, 2, n, 21] k, float[b, 2, n, 19] v) => (y) { y = Attention(q, k, v) }", opset=23
    )
    loaded = load(model, way, "bfloat16", block_n=32)
    for m, n in ((1, 9), (5, 0), (37, 75)):
        feeds = feeds_for(model, {"b": 2, "m": m, "n": n})
        assert_within_reference(model, feeds, loaded.run(feeds), "bfloat16")


@pytest.mark.parametrize(
    ("way", "channels", "is_gathered"),
    [(f"{AMX}/vdpbf16ps", 62, True), (f"{AMX}/vdpbf16ps", 3, False), (f"{AMX}/vpdpbusd", 124, True)]
    + [(f"{AMX}/vpdpbusd", 6, False), ("cpu:aarch64/bfdot", 6, True), ("cpu:aarch64/sdot", 8, False)] * EXHAUSTIVE,
)
def test_windows_of_whole_words_are_read_in_place(way, channels, is_gathered):
    shape, weights = (2, channels, 7, 6), (21, channels, 3, 3)
    if "bf" in way:
        kind, op, precision, x, k = "float", "Conv", "bfloat16", random(*shape), random(*weights)
    else:
        kind, op, precision = "uint8", "ConvInteger", ""
        x, k = integers(0, 255, *shape), integers(-128, 127, *weights, dtype=np.int8)
    model = parse(f"({kind}[b, {channels}, h, w] x) => (y) {{ y = {op}<pads = [1, 0, 1, 2]>(x, k) }}", k=k)
    with patch(f"{__name__}.compiled", wraps=compiled) as compiling:
        loaded = load(model, way, precision, block_m=24)
    assert any("#define GATHERED 1" in call.args[0] for call in compiling.call_args_list) == is_gathered
    assert_within_reference(model, {"x": x}, loaded.run({"x": x}), precision)


@pytest.mark.skipif("avx512_bf16" not in usable_features(), reason="It needs the real instruction.")
def test_the_twin_of_vdpbf16ps_gives_its_bits():
    a, b = random(35, 1102).astype(BF16), random(1102, 71).astype(BF16)
    a[2], b[:, 3] = 1e-39, 1e30
    model, real = Product("dot", ["a"], a=a, b=b), compiled
    with patch(f"{__name__}.compiled", lambda source, target: real(f"#define TWIN\n{source}", target)):
        twin = load(model, f"{AMX}/vdpbf16ps", tile_m=2, tile_panels=1)
    got, want = (it.run(model.feeds(35))["y"] for it in (twin, load(model, f"{AMX}/vdpbf16ps")))
    np.testing.assert_array_equal(got, want)


@pytest.mark.parametrize("way", ways(DType.BF16))
def test_no_operand_sees_the_infinity_after_its_end_and_denormals_stay_within_the_bound(way):
    a, b = random(max(ROWS), 1103).astype(BF16), random(1103, 71).astype(BF16)
    a[1, 0], a[2], b[:, 3], b[0, 16] = np.inf, 1e-39, 1e30, np.inf
    model = Product("dot", ["a"], a=a, b=b)
    y = load(model, way).run(model.feeds(5))["y"]
    assert list(np.flatnonzero(~np.isfinite(y[0]))) == [16]
    assert np.isinf(y[1]).all() and model.bounds(5).admits(y).all()


@pytest.mark.parametrize("way", BF16_INSTRUCTIONS)
def test_positive_terms_keep_the_bound_however_an_instruction_rounds(way):
    for k in (1103, 200_000) if EXHAUSTIVE else (1103,):
        a, b = np.abs(random(35, k)).astype(BF16), np.abs(random(k, 71)).astype(BF16)
        model = Product("dot", ["a"], a=a, b=b)
        assert model.bounds(35).admits(load(model, way).run(model.feeds(35))["y"]).all()


def placed(values, offset):
    """Return a copy that starts so many bytes into a cache line."""
    copy = aligned_bytes(values.nbytes + offset)[offset:].view(values.dtype).reshape(values.shape)
    copy[...] = values
    return copy


@pytest.mark.parametrize(("instruction", "types"), [("tdpbusd", (np.uint8, np.int8)), ("tdpbf16ps", (BF16, BF16))])
def test_tiles_read_aligned_rows_in_place_and_copy_others(instruction, types):
    a, b = integers(0, 50, 300, 4672, dtype=types[0]), integers(-50, 50, 4672, 103, dtype=types[1])
    loaded = load(Product("dot", ["a"], a=a, b=b), f"{AMX}/{instruction}")
    exact = a.astype(np.float64) @ b.astype(np.float64)
    for rows, offset in product((1, 15, 16, 17, 32, 35, 49, *([300] if EXHAUSTIVE else [])), (0, 16)):
        np.testing.assert_array_equal(loaded.run({"a": placed(a[:rows], offset)})["y"], exact[:rows])


def split_product(a, b, fed=("a",)):
    """Return a product of float32, and its kernel with AMX. Its FMA micro-kernels are this machine's own."""
    model = Product("dot", fed, a=a, b=b)
    return model, load(model, f"{AMX}/tdpbf16ps", targets={AMX: replace(HOST, name=AMX)})


@pytest.mark.parametrize("fed", [("a",), ("a", "b")] if EXHAUSTIVE else [("a",)], ids=str)
def test_float32_from_bfloat16_parts(fed):
    a, b = random(max(ROWS), 437), random(437, 71)
    a[::2], b[:, ::2], b[:, 1] = np.abs(a[::2]), np.abs(b[:, ::2]), np.arange(437) == 436
    model, loaded = split_product(a, b, fed)
    wide = a.astype(np.float64), b.astype(np.float64)
    assert_right(loaded, model, wide[0] @ wide[1], np.abs(wide[0]) @ np.abs(wide[1]))
    split, by_fma = (loaded.run(model.feeds(rows))["y"][:5] for rows in (35, 5))
    assert np.array_equal(split[:, 1], a[:5, 436]) and not np.array_equal(split, by_fma)


@pytest.mark.parametrize(
    "factors",
    [(np.inf, 3), (np.nan, 3), (3.4e38, 0.5), (1e-42, 2**30), (1.2345678e-36, 2**30), (1.2345678e-28, 2**-30)],
    ids=["infinite", "NaN", "rounds to infinity", "denormal", "denormal part", "denormal product of parts"],
)
@pytest.mark.parametrize("order", [1, -1])
def test_float32_that_parts_cannot_hold_goes_to_fma(order, factors):
    """One row and one column have a single term, so the result there is one product, rounded once."""
    a, b = random(max(ROWS), 437), random(437, 71)
    a[20], b[:, 40] = 0, 0
    a[20, 200], b[200, 40] = factors[::order]
    model, loaded = split_product(a, b)
    y = loaded.run(model.feeds(35))["y"]
    np.testing.assert_array_equal(y[20, 40], a[20, 200] * b[200, 40])
    assert model.bounds(35).admits(y).all()


@pytest.mark.parametrize("row", INSTRUCTIONS, ids=lambda row: f"{row.target}/{row.name}/{row.operands.name}")
def test_an_instruction_is_offered_only_with_its_features_and_its_binary_names_them(row):
    types = (np.uint8, np.int8) if row.operands is DType.I8 else (row.operands.numpy,) * 2
    (group,) = plan_model(Product("dot", ["a"], a=np.ones((1, 64), types[0]), b=np.ones((64, 32), types[1]))).groups
    info, target = group.unsplit.info, TARGETS[row.target]
    plain, able = backend_of(target, info), backend_of(target, info, frozenset(row.features))
    work = able.measure(info, (100,))
    raced = [next(able.defaults(work)), *able.baselines(work)]
    (schedule,) = (it for it in raced if it.instruction == row.name)
    assert "" in [it.instruction for it in raced] and not able.generic.instruction
    assert able.suits(schedule, work) and (row.operands is not DType.F32 or not raced[0].instruction)
    assert not plain.suits(schedule, work) and not any(it.instruction for it in plain.defaults(work))
    if target.machine != HOST.machine:
        require_program(f"{target.machine}-linux-gnu-gcc")
    assert read_manifest(plain.compile(plain.generate(info, schedule), True))["features"] == sorted(row.features)
