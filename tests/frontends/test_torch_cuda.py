"""`torch.compile` on CUDA tensors: splitting with fake ones, and running over a stand-in for PyTorch's CUDA layer."""

import gc
import threading

import pytest

import cinn_ray
from cinn_ray.errors import UsageError
from cinn_ray.serving.shape_recorder import flush_all
from tests.frontends.conftest import by_reference
from tests.gpu_arrays import new_stream
from tests.helpers import EXHAUSTIVE


@pytest.fixture
def split(torch):
    """Gives the parts of a function's graph on fake tensors, and the names of the ops that are left to PyTorch."""
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    from cinn_ray.frontends.torch.decompositions import compile_decompositions
    from cinn_ray.frontends.torch.placement import Role
    from cinn_ray.frontends.torch.splitting import Splitter

    def split(function, *inputs, has_gradients=False):
        with FakeTensorMode():
            fakes = [torch.empty(shape, device=device, dtype=dtype) for shape, device, dtype in inputs]
            module = make_fx(function, compile_decompositions(True, has_gradients))(*fakes)
        weights = set(module.graph.find_nodes(op="placeholder"))
        splitter, parts = Splitter(module, has_gradients, weights, lambda device: device.type == "cuda"), []
        splitter.rewrite(lambda part: parts.append(part) or print)
        return parts, {name.removeprefix("aten.") for name in splitter.count(Role.FALLBACK)}

    return split


@pytest.fixture
def cuda(torch, emulator, monkeypatch):
    from tests.torch_on_emulator import EmulatedCuda

    yield EmulatedCuda(monkeypatch)
    torch.compiler.reset()
    gc.collect()


def test_each_device_has_its_own_parts_and_scalars_of_the_host_are_inputs(torch, split):
    def function(x, y, z, scalar):
        return (x * scalar.exp()).relu(), y.tanh() + x.to(y.device), z.sin(), scalar.to(x.device)

    inputs = [((3,), device, torch.float32) for device in ("cuda:0", "cuda:1", "cpu")]
    parts, left = split(function, *inputs, ((), "cpu", torch.float32))
    assert left == {"exp", "_to_copy"}
    assert sorted((str(part.gpu), len(part.spec["inputs"])) for part in parts) == [
        ("None", 1),
        ("cuda:0", 2),
        ("cuda:1", 2),
    ]


def test_what_eager_mode_does_better_or_otherwise_on_a_gpu_is_left_to_it(torch, split):
    def function(image, kernel, counts, rows):
        pooled = torch.ops.aten.avg_pool2d(torch.ops.aten.convolution(image, kernel, None, *_CONVOLUTION), [2, 2])
        return pooled, counts // counts, counts % 3, torch.ops.aten.index(image, [rows])

    image, kernel = (((size, 2, 4, 4), "cuda", torch.float32) for size in (1, 3))
    _, left = split(function, image, kernel, ((3,), "cuda", torch.int64), ((2,), "cpu", torch.int64))
    assert left == {"convolution", "avg_pool2d", "floor_divide", "index"}


_CONVOLUTION = [1, 1], [2, 2], [1, 1], False, [0, 0], 1


def test_dropout_keeps_the_kernel_whose_numbers_eager_mode_draws(torch, split):
    _, left = split(lambda x: torch.native_dropout(x, 0.5, True), ((8,), "cuda", torch.float32), has_gradients=True)
    assert left == {"native_dropout"}


def test_the_forms_that_ops_take_only_on_a_gpu_keep_their_float32_results(torch, split):
    aten, x = torch.ops.aten, (3 * torch.randn(3, 8)).half()

    def function(x):
        _, mean, factor = aten.native_layer_norm(x, [8], None, None, 0.5)
        return mean, factor, aten._softmax(x, 1, True), aten._log_softmax(x, 1, True)

    (part,), _ = split(function, (x.shape, "cuda", x.dtype))
    wide, got = x.float(), by_reference(part.source(()), {"x0": x.numpy()}).values()
    want = wide.mean(1, True), (wide.var(1, False, True) + 0.5).rsqrt(), wide.softmax(1), wide.log_softmax(1)
    torch.testing.assert_close(list(map(torch.from_numpy, got)), want)


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_a_layer_is_one_part_that_reads_its_weights_in_place_and_can_leave_its_products(torch, split, kernel):
    from cinn_ray.frontends.torch.placement import Role

    attend = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")

    def layer(x, weight):
        heads = torch.mm(x, weight.t()).relu().view(1, 2, 4, 16)
        return attend(heads, heads, heads, *(() if kernel == "flash" else (None, False)))[0].tanh()

    (part,), left = split(layer, ((8, 16), "cuda", torch.bfloat16), ((16, 16), "cuda", torch.bfloat16))
    assert (left, part.spec["weights"]) == (set(), [])
    around = part.split_around_products()
    assert around.count(Role.COMPILED) == {"aten.relu": 1, "aten.tanh": 1}
    assert around.count(Role.FALLBACK) == {"aten.mm": 1, str(attend): 1}


def test_training_under_autocast_leaves_unstored_products_to_pytorch(torch, cuda, compiled, stats, emulator):
    from cinn_ray.torch_compile.gpu_speed import NOT_STORED

    layer, x = torch.nn.Linear(8, 8), torch.randn(5, 8)

    def step(function, rows):
        with torch.autocast("cpu", torch.bfloat16):
            y = function(x[:rows].clone())
        results = [y]  # On a GPU, autograd runs the backward pass in a thread of its own.
        thread = threading.Thread(target=lambda: results.extend(torch.autograd.grad(y, [*layer.parameters()], y)))
        thread.start()
        thread.join()
        assert len(results) == 3
        return results

    def function(x):
        return layer(x).relu() * x.shape[0]

    ours = compiled(function, dynamic=True)
    for rows in (5, 3):
        torch.testing.assert_close(step(ours, rows), step(function, rows))
    assert stats.too_slow == {NOT_STORED: 4}
    assert stats.left == {"aten.addmm": 1, "aten.mm": 1}
    assert stats.compiled["aten.sum"] == 1
    assert (stats.eager_calls, bool(emulator.launches())) == (0, True)


