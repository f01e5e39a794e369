"""Exported programs that are out of the ordinary: from a GPU, with odd guards, or with views among PyTorch's ops."""

import importlib
import json
import math
import operator
import os
import pickle
import weakref
import zipfile
from dataclasses import dataclass

import numpy as np
import pytest

import cinn_ray
from cinn_ray.errors import InputError, ModelError
from cinn_ray.frontends.opening import open_model
from tests.archives import write_zip
from tests.helpers import expected_bounds, parse, planned


@pytest.fixture
def torch():
    module = importlib.import_module("torch") if os.environ.get("CI") else pytest.importorskip("torch")
    module.manual_seed(0)
    return module


@pytest.fixture(scope="module")
def db(tmp_path_factory):
    return tmp_path_factory.mktemp("pt2") / "kernels.db"


@pytest.fixture
def export(torch, tmp_path):
    def save(model, *inputs, shapes=None):
        if not isinstance(model, torch.nn.Module):
            model = type("Model", (torch.nn.Module,), {"forward": staticmethod(model)})()
        program = torch.export.export(model, inputs, dynamic_shapes=shapes)
        program.example_inputs = None  # They would be pickled, which a local class cannot be.
        torch.export.save(program, tmp_path / "model.pt2")
        return tmp_path / "model.pt2"

    return save


