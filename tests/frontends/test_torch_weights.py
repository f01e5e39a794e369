"""Under `torch.compile`, weights are packed once, and again whenever they change by whatever means."""

import ctypes
import gc
import mmap

import numpy as np
import pytest

_SIZE = 72  # A matrix of this side is large enough to be watched by its storage's mark.


@pytest.fixture
def layer(torch):
    return torch.nn.Linear(_SIZE, _SIZE)


@pytest.fixture
def check(torch, compiled):
    """Compiles one function for all layers, and asserts that it gives a layer what eager mode gives."""
    ours, x = compiled(lambda layer, x: layer(x).relu()), torch.randn(3, _SIZE)

    def check(layer, times=1):
        with torch.no_grad():
            for _ in range(times):
                torch.testing.assert_close(ours(layer, x), layer(x).relu())

    return check


def test_each_way_to_write_a_weight_is_seen(torch, layer, check, stats):
    def step(**options):
        layer(torch.ones(_SIZE)).sum().backward()
        torch.optim.Adam(layer.parameters(), lr=0.1, **options).step()

    def assign(**options):
        layer.load_state_dict(torch.nn.Linear(_SIZE, _SIZE).state_dict(), **options)

    def in_inference_mode():
        with torch.inference_mode():
            layer.weight.data[0].add_(1)

    writes = [
        lambda: step(fused=True),
        lambda: step(foreach=True),
        assign,
        lambda: assign(assign=True),
        in_inference_mode,
        lambda: layer.weight.data[:, 5].add_(1),
        lambda: layer.bias.data.add_(1),
        lambda: layer.bias.detach().numpy().fill(2),
        lambda: layer.weight.detach().numpy()[:, 7].fill(2),
        lambda: ctypes.memset(layer.weight.data_ptr(), 0, 4 * _SIZE),
        lambda: setattr(layer.weight, "data", layer.weight.data * 2),
        lambda: layer.half().float(),
    ]
    check(layer, times=4)
    for count, write in enumerate(writes, start=2):
        write()
        check(layer, times=4)
        assert stats.packs == count
    layer.weight.data_ptr()  # Inductor's kernels do this, and only read.
    check(layer)
    assert (stats.packs, stats.unpacked, stats.copies, stats.eager_calls) == (len(writes) + 1, {}, {}, 0)


@pytest.mark.parametrize("is_inference", [True, False])
def test_frozen_weights_and_inference_tensors_are_watched_too(torch, check, stats, is_inference):
    with torch.inference_mode(is_inference):
        layer = torch.nn.Linear(_SIZE, _SIZE).requires_grad_(False)
        check(layer, times=2)
        layer.weight[:, 0] += 1
        check(layer, times=2)
    assert (stats.packs, stats.unpacked) == (2, {})