def test_a_call_on_a_stream_neither_waits_nor_allocates_nor_copies(torch, cuda, compiled, stats, emulator):
    ours, stream = compiled(lambda x, n: (x + n).neg(), dynamic=True), new_stream()
    whole = cuda.to_device(torch.randn(4, 6))
    names = "cuStreamSynchronize", "cuCtxSynchronize", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuModuleLoadData"
    for view in (whole, whole.view(-1)[1:13].view(3, 4), whole[:, 1:3]):
        first = ours(view, 2)
        gc.collect()
        before = list(map(emulator.calls, names))
        with cuda.on_stream(stream), pytest.MonkeyPatch.context() as patch:
            # PyTorch's allocator may reuse what a call drops, but does not free it.
            patch.setattr("cinn_ray.backends.cuda.driver.Context._sweep", lambda _: None)
            second = ours(view, 2)
            assert list(map(emulator.calls, names)) == before
            assert emulator.launches()[-1].stream == stream
            cuda.synchronize()
        torch.testing.assert_close([first, second], [-(view + 2)] * 2)
    assert stats.eager_calls == 0


def test_python_numbers_reach_the_device(torch, cuda, compiled, stats):
    ours, x = compiled(lambda x, n, m: x * n + m, dynamic=True), torch.arange(4)
    for numbers in [(3, 3), (-2, 2**40)]:
        assert ours(x, *numbers).tolist() == [each * numbers[0] + numbers[1] for each in range(4)]
    assert (stats.left, stats.eager_calls) == ({}, 0)


def test_a_captured_graph_sees_new_inputs_and_weights_and_outlives_the_model(torch, cuda, compiled):
    x, weight = (cuda.to_device(torch.randn(shape)) for shape in ((3, 8), (8, 8)))
    weight = torch.nn.Parameter(weight, requires_grad=False)
    ours, stream = compiled(lambda x: (x @ weight.t()).softmax(-1), on_miss="record"), new_stream()
    with pytest.raises(UsageError, match="Before the capture"), cuda.capturing(stream):
        ours(x)
    ours(x)
    with cuda.capturing(stream) as replay:
        y = ours(x)
    del ours
    torch.compiler.reset()
    gc.collect()
    for _ in range(2):
        x.normal_(), weight.normal_()
        replay()
        torch.testing.assert_close(y, (x @ weight.t()).softmax(-1))


def test_an_index_out_of_bounds_is_asserted_on_the_device(torch, cuda, compiled):
    table = torch.randn(4, 2)
    ours = compiled(lambda rows: torch.nn.functional.embedding(rows, table))
    with pytest.raises(RuntimeError, match=r"cinn_ray: An index is out of bounds in aten\.embedding"):
        ours(torch.tensor([0, 4]))
    torch.testing.assert_close(ours(torch.tensor([3, 0])), table[[3, 0]])


def test_the_tf32_flag_is_read_at_each_call(torch, cuda, compiled, request):
    x, identity = torch.full((2, 8), 1 + 2**-15), torch.eye(8)
    ours = compiled(lambda x, y: x @ y, on_miss="record")
    assert ours(x, identity).equal(x)
    flags, before = torch.backends.cuda.matmul, torch.backends.cuda.matmul.fp32_precision
    request.addfinalizer(lambda: setattr(flags, "fp32_precision", before))
    flags.fp32_precision = "tf32"
    assert ours(x, identity).equal(torch.ones(2, 8))


def test_a_few_long_rows_are_left_to_pytorch(torch, cuda, compiled, stats, monkeypatch):
    from cinn_ray.torch_compile import gpu_speed

    monkeypatch.setattr(gpu_speed, "MIN_LONG_ROW", 64)
    ours = compiled(lambda x: x.amax(-1), dynamic=True)
    for length, slow_calls in [(63, 0), (64, 1)]:
        x = torch.randn(2, length)
        assert ours(x).equal(x.amax(-1))
        assert stats.too_slow[gpu_speed.LONG_ROWS] == stats.eager_calls == slow_calls


def test_products_are_ours_only_with_tuned_kernels(torch, cuda, compiled, stats, db, monkeypatch):
    from cinn_ray.torch_backend import refresh
    from cinn_ray.torch_compile import gpu_speed
    from tests.without_ray import InProcessJob

    monkeypatch.setattr(gpu_speed, "MAX_SMALL_PRODUCT", 0)
    monkeypatch.setattr("cinn_ray.warming.run.RayJob", InProcessJob)
    memory, weight = torch.randn(32 * 32 + 1).half(), torch.randn(32, 32).half()
    ours = compiled(lambda x: (x @ weight.t()).relu(), on_miss="record", db=db)

    def reasons(x):
        stats.too_slow.clear()
        torch.testing.assert_close(ours(x), (x @ weight.t()).relu(), atol=2e-2, rtol=2e-3)
        return list(stats.too_slow)

    aligned, misaligned = memory[:-1].view(32, 32), memory[1:].view(32, 32)
    assert reasons(aligned) == [gpu_speed.NOT_TUNED]
    if EXHAUSTIVE:
        flush_all()
        assert cinn_ray.warm(db=db, misses=True, trials=1).failed == 0
        assert refresh()
        assert (reasons(aligned), reasons(misaligned)) == ([], [gpu_speed.MISALIGNED])