def edit(file, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    edited = {name: change(data.decode()).encode() for name, data in members.items() if name.endswith(".json")}
    assert members | edited != members
    write_zip(file, members | edited)
    return file


def on_a_gpu(text):
    return text.replace('"cpu", "index": null', '"cuda", "index": 1').replace('"cpu"', '"cuda"')


def with_guards(*guards):
    return lambda text: json.dumps(json.loads(text) | {"guards_code": guards}) if "guards_code" in text else text


def run(loaded, *inputs):
    from cinn_ray.frontends.torch.tensors import to_array, to_tensor

    arrays = (each if isinstance(each, int) else to_array(each) for each in inputs)
    return tuple(map(to_tensor, loaded.run(dict(zip(loaded.input_names, arrays, strict=True))).values()))


def test_a_model_that_was_exported_on_a_gpu_runs_anywhere_and_starts_no_gpu(torch, export, db, monkeypatch):
    class Model(torch.nn.Linear):
        def forward(self, x):
            made = torch.arange(x.shape[0], device=x.device)[:, None] + torch.tensor([1.0], device=x.device)
            with torch.autocast("cpu"):
                narrow = super().forward(x)
                with torch.autocast("cpu", enabled=False):
                    wide = super().forward(x)
            return narrow, wide + made, torch.hann_window(4, device=x.device) * x.to("cpu", torch.float64)

    model, x = Model(4, 3).requires_grad_(False), torch.randn(7, 4)
    file = edit(export(model, x[:3].clone(), shapes=[{0: torch.export.Dim("n")}]), on_a_gpu)
    with monkeypatch.context() as patch:  # Even that question starts the driver.
        patch.setattr(torch.cuda, "is_available", lambda: pytest.fail("PyTorch looked for a GPU."))
        results = run(cinn_ray.load(file, db), x)
    torch.testing.assert_close(results, model(x))


def test_an_op_of_gpus_alone_is_decomposed_or_refused_at_load(torch, export, db):
    def norm(x, w):
        return torch.cudnn_batch_norm(x, w, w, w, w, False, 0.1, 1e-5)[0]

    x, w = torch.randn(2, 3, 4, 4), torch.rand(3)
    expected = torch.nn.functional.batch_norm(x, w, w, w, w)
    torch.testing.assert_close(run(cinn_ray.load(edit(export(norm, x, w), on_a_gpu), db), x, w), (expected,))
    file = export(lambda x: torch.ops.aten._scaled_dot_product_flash_attention(x, x, x)[1], x)
    with pytest.raises(ModelError, match=r"flash_attention, which .* cannot run on a CPU"):
        cinn_ray.load(edit(file, on_a_gpu), db)


def test_an_int_argument_is_an_input_and_its_guards_hold(torch, export, db):
    def model(x, n, m):
        return (x[:n] * m + torch.arange(n),)

    dynamic = torch.export.Dim.DYNAMIC
    file, x = export(model, torch.ones(6), 3, 5, shapes=[None, dynamic, dynamic(min=4, max=9)]), torch.randn(6)
    loaded = cinn_ray.load(file, db)
    for n, m in [(4, 9), (6, 4)]:
        torch.testing.assert_close(run(loaded, x, n, m), model(x, n, m))
    for n, m, blamed in [(7, 5, "n=7"), (-2, 5, "n=-2"), (3, 3, "m=3"), (3, 10, "m=10")]:
        with pytest.raises(InputError, match=f"cannot take {blamed}: it was exported for"):
            run(loaded, x, n, m)
    with pytest.raises(ModelError, match="fallback"):
        cinn_ray.load(file, db, fallback=False)


def test_sizes_that_follow_from_a_float_are_pythons(torch, export, db):
    def model(x):
        return (torch.nn.functional.interpolate(x, scale_factor=0.7).relu().flatten(1),)

    loaded = cinn_ray.load(export(model, torch.ones(2, 3, 12), shapes=[{2: torch.export.Dim.AUTO}]), db)
    for size in (10, 90):  # 0.7 * 10 rounds up to 7, and 0.7 * 90 stays below 63.
        torch.testing.assert_close(run(loaded, x := torch.randn(2, 3, size)), model(x))
    with pytest.raises(InputError, match=r"cannot take x\.2=2: it was exported for math\.trunc"):
        run(loaded, torch.ones(2, 3, 2))


def test_guards_with_any_of_pythons_arithmetic_are_checked(torch, export, db):
    size = "L['x'].size()[0]"
    conditions = {
        f"torch.sym_float({size}) ** 0.5 > 1.9 and L['x'].stride()[0] == 7": lambda n: math.sqrt(n) > 1.9,
        f"round({size} / 4) != 2 or {size} & 1 == 1": lambda n: round(n / 4) != 2 or n % 2,
        f"(1 if {size} > 12 else 1 / ({size} - 5)) != 0": lambda n: n != 5,
        f"abs({size} - 13) > 0": lambda n: n != 13,
    }
    file = export(lambda x: x + 1, torch.ones(4), shapes=[{0: torch.export.Dim.AUTO}])
    loaded = cinn_ray.load(edit(file, with_guards(*conditions)), db)
    for n in range(2, 16):
        if all(holds(n) for holds in conditions.values()):
            assert run(loaded, torch.ones(n))[0].tolist() == [2] * n
        else:
            with pytest.raises(InputError, match="it was exported for"):
                run(loaded, torch.ones(n))
    for guard, message in [("open('a')", "cannot check"), ("L['y'] > 2", "cannot check"), ("1 +", "cannot follow")]:
        with pytest.raises(ModelError, match=message):
            cinn_ray.load(edit(file, with_guards(guard)), db)


def test_guards_on_the_fields_of_a_dataclass_are_checked(torch, export, db):
    @dataclass
    class Pair:
        Left: torch.Tensor
        right: torch.Tensor

    def model(pair):
        return pair.Left + 1 if pair.right.shape[0] % 3 else pair.Left

    torch.export.register_dataclass(Pair, serialized_type_name="Pair")
    file = export(model, Pair(torch.ones(2), torch.ones(4)), shapes=[[None, {0: torch.export.Dim.AUTO}]])
    loaded = cinn_ray.load(file, db, fallback=False)
    assert run(loaded, torch.ones(2), torch.ones(5))[0].tolist() == [2, 2]
    with pytest.raises(InputError, match="it was exported for"):
        run(loaded, torch.ones(2), torch.ones(6))


def test_views_between_pytorchs_ops_are_pytorchs_too(torch, export, db):
    def model(x, w):
        image = x.lgamma()
        left, right = image.permute(0, 2, 3, 1).reshape(-1, 4).chunk(2, 1)
        again = torch.linalg.cross(image[..., :-1, :], w[:2, :, :2], dim=-1)
        return again, left.cummax(-1).values, right * 2, right, (x * 2).view(torch.int32) >> 3

    x, w = torch.randn(2, 4, 3, 3), torch.randn(4, 4, 3, 3)
    file = export(model, x.contiguous(memory_format=torch.channels_last), w)
    torch.testing.assert_close(run(cinn_ray.load(file, db), x, w), model(x, w))


def test_the_example_may_have_had_gaps(torch, export, db):
    shapes = [[torch.export.Dim.AUTO] * 2]
    loaded = cinn_ray.load(export(lambda x: x.reshape(-1) * 2, torch.ones(12, 5)[1:, 1:4].T, shapes=shapes), db)
    torch.testing.assert_close(run(loaded, x := torch.randn(4, 7)), (x.reshape(-1) * 2,))


def test_a_loaded_program_can_be_pickled(torch, export, db):
    loaded = cinn_ray.load(export(lambda x: x.lgamma(), x := torch.rand(3)), db)
    torch.testing.assert_close(run(pickle.loads(pickle.dumps(loaded)), x), (x.lgamma(),))


def test_sorts_and_scatters_need_no_fallback(torch, export):
    def model(x, at):
        rows, columns = at[:, 0] % 2, at[0]
        reduced = [
            x.scatter_reduce(1, at, -x, name, include_self=has_self)
            for name in ("sum", "prod", "amax", "amin", "mean")
            for has_self in (True, False)
        ]
        cube, placed = x[:, None, :] * x[:, :, None], x.clone()
        placed[:, columns[:1]] = 7.0
        return (
            *x.topk(2, dim=0, largest=False), *x.sort(descending=True), at.argsort(stable=True), *x[0, 0].sort(),
            x.scatter(1, at[:2], x * 2), x.scatter(1, at, 3), x.scatter_add(-1, at, x), *reduced, placed,
            at.scatter_reduce(1, at % 3, at - 9, "mean"),
            x.index_put((rows[:, None], at - 5), x[:, :1], accumulate=True),
            torch.ops.aten.index_put(cube, [rows, None, at[:, 1]], x, True),
            torch.ops.aten.index_put(cube, [None, columns, columns], x[:, :3], True),
        )  # fmt: skip

    def inputs(count):
        return torch.randn(count, 5), torch.randint(5, (count, 3))

    source = open_model(export(model, *inputs(4), shapes=[{0: torch.export.Dim("n", min=3)}] * 2))
    assert not source.graph(source.read).partitions
    x, at = inputs(6)
    found = expected_bounds(source, {"x": x.numpy(), "at": at.numpy()}).values()
    for number, (bounds, theirs) in enumerate(zip(found, model(x, at), strict=True)):
        for end in bounds.ends:
            torch.testing.assert_close(
                torch.tensor(end.copy()).to(theirs.dtype), theirs, msg=f"Output {number} differs."
            )
    with pytest.raises(IndexError):
        expected_bounds(source, {"x": x.numpy(), "at": -1 - at.numpy()})


def test_a_sort_has_the_key_that_it_has_in_onnx(torch, export):
    file = export(lambda x: tuple(x.topk(3)), torch.randn(4, 9))
    text = "(float[4, 9] x) => (float[4, 3] y, int64[4, 3] z) { y, z = TopK(x, k) }"
    plans = planned(file), planned(parse(text, k=torch.tensor([3]).numpy()))
    ours, theirs = ([group.unsplit.info.hash for group in plan.groups] for plan in plans)
    assert ours == theirs


def test_a_partition_frees_each_result_after_its_last_use(torch, monkeypatch):
    from cinn_ray.frontends.torch.partitions import open_partition

    def add(x, other):
        alive.append([number for number, result in enumerate(results) if result() is not None])
        results.append(weakref.ref(total := x + other[0]))
        return total

    alive, results = [], []
    monkeypatch.setattr(operator, "spying_add", add, raising=False)
    reads = {"a": "xx", "b": "ax", "c": "bb", "d": "ca", "e": "dx"}
    steps = [[it, "operator.spying_add", [{"value": x}], {"other": [{"value": y}]}] for it, (x, y) in reads.items()]
    run = open_partition(json.dumps({"steps": steps, "numbers": [], "outputs": ["c", "e"]}), "model")
    assert [each.tolist() for each in run({"x": np.ones(1)})] == [[6], [9]]
    assert alive == [[], [0], [0, 1], [0, 2], [2, 3]]