@pytest.mark.parametrize("alias", ["numpy", "dlpack", "dlpack of itself", "from_numpy", "mmap", "shared"])
def test_a_weight_that_an_earlier_alias_can_write_is_read_in_place(torch, layer, check, stats, tmp_path, alias):
    weight = layer.weight.requires_grad_(False)
    if alias == "mmap":
        (tmp_path / "weight").write_bytes(bytes(weight.nbytes))
        with (tmp_path / "weight").open("rb") as file:
            array = np.ndarray(weight.shape, np.float32, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    elif alias == "shared":  # This stands for another process's mapping.
        array = np.ctypeslib.as_array((ctypes.c_float * _SIZE * _SIZE).from_address(weight.share_memory_().data_ptr()))
    else:
        array = {
            "numpy": weight.numpy,
            "dlpack": lambda: np.from_dlpack(weight.detach()),
            "dlpack of itself": lambda: np.from_dlpack(weight),
            "from_numpy": lambda: weight.numpy().copy(),
        }[alias]()
    if alias in ("mmap", "from_numpy"):
        weight.data = torch.from_numpy(array)
    for row in range(3):
        array[row] += 1
        check(layer)
    assert (stats.packs, stats.unpacked.total()) == (1, 1)


def test_an_alias_that_is_taken_later_is_seen_and_may_go_again(layer, check, stats):
    check(layer)
    array = layer.weight.detach().numpy()
    for row in range(3):
        check(layer)
        array[row] += 1
    del array
    assert (stats.packs, stats.unpacked) == (2, {"another tensor or array shares its memory": 1})
    check(layer, times=33)
    assert stats.packs == 3


def test_a_write_while_a_part_loads_shows_in_the_next_call(torch, compiled, check, monkeypatch):
    from cinn_ray.torch_compile.running import PartLoader

    def load_beside_a_writer(*arguments):
        layer.weight.data.fill_(1)
        return load(*arguments)

    layer, x = torch.nn.Linear(_SIZE, 8), torch.randn(3, _SIZE)  # So small a matrix is watched by its bytes.
    check(layer)  # Another graph now holds it packed as it was.
    load = PartLoader.model
    monkeypatch.setattr(PartLoader, "model", load_beside_a_writer)
    with torch.no_grad():
        ours = compiled(lambda x: layer(x).relu())
        ours(x)
        torch.testing.assert_close(ours(x), layer(x).relu())


def test_a_raw_pointer_that_was_kept_is_found_out(layer, check, stats):
    array = np.ctypeslib.as_array((ctypes.c_float * _SIZE * _SIZE).from_address(layer.weight.data_ptr()))
    for rows in (slice(None), 0, 1):
        check(layer)
        array[rows] += 1
    check(layer)
    assert stats.unpacked == {"a raw pointer writes to it": 1}


@pytest.mark.parametrize("is_in_place", [True, False])
def test_weights_that_keep_changing_are_read_in_place_until_they_settle(layer, check, stats, is_in_place):
    for _ in range(10):
        layer.weight.data = layer.weight.data.neg_() if is_in_place else -layer.weight.data
        check(layer)
    assert (stats.packs, stats.unpacked) == (4, {"it keeps changing": 1})
    check(layer, times=33)
    assert stats.packs == 5


def test_modules_share_a_graph_and_graphs_share_packed_weights(torch, compiled, check, stats):
    from cinn_ray.torch_compile.weights import _matrices

    torch.compiler.reset()
    gc.collect()
    before, layers = len(_matrices), [torch.nn.Linear(_SIZE, _SIZE) for _ in range(5)]
    for each in layers * 3:
        check(each)
    assert (stats.parts, stats.packs, len(_matrices) - before) == (1, 5, 5)
    other, x = compiled(lambda layer, x: layer(x).relu(), dynamic=False), torch.randn(3, _SIZE)
    with torch.no_grad():
        other(each, x)
        each.weight.data.add_(1)
        check(each)  # This marks the storage again, and the other graph must still see the change.
        torch.testing.assert_close(other(each, x), each(x).relu())
    assert (stats.parts, len(_matrices) - before) == (2, 5)
    del layers[1:4]
    assert len(_matrices) - before == 2


def test_a_checkpoints_unaligned_tensors_are_not_copied_for_each_call(torch, compiled, layer, check, stats, tmp_path):
    (file := tmp_path / "checkpoint").write_bytes(b"\0" + torch.randn(_SIZE + 1, _SIZE).numpy().tobytes())
    mapped, size = torch.UntypedStorage.from_file(str(file), False, file.stat().st_size), 4 * _SIZE**2

    def load():  # This is what safetensors does.
        layer.weight.data = torch.empty(0).set_(mapped[1 : 1 + size]).view(_SIZE, _SIZE)
        layer.bias.data = torch.empty(0).set_(mapped[1 + size :])

    load()
    check(layer, times=3)
    layer.weight.data[:, 0] += 1
    check(layer)
    assert (stats.packs, stats.unpacked) == (2, {})
    load()
    x = torch.randn(3, _SIZE)
    torch.testing.assert_close(compiled(layer)(x), torch.nn.functional.linear(x, layer.weight.clone(), layer.bias))
    assert not stats.copies


def test_an_input_that_is_copied_is_counted(torch, compiled, stats, without_kernels):
    x, ours = torch.arange(6.0).unfold(0, 3, 1), compiled(lambda x: x + 1)
    for _ in range(2):
        torch.testing.assert_close(ours(x), x + 1)
    assert stats.copies == {"float32[4, 3] with strides (1, 1)": 2}
