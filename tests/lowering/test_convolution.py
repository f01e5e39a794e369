"""Convolutions as contractions through a window, and the layout of chains of them."""

import platform
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

from cinn_ray.backends.cpu.target import TARGETS, runnable_targets
from cinn_ray.backends.registry import backend_of
from cinn_ray.lowering.contraction.cpu_gather import find_gather
from cinn_ray.lowering.contraction.description import describe_contraction
from cinn_ray.lowering.contraction.schedules import CpuContractionSchedule
from tests.helpers import FAMILIES, GPU_FAMILIES, assert_within_reference, build, parse, planned, random

# The spatial rank, channels, the shape of the weights, and the attributes.
CASES = {
    "3x3": (2, 20, (21, 20, 3, 3), "pads = [1, 1, 1, 1]"),
    "1x1 strided": (2, 5, (7, 5, 1, 1), "strides = [2, 3]"),
    "long K": (2, 70, (3, 70, 3, 3), "pads = [0, 2, 1, 0], strides = [2, 1], dilations = [1, 2]"),
    "sound": (1, 3, (18, 3, 4), 'auto_pad = "SAME_LOWER", strides = [3]'),
    "volume": (3, 2, (3, 2, 2, 1, 3), 'auto_pad = "SAME_UPPER"'),
    "groups": (2, 6, (9, 2, 3, 2), "group = 3, pads = [1, 0, 1, 1]"),
    "depthwise": (2, 19, (19, 1, 3, 3), "group = 19, pads = [1, 1, 1, 1], strides = [2, 2]"),
    "multiplier": (1, 5, (15, 1, 2), "group = 5, dilations = [2]"),
}
SIZES = [(1, 5, 5, 5), (2, 12, 7, 6), (0, 6, 6, 6)]


def convolution(case):
    rank, channels, weights, attributes = CASES[case]
    text = f"(float[b, {channels}, {', '.join('hwd'[:rank])}] x) => (y) {{ y = Conv<{attributes}>(x, k, bias) }}"
    feeds = [{"x": random(batch, channels, *space[:rank])} for batch, *space in SIZES]
    return parse(text, k=random(*weights), bias=random(weights[0])), feeds


def assert_like_onnxruntime(model, loaded, feeds):
    got, session = loaded.run(feeds), onnxruntime.InferenceSession(model.SerializeToString())
    assert_within_reference(model, feeds, got)
    if feeds["x"].size:
        for name, want in zip(got, session.run(None, feeds), strict=True):
            np.testing.assert_allclose(got[name], want, atol=1e-5 * np.abs(want).max(), strict=True)


@pytest.mark.parametrize("case", CASES)
def test_each_kind_of_convolution(case):
    model, calls = convolution(case)
    assert not planned(model).library_ops
    loaded = build(model)
    for feeds in calls:
        assert_like_onnxruntime(model, loaded, feeds)


def product_of(model):
    return next(group.unsplit.info for group in planned(model).groups if group.unsplit.info.body.contractions)


@pytest.mark.parametrize(("case", "terms_per_entry"), [("3x3", 4), ("long K", 1)])
def test_windows_that_are_read_in_place_give_the_bits_of_copied_ones(case, terms_per_entry):
    model, calls = convolution(case)
    schedule = CpuContractionSchedule(tile_m=3, block_m=7, block_n=16, block_k=320 if terms_per_entry == 1 else 48)
    copying, gemm = replace(schedule, copy_a=True), describe_contraction(product_of(model))
    assert (find_gather(gemm, schedule).terms_per_entry, find_gather(gemm, copying)) == (terms_per_entry, None)
    target = runnable_targets()[0 if terms_per_entry == 1 else -1]
    got, want = (build(model, each, target).run(calls[1])["y"] for each in (schedule, copying))
    np.testing.assert_array_equal(got, want)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="It compiles for x86.")
def test_the_tallest_tile_has_a_register_for_each_row_that_it_gathers():
    info = product_of(convolution("3x3")[0])
    backend = backend_of(TARGETS["cpu:x86-64-v4"], info)
    source = backend.generate(info, backend.generic)
    assert "ROW(7)" in source
    assert backend.compile(source, may_spill=True)


def test_padding_to_the_same_size_never_crops():
    """onnxruntime takes a negative total of padding for a crop, which ONNX's reference implementation does not."""
    text = '(float[1, 1, 8, 8] x) => (y) { y = Conv<auto_pad = "SAME_UPPER", strides = [4, 4]>(x, k) }'
    model = build(parse(text, k=np.ones((1, 1, 1, 1), np.float32)))
    assert model.run({"x": np.arange(64, dtype=np.float32).reshape(1, 1, 8, 8)})["y"].tolist() == [[[[0, 4], [32, 36]]]]


@pytest.mark.parametrize(("case", "family"), [("3x3", "default"), ("3x3", "gpu-grid"), ("groups", "gpu-generic")])
def test_a_convolution_in_bfloat16(case, family, request):
    if family in GPU_FAMILIES:
        request.getfixturevalue("gpu")
    model, calls = convolution(case)
    loaded = build(model, (FAMILIES | GPU_FAMILIES)[family], precision="bfloat16")
    assert_within_reference(model, calls[1], loaded.run(calls[1]), "bfloat16")


NETWORK = """(float[b, 3, h, w] x) => (y, tokens) {
    c = Conv<pads = [1, 1, 1, 1]>(x, stem)  n = BatchNormalization(c, scale, shift, shift, scale)  a = Relu(n)
    d = Conv<group = 8, pads = [1, 1, 1, 1]>(a, depthwise)
    pooled = GlobalAveragePool(d)  e = Conv(pooled, square)  gate = Sigmoid(e)  gated = Mul(d, gate)
    p = Conv(gated, square)  r = Add(p, a)  joined = Concat<axis = 1>(r, a)
    from = Constant<value_ints = [4, 1]>()  to = Constant<value_ints = [12, 99]>()
    axes = Constant<value_ints = [1, 3]>()
    cut = Slice(joined, from, to, axes)  y = Conv(cut, square)
    flat = Constant<value_ints = [0, 8, -1]>()  f = Reshape(r, flat)  tokens = Transpose<perm = [0, 2, 1]>(f)
}"""


def test_a_network_is_transposed_only_at_its_ends():
    weights = {"stem": random(8, 3, 3, 3), "depthwise": random(8, 1, 3, 3), "square": random(8, 8, 1, 1)}
    model = parse(NETWORK, scale=np.abs(random(8)), shift=random(8, seed=1), **weights)
    plan = planned(model)
    steps = [[it.op for it in group.unsplit.info.body.nodes] for group in plan.groups if group.leaves]
    assert sum("transpose" in ops and "window" not in ops for ops in steps) == 2
    assert all("dot" in ops or "sum" in ops for ops in steps if "window" in ops or "maximum" in ops)
    assert_like_onnxruntime(model, build(model), {"x": random(2, 3, 6, 7)})


def test_a_norm_over_the_channels_leaves_them_last():
    text = """(float[b, 8, h, w] x) => (y) {
        a = Conv(x, k)  last = Transpose<perm = [0, 2, 3, 1]>(a)  n = LayerNormalization(last, scale)
        first = Transpose<perm = [0, 3, 1, 2]>(n)  r = Relu(first)  c = Conv(r, k)  y = Conv(c, k)
    }"""
    groups = planned(parse(text, k=random(8, 8, 1, 1), scale=random(8))).groups
    assert sum(any(it.op == "transpose" for it in group.unsplit.info.body.nodes) for group in groups) == 2


def test_outputs_in_two_layouts_of_one_channel_are_both_written():
    text = """(float[b, 1, h, w] x) => (y, z) {
        y = MaxPool<kernel_shape = [1, 2]>(x)  z = Transpose<perm = [0, 2, 3, 1]>(y) }"""
    x = random(2, 1, 3, 4)
    y, z = build(text, has_buckets=False).run({"x": x}).values()
    np.testing.assert_array_equal(y, np.maximum(x[..., 1:], x[..., :-1]), strict=True)
    np.testing.assert_array_equal(z, y.transpose(0, 2, 3, 1), strict=True)


def test_an_output_that_only_moves_the_one_channel_of_an_input_is_written():
    text = """(float[b, h, w, 1] x) => (y, z) {
        y = Transpose<perm = [0, 3, 1, 2]>(x)  a = Abs(y)  z = MaxPool<kernel_shape = [1, 2]>(a) }"""
    x = random(2, 3, 4, 1)
    y, z = build(text, has_buckets=False).run({"x": x}).values()
    np.testing.assert_array_equal(y, x.transpose(0, 3, 1, 2), strict=True)
    np.testing.assert_array_equal(z, np.maximum(abs(y[..., 1:]), abs(y[..., :-1])), strict=True)
